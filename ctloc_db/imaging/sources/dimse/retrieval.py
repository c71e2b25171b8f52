"""Retrieves instances of one series into memory, by C-GET or by C-MOVE. Nothing is written to disk."""

import errno
import threading
import time
from collections.abc import Collection, Iterator
from contextlib import contextmanager, nullcontext
from ipaddress import ip_network
from socketserver import BaseServer
from typing import Any

from pydicom import uid
from pynetdicom import Association, build_context, build_role, evt
from pynetdicom.transport import AssociationServer

from ctloc_db.errors import Reason, RefusalError, UnavailableError
from ctloc_db.imaging import limits
from ctloc_db.imaging.dicom import headers, tags
from ctloc_db.imaging.dicom.decoders import CODECS, LOSSY_SYNTAXES
from ctloc_db.imaging.dicom.slices import CT_CLASSES
from ctloc_db.imaging.files import translate_parse_errors
from ctloc_db.imaging.sources.dimse import accepting
from ctloc_db.imaging.sources.dimse import association as associations
from ctloc_db.imaging.sources.dimse.address import (
    Peer,
    get_calling_title,
    get_move_address,
    get_move_senders,
    is_in_network,
)
from ctloc_db.imaging.sources.dimse.association import (
    build_identifier,
    create_application_entity,
    get_status,
    make_abort_error,
    open_association,
    set_tcp_nodelay,
)

GET, MOVE = "1.2.840.10008.5.1.4.1.2.2.3", "1.2.840.10008.5.1.4.1.2.2.2"  # in the Study Root model
IMAGE_CLASSES = (*CT_CLASSES, uid.SecondaryCaptureImageStorage)
PORT_TIMEOUT_S = 60
LATE_IMAGE_TIMEOUT_S = 30  # idle time, for images that an asynchronous C-MOVE has announced
_MAX_UIDS_PER_REQUEST = 500  # an element holds up to 64 kB
_SUCCESS, _NOT_AUTHORISED = 0x0000, 0x0124
_OUT_OF_RESOURCES, _UNKNOWN_DESTINATION = 0xA701, 0xA801
_COMPRESSED_SYNTAXES = sorted(CODECS, key=LOSSY_SYNTAXES.__contains__)
# Non-image objects that scanners add to a CT series.
_OTHER_CLASSES = (uid.RawDataStorage, uid.XRayRadiationDoseSRStorage, uid.EnhancedSRStorage)


class NoConnectionError(RefusalError):
    """A C-MOVE failed before the server connected. Lost files and a blocked port both cause that."""


