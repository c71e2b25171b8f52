"""A small query/retrieve server on loopback, with faults that neither Orthanc nor dcmqrscp can be given."""

import time
from contextlib import contextmanager
from dataclasses import dataclass, field

from pydicom import Dataset, uid
from pynetdicom import AE, build_context, evt, sop_class

from ctloc_db.imaging.sources.dimse.association import set_tcp_nodelay
from ctloc_db.imaging.sources.dimse.client import FIND
from ctloc_db.imaging.sources.dimse.retrieval import GET, MOVE

UNIQUE_KEYS = {"STUDY": "StudyInstanceUID", "SERIES": "SeriesInstanceUID", "IMAGE": "SOPInstanceUID"}
STORAGE_CLASSES = [uid.CTImageStorage, uid.RawDataStorage]


@dataclass
class QuirkyPacs:
    instances: list
    move_port: int = 0
    max_image_rows: int | None = None
    has_instance_count: bool = True
    find_statuses: dict = field(default_factory=dict)  # a failure status by query level
    retrieve_statuses: dict = field(default_factory=dict)
    store_interval_s: float = 0  # if set, C-MOVE sends no pending responses

    def match_instances(self, query):
        keys = {key: query[key].value for key in UNIQUE_KEYS.values() if query.get(key)}
        keys = {key: [value] if isinstance(value, str) else value for key, value in keys.items()}
        return [instance for instance in self.instances if all(instance.get(k) in keys[k] for k in keys)]

    def handle_find(self, event):
        level, groups = event.identifier.QueryRetrieveLevel, {}
        if level in self.find_statuses:
            yield self.find_statuses[level], None
            return
        for instance in self.match_instances(event.identifier):
            groups.setdefault(instance.get(UNIQUE_KEYS[level]), []).append(instance)
        for group in list(groups.values())[: self.max_image_rows if level == "IMAGE" else None]:
            row = Dataset()
            row.update({key: group[0].get(key) for key in event.identifier.dir() if key in group[0]})
            if level == "SERIES" and self.has_instance_count:
                row.NumberOfSeriesRelatedInstances = len(group)
            yield 0xFF00, row

    def handle_get(self, event):
        matches = self.match_instances(event.identifier)
        yield len(matches)
        if status := self.retrieve_statuses.get(event.identifier.QueryRetrieveLevel):
            yield status, None
        else:
            yield from ((0xFF00, instance) for instance in matches)

    def handle_move(self, event):
        contexts = [build_context(kind, uid.ExplicitVRLittleEndian) for kind in STORAGE_CLASSES]
        if self.retrieve_statuses.get(event.identifier.QueryRetrieveLevel):
            return  # pynetdicom answers C514 without connecting
        if self.store_interval_s:
            association = AE("OWN").associate("127.0.0.1", self.move_port, contexts, "CTLOC")
            for instance in self.match_instances(event.identifier):
                time.sleep(self.store_interval_s)
                if association.is_established:
                    association.send_c_store(instance)
            association.release()
        yield "127.0.0.1", self.move_port, {"contexts": contexts, "evt_handlers": [NO_DELAY_HANDLER]}
        yield from [0] if self.store_interval_s else self.handle_get(event)

    @contextmanager
    def serve(self):
        """Yields the server's URL."""
        entity = AE("OWN")
        for kind in (FIND, GET, MOVE, sop_class.Verification):
            entity.add_supported_context(kind)
        for kind in STORAGE_CLASSES:
            entity.add_supported_context(kind, uid.ExplicitVRLittleEndian, scu_role=True, scp_role=True)
        handlers = [
            NO_DELAY_HANDLER,
            (evt.EVT_C_FIND, self.handle_find),
            (evt.EVT_C_GET, self.handle_get),
            (evt.EVT_C_MOVE, self.handle_move),
        ]
        server = entity.start_server(("127.0.0.1", 0), block=False, evt_handlers=handlers)
        try:
            yield f"dicom://OWN@127.0.0.1:{server.server_address[1]}"
        finally:
            entity.shutdown()


NO_DELAY_HANDLER = (evt.EVT_CONN_OPEN, set_tcp_nodelay)
