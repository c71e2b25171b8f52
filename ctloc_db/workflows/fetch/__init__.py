"""Copies selected slices to a directory or a DICOM node."""
