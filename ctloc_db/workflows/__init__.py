"""Workflows, which combine imaging, features, prediction and the store."""
