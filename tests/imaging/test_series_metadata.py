"""The attributes that `SeriesMetadata` declares, and the stored digest that must not depend on them."""

from pathlib import Path

import pytest
from pydicom.data import get_testdata_file
from pydicom.datadict import dictionary_VR, tag_for_keyword
from pydicom.valuerep import STR_VR

from ctloc_db.imaging.dicom import headers, tags
from ctloc_db.imaging.sources.dimse.client import _compute_image_version
from ctloc_db.series_metadata import ATTRIBUTES, SeriesMetadata


@pytest.mark.parametrize("attribute", ATTRIBUTES.values(), ids=list(ATTRIBUTES))
def test_attribute_matches_the_dicom_dictionary(attribute):
    assert attribute.tag == tag_for_keyword(attribute.keyword)
    assert dictionary_VR(attribute.tag) in STR_VR
    assert attribute.frame_keyword in ("", *tags.KEYWORDS.values())


def test_absent_attributes_are_none():
    assert SeriesMetadata.parse_tags({}) == SeriesMetadata()


def test_reading_another_tag_keeps_the_dimse_image_version(monkeypatch):
    monkeypatch.setitem(tags.KEYWORDS, 0x00180060, "KVP")
    data = Path(get_testdata_file("CT_small.dcm")).read_bytes()
    header = headers.parse_header_bytes(data)
    assert header.frames[0]["KVP"] == "120"
    assert _compute_image_version(data, header) == 68530630505640231
