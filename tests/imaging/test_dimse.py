"""Classic DICOM against a real dcmqrscp, a real Orthanc, and a server that misbehaves."""

import io
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from datetime import date

import numpy as np
import pydicom
import pytest
from pydicom import uid
from pynetdicom import AE, build_context, evt

from ctloc_db.arguments import Period
from ctloc_db.errors import RefusalError, UnavailableError, UsageError
from ctloc_db.imaging import limits
from ctloc_db.imaging.originals import reopen_images
from ctloc_db.imaging.read import read_datasets, read_scans
from ctloc_db.imaging.sources import dates
from ctloc_db.imaging.sources.dimse import retrieval
from ctloc_db.imaging.sources.dimse.address import parse_peer
from ctloc_db.imaging.sources.dimse.association import open_association
from ctloc_db.imaging.sources.dimse.sending import send_files
from ctloc_db.imaging.sources.urls import open_server, validate_url
from tests.support.dcmqrscp import run_dcmqrscp
from tests.support.orthanc import encode_dataset, find_free_port, run_orthanc
from tests.support.pgbouncer import is_listening
from tests.support.phantom import (
    generate_uid,
    make_datasets,
    make_enhanced_dataset,
    make_phantom,
    transcode_series,
)
from tests.support.reading import get_outcomes, read_whole_grid

HU = make_phantom(6).clip(-1024)


@pytest.fixture(scope="module")
def move_port():
    return find_free_port()


@pytest.fixture(scope="module")
def dcmqrscp(tmp_path_factory, move_port):
    with run_dcmqrscp(tmp_path_factory.mktemp("dcmqrscp"), move_port=move_port) as server:
        yield server


def make_orthanc_settings(move_port):
    return {"DicomServerEnabled": True, "DicomModalities": {"ctloc": ["CTLOC", "127.0.0.1", move_port]}}


@pytest.fixture(scope="module")
def orthanc(tmp_path_factory, move_port):
    with run_orthanc(tmp_path_factory.mktemp("orthanc"), **make_orthanc_settings(move_port)) as server:
        yield server


@pytest.fixture(params=["get", "move"])
def retrieve_method(request, monkeypatch, move_port):
    if request.param == "move":
        monkeypatch.setenv("CTLOC_DICOM_MOVE_PORT", str(move_port))


@pytest.fixture(params=["dcmqrscp", "orthanc"])
def pacs(request):
    return request.getfixturevalue(request.param)


def upload_series(pacs, series):
    pacs.upload(series)
    return f"{pacs.dicom}/studies/{series[0].StudyInstanceUID}/series/{series[0].SeriesInstanceUID}"


def test_series_matches_local_files_and_subset_is_retrieved_separately(pacs, retrieve_method, move_port):
    url = upload_series(pacs, series := make_datasets(HU, IssuerOfPatientID="here"))
    full_client, partial_client = open_server(url), open_server(url)
    (remote,), (local,) = full_client.read_scans(), read_datasets(series)
    assert np.array_equal(read_whole_grid(remote), HU)
    assert (remote.location, remote.header, remote.fingerprint()) == (url, local.header, local.fingerprint())
    partial_volume = reopen_images(url, remote.images[2:4], partial_client)
    assert [image.version for image in partial_volume.images] == [
        image.version for image in remote.images[2:4]
    ]
    files = partial_client.retrieve_instances(url, [image.instance_uid for image in partial_volume.images])
    assert [pydicom.dcmread(io.BytesIO(data)) for data in files] == series[2:4]
    assert partial_client.bytes_moved < 0.55 * full_client.bytes_moved
    assert not is_listening(("127.0.0.1", move_port))


def test_mixed_study_yields_each_ct_stack(pacs, retrieve_method):
    study_tags = {"StudyInstanceUID": generate_uid(), "PatientID": "p"}
    mixed_tags = study_tags | {"SeriesInstanceUID": generate_uid()}
    pacs.upload(
        make_datasets(HU[:2], Modality="MR", SOPClassUID=uid.MRImageStorage, **study_tags)
        + make_datasets(HU[:3], **mixed_tags)
        + make_datasets(HU[:1], ImageType=["ORIGINAL", "PRIMARY", "LOCALIZER"], **mixed_tags)
        + make_datasets(HU[:1], SOPClassUID=uid.RawDataStorage, Rows=None, PixelData=None, **mixed_tags)
        + [make_enhanced_dataset(make_datasets(HU, **study_tags))]
    )
    actual = get_outcomes(read_scans(f"{pacs.dicom}/studies/{study_tags['StudyInstanceUID']}"))
    assert sorted(actual, key=str) == [3, 6, "localizer", "not-a-scan"]
    assert get_outcomes(read_scans(f"{pacs.dicom}/studies/1.2/series/3")) == ["not-found"]


