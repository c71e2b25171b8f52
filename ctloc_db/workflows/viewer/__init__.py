"""The data that the viewer displays for a volume."""
