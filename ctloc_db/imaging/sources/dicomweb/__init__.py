"""Reading scans from a DICOMweb server."""