class Retrieval:
    """Accepts only the instances `requested_uids`, or any instance of the series if that is None."""

    def __init__(self, peer: Peer, series_keys: tags.Tags, requested_uids: Collection[str] | None) -> None:
        """`series_keys` contains StudyInstanceUID and SeriesInstanceUID."""
        self.files: dict[str, bytes] = {}
        self.bytes_moved = 0
        self.status = _SUCCESS  # the last non-success status
        self.series_instance_count = 0  # the instances that a SERIES-level request accounted for
        self.is_instance_count_known = False  # False if the server abandoned that request
        self._store_count = 0
        self._has_timed_out = False
        self._last_activity = time.monotonic()
        self._peer, self._series_keys = peer, series_keys
        self._requested_uids = None if requested_uids is None else set(requested_uids)
        self._has_server_connected = False
        self._handlers = [(evt.EVT_C_STORE, self._handle_store), (evt.EVT_DATA_RECV, self._count_bytes)]

    def run(self, expected_uids: Collection[str]) -> None:
        """Fills `files`. Any `expected_uids` that do not arrive are requested singly."""
        address, contexts = get_move_address(), _build_contexts()
        roles = [build_role(class_uid, scp_role=True) for class_uid in (*IMAGE_CLASSES, *_OTHER_CLASSES)]
        with open_association(
            self._peer, contexts, ext_neg=roles, evt_handlers=self._handlers
        ) as association:
            accepted_classes = {context.abstract_syntax for context in association.accepted_contexts}
            move_address = address if MOVE in accepted_classes else None
            if not move_address and GET not in accepted_classes:
                raise UnavailableError(
                    f"{self._peer} offers no C-GET. For C-MOVE, set CTLOC_DICOM_MOVE_PORT to the port at "
                    f"which it knows {get_calling_title()}"
                    if MOVE in accepted_classes
                    else f"{self._peer} offers neither C-GET nor C-MOVE in the Study Root model"
                )
            with self._run_listener(association, *move_address) if move_address else nullcontext():
                if self._requested_uids is None:
                    self._send_request(association, bool(move_address), [])
                sorted_uids = sorted(self._requested_uids or ())
                for start in range(0, len(sorted_uids), _MAX_UIDS_PER_REQUEST):
                    self._send_request(
                        association, bool(move_address), sorted_uids[start : start + _MAX_UIDS_PER_REQUEST]
                    )
                consecutive_failures = 0
                for instance_uid in expected_uids:  # some servers reject UID lists, or stop at a failure
                    if (
                        instance_uid not in self.files
                        and len(expected_uids) > 1
                        and consecutive_failures < 3
                        and not self._has_timed_out
                    ):
                        self._send_request(association, bool(move_address), [instance_uid])
                        consecutive_failures = 0 if instance_uid in self.files else consecutive_failures + 1
        if move_address and not self._has_server_connected and (self.status or self._has_timed_out):
            raise NoConnectionError(
                Reason.UNAVAILABLE,
                f"{self._peer} sent nothing (status {self.status:04X}). It may have lost these images. If "
                f"all series fail, check that it knows {get_calling_title()} at this machine's port "
                f"{move_address[1]}, and sends from its address or CTLOC_DICOM_MOVE_FROM",
            )

    def _send_request(self, association: Association, is_move: bool, instance_uids: list[str]) -> None:
        """Requests `instance_uids`, or the whole series if that is empty."""
        initial_store_count, self._last_activity = self._store_count, time.monotonic()
        keys = self._series_keys | ({"SOPInstanceUID": "\\".join(instance_uids)} if instance_uids else {})
        identifier = build_identifier("IMAGE" if instance_uids else "SERIES", keys)
        try:
            if is_move:
                with self._enforce_idle_timeout(association):
                    *_, (final_response, _) = association.send_c_move(identifier, get_calling_title(), MOVE)
            else:
                *_, (final_response, _) = association.send_c_get(identifier, GET)
        except RuntimeError:  # the association has ended
            raise make_abort_error(self._peer) from None
        announced_count = final_response.get("NumberOfCompletedSuboperations") or 0
        if is_move:
            self._wait_for_stores(initial_store_count + announced_count)
        limits.check_limit(
            "The size of the retrieved data in bytes", self.bytes_moved, limits.MAX_SERIES_BYTES
        )
        status = get_status(self._peer, final_response)
        if status == _UNKNOWN_DESTINATION:
            raise UnavailableError(
                f"{self._peer} does not know {get_calling_title()} as a destination for C-MOVE"
            )
        if not instance_uids and status in (_OUT_OF_RESOURCES, _NOT_AUTHORISED):
            raise UnavailableError(f"{self._peer} will not send images now (status {status:04X})")
        self.status = status or self.status
        if not instance_uids:
            failed_count = sum(
                final_response.get(f"NumberOf{state}Suboperations") or 0 for state in ("Failed", "Remaining")
            )
            self.series_instance_count = (
                len(self.files) + failed_count + max(announced_count - self._store_count, 0)
            )
            self.is_instance_count_known = status == _SUCCESS or status >> 12 == 0xB

    def _wait_for_stores(self, store_count: int) -> None:
        """An asynchronous server sends its final response first, and the images afterwards."""
        while self._store_count < store_count and self.bytes_moved <= limits.MAX_SERIES_BYTES:
            if time.monotonic() - self._last_activity > LATE_IMAGE_TIMEOUT_S:
                self._has_timed_out = True
                return
            time.sleep(0.005)

    @contextmanager
    def _enforce_idle_timeout(self, association: Association) -> Iterator[None]:
        """Replaces pynetdicom's timeouts, which ignore the images that arrive on another association."""
        association.dimse_timeout = association.network_timeout = None
        finished = threading.Event()

        def abort_when_idle() -> None:
            while (remaining_s := self._last_activity + associations.READ_TIMEOUT_S - time.monotonic()) > 0:
                if finished.wait(remaining_s):
                    return
            association.dimse.msg_queue.put((None, None))  # pynetdicom's signal for a timeout

        threading.Thread(target=abort_when_idle, daemon=True).start()
        try:
            yield
        finally:
            finished.set()

    def _handle_store(self, event: evt.Event) -> int:
        data, instance_uid = event.encoded_dataset(), str(event.file_meta.MediaStorageSOPInstanceUID)
        try:
            with translate_parse_errors("The image"):
                frame_tags = headers.parse_header_bytes(data).frames[0]
        except RefusalError:
            return _NOT_AUTHORISED
        has_matching_uids = (
            frame_tags.items() >= (self._series_keys | {"SOPInstanceUID": instance_uid}).items()
        )
        if not (has_matching_uids and (self._requested_uids is None or instance_uid in self._requested_uids)):
            return _NOT_AUTHORISED
        self.files[instance_uid] = data
        self._store_count += 1
        return _SUCCESS

    def _count_bytes(self, event: evt.Event) -> None:
        self._last_activity = time.monotonic()
        self.bytes_moved += len(event.data)
        if self.bytes_moved > limits.MAX_SERIES_BYTES:
            event.assoc.dul.socket.close()  # type: ignore[union-attr]

    @contextmanager
    def _run_listener(self, association: Association, host: str, port: int) -> Iterator[None]:
        """Listens for C-STORE. An empty `host` means the local address of `association`."""
        senders = [ip_network(association.acceptor.address), *get_move_senders()]

        def is_sender(request: object, client_address: Any) -> bool:
            return any(is_in_network(client_address[0], sender) for sender in senders)

        def negotiate_association(event: evt.Event) -> None:
            if event.assoc.requestor.primitive.called_ae_title.strip() == get_calling_title():  # type: ignore[union-attr]
                self._has_server_connected = True
                accepting.select_transfer_syntaxes(event)
            else:
                accepting.reject_association(event)

        handlers = [
            *self._handlers,
            (evt.EVT_CONN_OPEN, set_tcp_nodelay),
            (evt.EVT_REQUESTED, negotiate_association),
        ]
        local_host = association.dul.socket.socket.getsockname()[0]  # type: ignore[union-attr]
        listener = _bind_listener((host or local_host, port), handlers)
        listener.verify_request = is_sender  # type: ignore[method-assign]  # before a byte is read
        # pynetdicom's own thread takes half a second to stop, and this one starts for every series.
        threading.Thread(target=listener.serve_forever, args=[0.02], daemon=True).start()
        try:
            yield
        finally:
            BaseServer.shutdown(listener)
            listener.server_close()
            for incoming_association in listener.active_associations:
                incoming_association.join(1)  # the server may answer first and release afterwards
                if incoming_association.is_alive():
                    incoming_association.abort()


