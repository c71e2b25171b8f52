"""Converts DICOM, NIfTI and DICOMweb input to volumes in HU, independently of the database."""
