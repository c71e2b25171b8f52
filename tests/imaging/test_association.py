import time

from pynetdicom import build_context
from pynetdicom.dimse_primitives import C_STORE

from ctloc_db.imaging.sources.dimse.address import parse_peer
from ctloc_db.imaging.sources.dimse.association import open_association
from tests.support.destinations import DicomReceiver


def test_reactor_does_not_consume_responses():
    response = 1, C_STORE()
    with (
        DicomReceiver("AI").run() as receiver,
        open_association(
            parse_peer(receiver.url), [build_context("1.2.840.10008.5.1.4.1.1.2")]
        ) as association,
    ):
        association.dimse.msg_queue.put(response)  # as if it arrived before the reactor had paused
        time.sleep(0.2)
        assert list(association.dimse.msg_queue.queue) == [response]
