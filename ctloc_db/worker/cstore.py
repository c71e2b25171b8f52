"""A DICOM C-STORE receiver for CT images. It returns success only after the image is durably stored.

Senders abort a study when one object is rejected, so non-CT objects are accepted and discarded.
"""

import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from ipaddress import ip_network
from weakref import WeakKeyDictionary

from pynetdicom import AE, evt, sop_class

from ctloc_db.errors import CtlocError, Reason, RefusalError, UsageError, describe_error
from ctloc_db.imaging.dicom import headers
from ctloc_db.imaging.dicom.slices import CT_CLASSES, Slice, parse_slices
from ctloc_db.imaging.files import translate_parse_errors
from ctloc_db.imaging.limits import GIB
from ctloc_db.imaging.sources.dimse.accepting import reject_association, select_transfer_syntaxes
from ctloc_db.imaging.sources.dimse.address import TITLE_PATTERN, Network, is_in_network, parse_host_and_port
from ctloc_db.worker.logs import log_event
from ctloc_db.workflows.ingest.inbox import Inbox

MAX_ASSOCIATIONS = 10
IDLE_TIMEOUT_S = 3600  # a scanner may keep its association open between the series of a study
MAX_IMAGE_BYTES = 2 * GIB  # an image is held in memory while it arrives
_SUCCESS, _OUT_OF_RESOURCES, _CANNOT_UNDERSTAND = 0x0000, 0xA700, 0xC000


@dataclass(frozen=True)
class Sender:
    title: str
    network: Network | None  # None means the loopback addresses

    @classmethod
    def parse(cls, text: str) -> Sender:
        title, separator, address = text.partition("@")
        try:
            if TITLE_PATTERN.fullmatch(title.strip()):
                return cls(title.strip(), ip_network(address, strict=False) if separator else None)
        except ValueError:
            pass
        raise UsageError("Write a sender as AE_TITLE, or AE_TITLE@10.0.0.5 or AE_TITLE@10.0.0.0/24.")

    def matches(self, title: str, address: str) -> bool:
        return title.strip() == self.title and is_in_network(address, self.network)


def parse_address(text: str | int) -> tuple[str, int]:
    host, port = parse_host_and_port(text, "the receiver's address")
    return host or "127.0.0.1", port


@contextmanager
def run_receiver(inbox: Inbox, address: tuple[str, int], senders: Sequence[Sender]) -> Iterator[None]:
    entity = AE("CTLOC")
    entity.maximum_associations = MAX_ASSOCIATIONS
    entity.network_timeout = IDLE_TIMEOUT_S
    entity.maximum_pdu_size = 1 << 20
    entity.add_supported_context(sop_class.Verification)  # type: ignore[attr-defined]
    handlers = _Handlers(inbox, senders)
    event_handlers = [
        (evt.EVT_REQUESTED, handlers.negotiate_association),
        (evt.EVT_DATA_RECV, handlers.count_bytes),
        (evt.EVT_C_STORE, handlers.store_image),
        (evt.EVT_ABORTED, _log_abort),
    ]
    try:
        entity.start_server(address, block=False, evt_handlers=event_handlers)  # type: ignore[arg-type]
    except OSError as error:
        raise CtlocError(f"Cannot receive on {address[0]}:{address[1]}: {error.strerror}.") from None
    log_event("receiving", host=address[0], port=address[1])
    try:
        yield
    finally:
        entity.shutdown()


class _Handlers:
    def __init__(self, inbox: Inbox, senders: Sequence[Sender]) -> None:
        self._inbox, self._senders = inbox, senders
        self._byte_counts: WeakKeyDictionary[object, int] = WeakKeyDictionary()

    def negotiate_association(self, event: evt.Event) -> None:
        if self._is_allowed(event):
            select_transfer_syntaxes(event)
        else:
            requestor = event.assoc.requestor
            log_event(
                "sender_refused", logging.WARNING, title=_get_calling_title(event), address=requestor.address
            )
            reject_association(event)

    def count_bytes(self, event: evt.Event) -> None:
        self._byte_counts[event.assoc] = size = self._byte_counts.get(event.assoc, 0) + len(event.data)
        if size > MAX_IMAGE_BYTES:
            log_event("image_refused", logging.WARNING, reason="too-large")
            event.assoc.dul.socket.close()  # type: ignore[union-attr]

    def store_image(self, event: evt.Event) -> int:
        self._byte_counts[event.assoc] = 0
        try:
            if _is_ct(data := event.encoded_dataset(), event.context.abstract_syntax):
                instance_uid = str(event.file_meta.MediaStorageSOPInstanceUID)
                self._inbox.store_instance(data, instance_uid, _get_calling_title(event).strip())
            else:
                log_event("image_discarded", reason=Reason.NOT_CT)
        except Exception as error:
            reason, message = describe_error(error)
            log_event("image_refused", logging.WARNING, reason=reason, message=message)
            return _CANNOT_UNDERSTAND if isinstance(error, RefusalError) else _OUT_OF_RESOURCES
        return _SUCCESS

    def _is_allowed(self, event: evt.Event) -> bool:
        try:
            return any(
                sender.matches(_get_calling_title(event), event.assoc.requestor.address)
                for sender in self._senders
            )
        except ValueError:  # pynetdicom would accept the association after an exception
            return False


def _log_abort(event: evt.Event) -> None:
    has_timed_out = event.assoc.dul.idle_timer_expired()
    message = f"The sender was idle for {IDLE_TIMEOUT_S} seconds" if has_timed_out else None
    log_event("association_aborted", logging.WARNING, address=event.assoc.requestor.address, message=message)


def _is_ct(data: bytes, class_uid: str) -> bool:
    """An object of a CT class is CT unless its modality differs. Other classes need a usable slice."""
    try:
        with translate_parse_errors("The image"):
            parsed_slices = parse_slices(*headers.parse_header_bytes(data))
    except RefusalError:
        return class_uid in CT_CLASSES
    return any(
        isinstance(parsed, Slice) or (class_uid in CT_CLASSES and parsed.reason != Reason.NOT_CT)
        for parsed in parsed_slices
    )


def _get_calling_title(event: evt.Event) -> str:
    return event.assoc.requestor.primitive.calling_ae_title  # type: ignore[union-attr]
