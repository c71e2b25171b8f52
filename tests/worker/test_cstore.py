"""The receiver's negotiation and storage, with real senders."""

import io
import subprocess

import pydicom
import pytest
from pydicom import uid
from pynetdicom import AE, build_context, sop_class

from ctloc_db.worker import cstore
from ctloc_db.worker.cstore import Sender, run_receiver
from tests.support.ingestion import wait_until
from tests.support.orthanc import find_free_port, run_orthanc
from tests.support.phantom import generate_uid, make_datasets, make_phantom, save_datasets, transcode_series

HU = make_phantom(4, 32)


class FakeInbox(list):
    """A fake `Inbox` that stores the datasets in memory."""

    def store_instance(self, data, instance_uid, sender):
        self.append(pydicom.dcmread(io.BytesIO(data)))


@pytest.fixture
def receiver():
    receiver = FakeInbox()
    receiver.port = find_free_port()
    with run_receiver(receiver, ("127.0.0.1", receiver.port), [Sender.parse("SENDER")]):
        yield receiver


def make_study():
    """Returns the non-CT objects and the CT slices."""
    tags = {"StudyInstanceUID": generate_uid(), "PatientID": "p"}
    non_ct_tags = [
        {"SOPClassUID": uid.SecondaryCaptureImageStorage, "ImagePositionPatient": None},
        {"SOPClassUID": uid.XRayRadiationDoseSRStorage, "Modality": "SR", "Rows": None, "PixelData": None},
        {"SOPClassUID": uid.PositronEmissionTomographyImageStorage, "Modality": "PT"},
        {"Modality": "MR"},
    ]
    non_ct_objects = [
        dataset for overrides in non_ct_tags for dataset in make_datasets(HU[:1], **tags | overrides)
    ]
    derived = make_datasets(HU[:1], SOPClassUID=uid.SecondaryCaptureImageStorage, **tags)
    return non_ct_objects, transcode_series(make_datasets(HU, **tags), uid.JPEGLSLossless) + derived


def get_transfer_syntaxes(series):
    return {dataset.SOPInstanceUID: dataset.file_meta.TransferSyntaxUID for dataset in series}


def test_receiver_stores_only_ct_from_storescu(receiver, tmp_path):
    non_ct_objects, slices = make_study()
    files = sorted(save_datasets(tmp_path, non_ct_objects + slices).iterdir())
    command = ["/usr/bin/storescu", "-aet", "SENDER", "-R", "-xt", "127.0.0.1", str(receiver.port), *files]
    subprocess.run(command, check=True, env={"TCP_NODELAY": "1"})
    assert get_transfer_syntaxes(receiver) == get_transfer_syntaxes(slices)


def test_receiver_preserves_syntax_of_combined_proposal(receiver, tmp_path):
    slices = transcode_series(make_datasets(HU), uid.JPEGLSLossless)
    files = save_datasets(tmp_path, slices).iterdir()
    command = ["/usr/bin/storescu", "-aet", "SENDER", "+C", "-xt", "127.0.0.1", str(receiver.port), *files]
    subprocess.run(command, check=True, env={"TCP_NODELAY": "1"})
    assert get_transfer_syntaxes(receiver) == get_transfer_syntaxes(slices)


def test_receiver_stores_only_ct_from_orthanc(receiver, tmp_path):
    non_ct_objects, slices = make_study()
    settings = {"DicomAet": "SENDER", "DicomModalities": {"ctloc": ["CTLOC", "127.0.0.1", receiver.port]}}
    with run_orthanc(tmp_path, **settings) as orthanc:
        orthanc.upload(non_ct_objects + slices)
        studies = orthanc.session.get(f"{orthanc.url}/studies").json()
        orthanc.session.post(f"{orthanc.url}/modalities/ctloc/store", json=studies).raise_for_status()
    assert get_transfer_syntaxes(receiver) == get_transfer_syntaxes(slices)


def test_receiver_selects_first_lossless_syntax_per_context(receiver):
    proposals = [
        (uid.CTImageStorage, [uid.JPEGLSLossless, uid.ImplicitVRLittleEndian], uid.JPEGLSLossless),
        (uid.CTImageStorage, [uid.ImplicitVRLittleEndian, uid.JPEGLSLossless], uid.ImplicitVRLittleEndian),
        (
            uid.CTImageStorage,
            [uid.JPEGExtended12Bit, uid.JPEG2000, uid.JPEG2000Lossless],
            uid.JPEG2000Lossless,
        ),
        (uid.CTImageStorage, [uid.MPEG2MPML, uid.JPEGExtended12Bit], uid.JPEGExtended12Bit),
        (uid.CTImageStorage, [uid.MPEG2MPML], None),
        (uid.VideoEndoscopicImageStorage, [uid.MPEG2MPML], uid.MPEG2MPML),
        (sop_class.Verification, [uid.ImplicitVRLittleEndian], uid.ImplicitVRLittleEndian),
        (sop_class.StorageCommitmentPushModel, [uid.ImplicitVRLittleEndian], None),
    ]
    contexts = [build_context(class_uid, proposed_syntaxes) for class_uid, proposed_syntaxes, _ in proposals]
    association = AE("SENDER").associate("127.0.0.1", receiver.port, contexts)
    accepted_syntaxes = {
        context.context_id // 2: context.transfer_syntax[0] for context in association.accepted_contexts
    }
    assert association.send_c_echo().Status == 0
    association.release()
    assert [accepted_syntaxes.get(index) for index in range(len(proposals))] == [
        expected for *_, expected in proposals
    ]


def test_idle_timeout_is_applied_and_logged(monkeypatch, caplog):
    monkeypatch.setattr(cstore, "IDLE_TIMEOUT_S", 0.3, raising=False)
    with run_receiver(FakeInbox(), ("127.0.0.1", port := find_free_port()), [Sender.parse("SENDER")]):
        association = AE("SENDER").associate("127.0.0.1", port, [build_context(uid.CTImageStorage)])
        wait_until(lambda: association.is_aborted and "association_aborted" in caplog.text, timeout_s=5)
    assert "idle for 0.3 seconds" in caplog.text


def test_private_sop_class_is_accepted_and_discarded(receiver):
    (private_object,) = make_datasets(HU[:1], SOPClassUID="1.3.12.2.1107.5.9.1", Rows=None, PixelData=None)
    contexts = [build_context(private_object.SOPClassUID, uid.ExplicitVRLittleEndian)]
    association = AE("SENDER").associate("127.0.0.1", receiver.port, contexts)
    assert association.send_c_store(private_object).Status == 0
    association.release()
    assert not receiver
