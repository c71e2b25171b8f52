"""The accuracy of the learned model on held-out patients."""
