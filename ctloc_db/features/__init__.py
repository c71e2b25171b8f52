"""Body masks, descriptors, neighbour weighting and projection, as pure functions of arrays."""
