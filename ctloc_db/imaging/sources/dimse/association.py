"""Opens associations with timeouts and actionable errors, at most one per server at a time."""

import socket
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from pydicom import DataElement, Dataset, config
from pydicom.datadict import dictionary_VR
from pynetdicom import AE, Association, _config, evt
from pynetdicom.pdu import A_ASSOCIATE_RJ
from pynetdicom.presentation import PresentationContext

from ctloc_db import forks
from ctloc_db.errors import UnavailableError
from ctloc_db.imaging.dicom.tags import Tags
from ctloc_db.imaging.limits import MIB
from ctloc_db.imaging.sources.dimse.address import Peer, get_calling_title

CONNECT_TIMEOUT_S = 10
READ_TIMEOUT_S = 600  # an archive may first have to recall the images, and need not report its progress

_config.LOG_REQUEST_IDENTIFIERS = _config.LOG_RESPONSE_IDENTIFIERS = False  # a server may add a name
_peer_locks: dict[Peer, forks.Lock] = {}


def create_application_entity() -> AE:
    entity = AE(get_calling_title())
    entity.connection_timeout, entity.acse_timeout = CONNECT_TIMEOUT_S, 3 * CONNECT_TIMEOUT_S
    entity.dimse_timeout = entity.network_timeout = READ_TIMEOUT_S
    entity.maximum_pdu_size = MIB
    return entity


@contextmanager
def open_association(
    peer: Peer, contexts: Sequence[PresentationContext], **options: Any
) -> Iterator[Association]:
    """`options` go to `AE.associate`. The association may have no accepted contexts."""
    rejections: list[A_ASSOCIATE_RJ] = []

    def record_rejection(event: evt.Event) -> None:
        """`is_rejected` stays false if the server closes the connection before `associate` checks it."""
        if isinstance(event.pdu, A_ASSOCIATE_RJ):
            rejections.append(event.pdu)

    handlers: list[Any] = [(evt.EVT_CONN_OPEN, set_tcp_nodelay), (evt.EVT_PDU_RECV, record_rejection)]
    handlers += options.pop("evt_handlers", ())
    with _peer_locks.setdefault(peer, forks.Lock()):
        try:
            association = create_application_entity().associate(
                peer.host, peer.port, list(contexts), peer.title, MIB, evt_handlers=handlers, **options
            )
        except OSError, UnicodeError:  # the host name is unknown or invalid
            raise UnavailableError(f"{peer} cannot be reached") from None
        if rejections:
            reason = rejections[0].reason_str
            raise UnavailableError(f"{peer} rejected the association ({reason}). {_format_title_hint()}")
        if not (association.is_established or association.rejected_contexts):
            raise UnavailableError(f"{peer} cannot be reached, or does not respond with the DICOM protocol")
        _disable_reactor_reads(association)
        try:
            yield association
        except BaseException:
            association.abort()
            raise
        association.release()


def _disable_reactor_reads(association: Association) -> None:
    """Under load, pynetdicom's reactor can miss its pause and discard a response, which hangs the request.

    Only the reactor reads without blocking, and a requestor has nothing for it to serve.
    """
    get_message = association.dimse.get_msg
    association.dimse.get_msg = lambda block=False: get_message(block) if block else (None, None)  # type: ignore[method-assign]


def get_status(peer: Peer, response: Dataset) -> int:
    if "Status" not in response:
        raise make_abort_error(peer)
    return response.Status


def make_abort_error(peer: Peer) -> UnavailableError:
    return UnavailableError(
        f"{peer} aborted the association, or did not respond in time. {_format_title_hint()}"
    )


def build_identifier(level: str, keys: Tags) -> Dataset:
    dataset = Dataset()
    for keyword, value in ({"QueryRetrieveLevel": level} | keys).items():
        dataset.add(DataElement(keyword, dictionary_VR(keyword), value, validation_mode=config.IGNORE))
    return dataset


def set_tcp_nodelay(event: evt.Event) -> None:
    """Without TCP_NODELAY, each small message waits about 40 ms for the previous acknowledgement."""
    event.assoc.dul.socket.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # type: ignore[union-attr]


def _format_title_hint() -> str:
    return f"Check its AE title, and that it admits this machine as {get_calling_title()} (CTLOC_DICOM_TITLE)"