def test_compressed_files_are_not_transcoded(orthanc, retrieve_method):
    url = upload_series(orthanc, series := transcode_series(make_datasets(HU[:2]), uid.JPEGLSLossless))
    (data,) = open_server(url).retrieve_instances(url, [series[0].SOPInstanceUID])
    assert pydicom.dcmread(io.BytesIO(data)).PixelData == series[0].PixelData
    assert np.array_equal(read_whole_grid(next(read_scans(url))), HU[:2])


def test_failed_sub_operation_refuses_series(dcmqrscp, retrieve_method):
    url = upload_series(dcmqrscp, series := make_datasets(HU))
    dcmqrscp.get_file_path(series[2]).unlink()
    (skipped,) = read_scans(url)
    assert skipped.reason == "unreadable" and "did not send 1 of 6 images (status" in skipped.message


def test_oversized_series_is_refused(dcmqrscp, retrieve_method, monkeypatch):
    monkeypatch.setattr(limits, "MAX_SERIES_BYTES", 20_000)
    assert get_outcomes(read_scans(upload_series(dcmqrscp, make_datasets(HU)))) == ["too-large"]


def test_rejection_is_reported_if_connection_closes_first(dcmqrscp, monkeypatch):
    """pynetdicom reports a failed connection if its reader thread handles the rejection first."""
    monkeypatch.setenv("CTLOC_DICOM_TITLE", "UNKNOWN")
    closed = threading.Event()
    handlers = [
        (evt.EVT_CONN_CLOSE, lambda _: closed.set()),
        (evt.EVT_REQUESTED, lambda _: closed.wait(60)),
    ]
    contexts = [build_context(uid.CTImageStorage)]
    with (
        pytest.raises(UnavailableError, match="rejected the association"),
        open_association(parse_peer(dcmqrscp.dicom), contexts, evt_handlers=handlers),
    ):
        pass


def test_configuration_errors_name_the_setting(tmp_path, orthanc, monkeypatch, move_port):
    with run_dcmqrscp(tmp_path, "--disable-get", move_port=move_port) as move_only_pacs:
        url = upload_series(move_only_pacs, make_datasets(HU[:1]))
        with pytest.raises(UnavailableError, match=r"no C-GET.*CTLOC_DICOM_MOVE_PORT"):
            list(read_scans(url))
        monkeypatch.setenv("CTLOC_DICOM_MOVE_PORT", str(find_free_port()))
        (skipped,) = read_scans(url)
        assert skipped.reason == "unavailable" and "knows CTLOC at this machine's port" in skipped.message
        monkeypatch.setenv("CTLOC_DICOM_TITLE", "UNKNOWN")
        for server in (move_only_pacs, orthanc):
            with pytest.raises(UnavailableError, match="admits this machine as UNKNOWN"):
                list(read_scans(server.dicom))
    with pytest.raises(UnavailableError, match="cannot be reached"):
        list(read_scans(url))


def test_concurrent_retrievals_share_move_port(dcmqrscp, orthanc, monkeypatch, move_port):
    monkeypatch.setenv("CTLOC_DICOM_MOVE_PORT", str(move_port))
    urls = [upload_series(server, make_datasets(HU[:2])) for server in (dcmqrscp, orthanc)] * 2
    with ThreadPoolExecutor(4) as executor:
        assert list(executor.map(lambda url: get_outcomes(read_scans(url)), urls)) == [[2]] * 4
    monkeypatch.setattr(retrieval, "PORT_TIMEOUT_S", 0)
    with socket.create_server(("127.0.0.1", move_port)), pytest.raises(UnavailableError, match="in use"):
        list(read_scans(urls[0]))


def test_capped_server_is_listed_by_date_and_time(tmp_path, move_port, monkeypatch):
    monkeypatch.setattr(dates, "MIN_RESULT_CAP", 2)
    study_times = [("20200301", "0800"), ("20200301", "080059.5"), ("20200301", "0801"), ("20200301", "2359")]
    study_times += [("19991231", ""), ("20210704", "1200")]
    with run_orthanc(tmp_path, LimitFindResults=3, **make_orthanc_settings(move_port)) as capped_pacs:
        urls = [
            upload_series(capped_pacs, make_datasets(HU[:1], StudyDate=day, StudyTime=time))
            for day, time in study_times
        ]
        for base_url in (capped_pacs.dicom, capped_pacs.dicomweb):
            actual = [
                url.replace(base_url, capped_pacs.dicom) for url in open_server(base_url).list_series_urls()
            ]
            assert sorted(actual) == sorted(urls)
        recent_urls = open_server(capped_pacs.dicom).list_series_urls(Period(since=date(2020, 3, 2)))
        assert list(recent_urls) == urls[-1:]


