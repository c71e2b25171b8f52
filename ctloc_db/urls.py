"""The URL schemes of image servers."""

SERVER_CLASSES = {  # import paths, so that locating a local file imports none of these modules
    "http://": "ctloc_db.imaging.sources.dicomweb.client:DicomWeb",
    "https://": "ctloc_db.imaging.sources.dicomweb.client:DicomWeb",
    "dicom://": "ctloc_db.imaging.sources.dimse.client:Dimse",
}


def is_url(location: str) -> bool:
    return location.lower().startswith(tuple(SERVER_CLASSES))
