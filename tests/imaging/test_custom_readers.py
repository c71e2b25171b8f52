"""Compares ctloc's DICOM header, MetaImage and multipart parsers with reference libraries."""

import email
import io
import zlib

import numpy as np
import pydicom
import pytest
import SimpleITK
from hypothesis import given
from hypothesis import strategies as st
from pydicom import uid
from pydicom.dataset import Dataset

from ctloc_db.errors import Reason, RefusalError
from ctloc_db.imaging.dicom import headers, tags
from ctloc_db.imaging.files import HEAD_BYTES, translate_parse_errors
from ctloc_db.imaging.read import read_scans
from ctloc_db.imaging.sources.dicomweb.transport import HttpResponse
from tests.support.phantom import make_datasets, make_phantom, transcode_series
from tests.support.reading import get_outcomes

HU = make_phantom(3, 16)
SYNTAXES = [
    uid.ImplicitVRLittleEndian,
    uid.ExplicitVRLittleEndian,
    uid.ExplicitVRBigEndian,
    uid.DeflatedExplicitVRLittleEndian,
    uid.JPEGLSLossless,
    uid.RLELossless,
]

pytestmark = pytest.mark.filterwarnings("ignore")
text_values = st.text("Aa0 ._-", max_size=15) | st.text("Aé", max_size=5)


@st.composite
def sequence_items(draw, depth=2):
    """Nested items hold attributes that ctloc reads, which must not be mistaken for top-level ones."""
    item = Dataset()
    item.PatientID, item.Rows = draw(text_values), draw(st.integers(0, 9))
    item.add_new(0x00091001, draw(st.sampled_from(["OB", "UN"])), draw(st.binary(max_size=9)) * 2)
    item.is_undefined_length_sequence_item = draw(st.booleans())
    if depth:
        item.ReferencedImageSequence = draw(st.lists(sequence_items(depth - 1), max_size=2))
        item["ReferencedImageSequence"].is_undefined_length = draw(st.booleans())
    return item


@st.composite
def dicom_files(draw):
    (dataset,) = make_datasets(
        HU[:1],
        PatientID=draw(text_values),
        Manufacturer=draw(text_values),
        **dict.fromkeys(
            ("SOPInstanceUID", "SeriesInstanceUID", "StudyInstanceUID", "FrameOfReferenceUID"), "1.2.3"
        ),
        SpecificCharacterSet="ISO_IR 100",
    )
    for keyword in ("ReferencedStudySequence", "OtherPatientIDsSequence", "IconImageSequence"):
        setattr(dataset, keyword, draw(st.lists(sequence_items(), max_size=2)))
        dataset[keyword].is_undefined_length = draw(st.booleans())
    dataset.add_new(0x00291010, "OB", bytes(draw(st.sampled_from([0, 2, HEAD_BYTES]))))
    transcode_series([dataset], draw(st.sampled_from(SYNTAXES)))
    pydicom.dcmwrite(stream := io.BytesIO(), dataset, enforce_file_format=True)
    return stream.getvalue()


@st.composite
def corrupted_files(draw, files):
    data = bytearray(draw(files))
    for _ in range(draw(st.integers(0, 4))):
        offset = draw(st.integers(0, min(len(data), 1500) - 1))
        data[offset : offset + draw(st.integers(0, 4))] = draw(
            st.binary(max_size=4) | st.sampled_from([b"\xff" * 4, b"-1", b"9" * 12, b"nan"])
        )
    return bytes(data[: draw(st.just(None) | st.integers(0, len(data)))])


@given(dicom_files())
def test_dicom_header_parser_matches_pydicom(data):
    (actual,), _ = headers.read_header(data[:HEAD_BYTES], lambda: io.BytesIO(data))
    dataset = pydicom.dcmread(io.BytesIO(data))
    for keyword in tags.KEYWORDS.values():
        value = dataset.get(keyword, dataset.file_meta.get(keyword, ""))
        expected = (
            "\\".join(map(str, value)) if isinstance(value, pydicom.multival.MultiValue) else str(value)
        )
        assert actual.get(keyword, "") == expected.strip(), keyword
    assert headers.read_instance(data, "1.2.3").frames == [actual]


@given(dicom_files(), st.floats(0, 1, exclude_max=True))
def test_read_instance_refuses_truncated_file(data, fraction):
    with pytest.raises(RefusalError), translate_parse_errors("The file"):
        headers.read_instance(data[: int(fraction * (len(data) - 8))], "1.2.3")