@contextmanager
def run_scp(class_uid, *handlers, syntaxes=uid.ExplicitVRLittleEndian):
    entity = AE("TEST_SCP")
    entity.add_supported_context(class_uid, syntaxes)
    server = entity.make_server(("127.0.0.1", 0), evt_handlers=list(handlers))
    entity._servers.append(server)
    threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
    try:
        yield f"dicom://TEST_SCP@127.0.0.1:{server.server_address[1]}"
    finally:
        server.shutdown()


def test_listener_accepts_only_requested_instances(move_port, monkeypatch):
    monkeypatch.setenv("CTLOC_DICOM_MOVE_PORT", str(move_port))
    requested, unrequested = make_datasets(HU[:2])
    (foreign_instance,) = make_datasets(HU[:1], SOPInstanceUID=requested.SOPInstanceUID)
    statuses = []

    def send_instance(dataset, source="127.0.0.1", called_title="CTLOC"):
        contexts = [build_context(uid.CTImageStorage)]
        association = AE("TEST_SCP").associate(
            "127.0.0.1", move_port, contexts, called_title, bind_address=(source, 0)
        )
        statuses.append(association.is_established and association.send_c_store(dataset).Status)
        association.release()

    def handle_move(event):
        send_instance(requested, source="127.0.0.2"), send_instance(requested, called_title="OTHER")
        send_instance(requested), send_instance(unrequested), send_instance(foreign_instance)
        yield "127.0.0.1", move_port
        yield 0

    with run_scp(retrieval.MOVE, (evt.EVT_C_MOVE, handle_move)) as base_url:
        url = f"{base_url}/studies/{requested.StudyInstanceUID}/series/{requested.SeriesInstanceUID}"
        (data,) = open_server(url).retrieve_instances(url, [requested.SOPInstanceUID])
        assert pydicom.dcmread(io.BytesIO(data)) == requested
        assert list(map(str, statuses)) == ["False", "False", "0", str(0x0124), str(0x0124)]
        monkeypatch.setenv("CTLOC_DICOM_MOVE_FROM", "127.0.0.2")
        list(open_server(url).retrieve_instances(url, [requested.SOPInstanceUID]))
        assert statuses[5] is not False


@pytest.mark.parametrize("syntax", [uid.ImplicitVRLittleEndian, uid.JPEGLSLossless, uid.JPEG2000Lossless])
def test_send_decompresses_when_server_rejects_compression(dcmqrscp, syntax):
    series = make_datasets(HU[:2] - 30, PatientName="Müller^Zoë", SpecificCharacterSet="ISO_IR 192")
    pixels = {dataset.SOPInstanceUID: dataset.PixelData for dataset in series}
    send_files(parse_peer(dcmqrscp.dicom), list(map(encode_dataset, transcode_series(series, syntax))))
    received = [dataset for dataset in dcmqrscp.read_datasets() if dataset.SOPInstanceUID in pixels]
    assert {dataset.SOPInstanceUID: dataset.PixelData for dataset in received} == pixels
    assert received[0].PatientName == "Müller^Zoë"


@pytest.mark.parametrize(("status", "error"), [(0xC000, RefusalError), (0xA700, UnavailableError)])
def test_send_counts_rejected_images(status, error):
    statuses, files = iter([0, status, 0xB000]), list(map(encode_dataset, make_datasets(HU[:3])))
    with run_scp(uid.CTImageStorage, (evt.EVT_C_STORE, lambda event: next(statuses))) as url:
        with pytest.raises(error, match=f"refused 1 of 3 images .status {status:04X}"):
            send_files(parse_peer(url), files)
        with pytest.raises(RefusalError, match="no images of this SOP class"):
            send_files(parse_peer(url), [encode_dataset(make_enhanced_dataset(make_datasets(HU)))])


@pytest.mark.parametrize(
    "url_template",
    [
        "{}",
        "A@127.0.0.1",
        "A:secret@{}",
        "A@{}?secret",
        "A@{}/secret",
        "A@{}/studies/*",
        "SEVENTEEN_LETTERS@{}",
    ],
)
def test_malformed_url_is_refused_unquoted(url_template):
    with pytest.raises(UsageError, match="looks like") as error:
        validate_url("dicom://" + url_template.format("127.0.0.1:1"))
    assert "secret" not in str(error.value)


def test_peer_title_is_percent_decoded():
    assert parse_peer("DICOM://MY%20PACS%2F1@[::1]:104/")[:3] == ("MY PACS/1", "::1", 104)


def test_send_preserves_accepted_compression(orthanc):
    (sent,) = transcode_series(make_datasets(HU[:1]), uid.JPEGLSLossless)
    send_files(parse_peer(orthanc.dicom), [data := encode_dataset(sent)])
    url = f"{orthanc.dicomweb}/studies/{sent.StudyInstanceUID}/series/{sent.SeriesInstanceUID}"
    (received,) = open_server(url).retrieve_instances(url, [sent.SOPInstanceUID])
    assert pydicom.dcmread(io.BytesIO(received)) == pydicom.dcmread(io.BytesIO(data))
