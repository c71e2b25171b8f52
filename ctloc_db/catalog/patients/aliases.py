"""Groups all hashes that may belong to one person, so that no fold or test set splits a person.

Ambiguous hashes are joined. `resolver.py` keeps them apart, for finding and deleting a patient's scans.
"""

from collections import defaultdict

from ctloc_db.catalog.context import Context
from ctloc_db.catalog.patients.graph import find_reachable
from ctloc_db.catalog.patients.hashing import PatientHasher
from ctloc_db.store import volumes

MAX_STATED_IDS = 2  # a header's id that tables give to more patients is an anonymiser's placeholder


class PatientAliases:
    """Links the hashes of one person. Export aliases are included only with `hasher`."""

    def __init__(self, context: Context, hasher: PatientHasher | None = None) -> None:
        self._export_hasher = hasher
        self._links: defaultdict[str, set[str]] = defaultdict(set)
        self._headers_by_patient: defaultdict[str, set[str]] = defaultdict(set)
        self._patients_by_header: defaultdict[str, set[str]] = defaultdict(set)
        with context.database.snapshot() as connection:
            atlas_volumes = volumes.list_volumes(connection, "atlas")
        patient_by_fingerprint: dict[str, str] = {}
        for volume in atlas_volumes:
            self.register_patient(patient := volume.stated_patient or volume.patient, volume.header_patient)
            self.link_aliases(patient, volume.patient)
            self.link_aliases(patient, patient_by_fingerprint.setdefault(volume.fingerprint, patient))

    def register_patient(self, patient: str, header_patient: str | None = None) -> None:
        """Records a scan's patient hash, and the hash of its header's id."""
        if header_patient and header_patient != patient:
            self._headers_by_patient[patient].add(header_patient)
            self._patients_by_header[header_patient].add(patient)
        for alias in filter(None, (patient, header_patient)):
            if self._export_hasher:
                self.link_aliases(alias, self._export_hasher.get_export_alias(alias))

    def link_aliases(self, alias: str, other_alias: str) -> None:
        self._links[alias].add(other_alias)
        self._links[other_alias].add(alias)

    def get_aliases(self, *patients: str) -> set[str]:
        """`patients`, and all other hashes of the same people."""
        return find_reachable(patients, self._get_linked_aliases)

    def _get_linked_aliases(self, alias: str) -> set[str]:
        self.register_patient(alias)
        headers = {
            header
            for header in self._headers_by_patient[alias]
            if len(self._patients_by_header[header]) <= MAX_STATED_IDS
        }
        return self._links[alias] | self._patients_by_header[alias] | headers

    def get_canonical_alias(self, patient: str) -> str:
        """The same result for every alias of one person."""
        return min(self.get_aliases(patient))
