"""Association negotiation for ctloc's listeners."""

from pydicom.uid import UID
from pynetdicom import build_context, evt, service_class, sop_class

from ctloc_db.imaging.dicom.decoders import LOSSY_SYNTAXES
from ctloc_db.imaging.dicom.pixels import can_decode
from ctloc_db.imaging.dicom.slices import CT_CLASSES

_CALLING_TITLE_NOT_RECOGNISED = (1, 1, 3)  # result: permanent; source: service user; reason


def reject_association(event: evt.Event) -> None:
    event.assoc.acse.send_reject(*_CALLING_TITLE_NOT_RECOGNISED)
    event.assoc.kill()


def select_transfer_syntaxes(event: evt.Event) -> None:
    """Selects one transfer syntax per context, since pynetdicom would use the acceptor's preference."""
    syntaxes_by_class: dict[UID, list[UID]] = {}
    for context in event.assoc.requestor.requested_contexts:
        class_uid, syntaxes = UID(context.abstract_syntax or ""), context.transfer_syntax
        if class_uid in CT_CLASSES:
            syntaxes = sorted(filter(can_decode, syntaxes), key=LOSSY_SYNTAXES.__contains__)
        if syntaxes and _is_storage_class(class_uid):
            context.transfer_syntax = [syntaxes[0]]
            syntaxes_by_class.setdefault(class_uid, []).append(syntaxes[0])
    event.assoc.acceptor.supported_contexts += [
        build_context(class_uid, [*syntaxes]) for class_uid, syntaxes in syntaxes_by_class.items()
    ]


def _is_storage_class(class_uid: UID) -> bool:
    """Treats a private or new SOP class as a storage class, and registers it with pynetdicom."""
    if sop_class.uid_to_service_class(class_uid) is service_class.ServiceClass and class_uid.is_valid:
        sop_class.register_uid(
            class_uid, f"Storage_{class_uid.replace('.', '_')}", service_class.StorageServiceClass
        )
    return issubclass(sop_class.uid_to_service_class(class_uid), service_class.StorageServiceClass)
