"""Classic DICOM (DIMSE), through pynetdicom: searching, retrieving and sending."""
