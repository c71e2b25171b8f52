"""Image sources: files, DICOMweb servers and DIMSE servers."""