def _bind_listener(address: tuple[str, int], handlers: list[Any]) -> AssociationServer:
    """Waits up to `PORT_TIMEOUT_S` for the port, which several processes may share."""
    entity, deadline = create_application_entity(), time.monotonic() + PORT_TIMEOUT_S
    entity.add_supported_context("1.2.840.10008.1.1")  # C-ECHO
    while True:
        try:
            return entity.make_server(address, evt_handlers=handlers)
        except OSError as error:
            if error.errno != errno.EADDRINUSE or time.monotonic() > deadline:
                message = f"Cannot listen for C-MOVE on {address[0]}:{address[1]}: {error.strerror}"
                raise UnavailableError(message) from None
        time.sleep(0.05)


def _build_contexts() -> list[Any]:
    """One context per transfer syntax, so that C-GET can send a file without transcoding."""
    uncompressed_syntaxes = [tags.EXPLICIT_LITTLE, tags.IMPLICIT_LITTLE]
    return [
        *(build_context(class_uid, uncompressed_syntaxes) for class_uid in (GET, MOVE, *_OTHER_CLASSES)),
        *(
            build_context(class_uid, syntax)
            for class_uid in IMAGE_CLASSES
            for syntax in (*uncompressed_syntaxes, *_COMPRESSED_SYNTAXES)
        ),
    ]
