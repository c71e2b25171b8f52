"""Routes: rules by which a worker delivers the volumes that it indexes."""