@st.composite
def itk_images(draw):
    image = SimpleITK.GetImageFromArray(HU.astype(draw(st.sampled_from(["i2", "i4", "i8", "f4", "f8"]))))
    image.SetSpacing(draw(st.tuples(*[st.floats(1.5, 9)] * 3)))
    image.SetOrigin(draw(st.tuples(*[st.floats(-999, 999)] * 3)))
    angle, (x, y, z) = draw(st.floats(-3.2, 3.2)), draw(st.tuples(*[st.sampled_from([-1, 1])] * 3))
    image.SetDirection(
        (
            np.array([[np.cos(angle), -np.sin(angle), 0], [np.sin(angle), np.cos(angle), 0], [0, 0, 1]])
            * (x, y, z)
        ).ravel()
    )
    return image


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    return tmp_path_factory.mktemp("readers")


@given(itk_images(), st.sampled_from(["a.mha", "a.mhd"]), st.booleans())
def test_metaimage_reader_matches_itk(directory, image, name, is_compressed):
    SimpleITK.WriteImage(image, directory / name, is_compressed)
    expected, (volume,) = SimpleITK.ReadImage(directory / name), read_scans(directory / name)
    for slice_image, full_slice in zip(volume.images, volume.read_full(range(len(volume))), strict=True):
        assert np.array_equal(full_slice.hu, SimpleITK.GetArrayFromImage(expected)[slice_image.frame])
        corner = (
            full_slice.origin_mm
            + 5 * np.array(full_slice.column_step_mm)
            + 9 * np.array(full_slice.row_step_mm)
        )
        assert corner == pytest.approx(
            expected.TransformIndexToPhysicalPoint((5, 9, slice_image.frame)), abs=1e-6
        )


@st.composite
def metaimage_files(draw):
    is_compressed, voxels = draw(st.booleans()), HU.tobytes()
    header = (
        f"ObjectType = Image\nNDims = 3\nCompressedData = {is_compressed}\n"
        "TransformMatrix = 1 0 0 0 1 0 0 0 1\n"
        "Offset = 0 0 0\nElementSpacing = 5 5 5\nDimSize = 16 16 3\nHeaderSize = 0\nElementType = MET_SHORT\n"
        "ElementDataFile = LOCAL\n"
    )
    return header.encode() + (zlib.compress(voxels) if is_compressed else voxels)


@pytest.mark.parametrize("files", [dicom_files(), metaimage_files()], ids=["DICOM", "MetaImage"])
@given(st.data())
def test_corrupted_file_yields_volume_or_reason(directory, files, data):
    (directory / "damaged").write_bytes(data.draw(corrupted_files(files)))
    outcomes = get_outcomes(read_scans(directory / "damaged"))
    assert outcomes and all(isinstance(outcome, int | Reason) for outcome in outcomes)


@st.composite
def multipart_responses(draw):
    boundary = draw(st.text("abc0-'()+_,./:=?", min_size=1, max_size=30))
    boundary_like_values = st.sampled_from(
        [b"\r\n", b"\r\n\r\n", b"--", f"x--{boundary}".encode(), f"\r\n--{boundary}x".encode()]
    )
    content = (
        b"DICM" + b"".join(draw(st.lists(st.binary(max_size=20) | boundary_like_values, max_size=6))) + b"\0"
    )
    preamble = draw(st.sampled_from(["", "\r\n", "a preamble\r\n\r\n"]))
    fields = draw(
        st.sampled_from(["", "Content-Type: application/dicom\r\n", "A: b\r\nContent-Length: 9\r\n"])
    )
    body = f"{preamble}--{boundary}{draw(st.sampled_from(['', ' ']))}\r\n{fields}\r\n".encode() + content
    body += f"\r\n--{boundary}--{draw(st.sampled_from(['', chr(13) + chr(10)]))}".encode()
    return HttpResponse(
        200, {"Content-Type": f'multipart/related; type="application/dicom"; boundary="{boundary}"'}, body
    ), content


@given(multipart_responses())
def test_multipart_parser_matches_standard_library(example):
    response, _ = example
    message = email.message_from_bytes(
        f"Content-Type: {response.headers['Content-Type']}\r\n\r\n".encode() + response.body
    )
    assert response.get_single_part() == message.get_payload(0).get_payload(decode=True)


@given(multipart_responses(), st.data())
def test_truncated_response_yields_complete_or_empty_part(example, data):
    response, content = example
    truncated = response._replace(body=response.body[: data.draw(st.integers(0, len(response.body)))])
    assert truncated.get_single_part() in (content, b"")
    assert isinstance(
        response._replace(body=data.draw(corrupted_files(st.just(response.body)))).get_single_part(), bytes
    )
