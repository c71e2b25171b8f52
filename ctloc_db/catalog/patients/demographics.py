"""Assigns a scan to one of the people whose headers have the same PatientID.

Name, birth date and sex are compared as keyed hashes that also depend on the id.
"""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

from ctloc_db.catalog.contents import read_identities
from ctloc_db.catalog.patients.hashing import PatientHasher, is_real_id
from ctloc_db.imaging.contents import Identity
from ctloc_db.imaging.volume import Volume
from ctloc_db.store import volumes
from ctloc_db.store.database import Connection
from ctloc_db.store.volumes import PatientHashes, StoredVolume

_MAX_PLACEHOLDER_DATE = "19010101"  # anonymisers write 00010101, 18581117, 19000101 or this


def hash_patient(hasher: PatientHasher, volume: Volume) -> PatientHashes:
    """The hashes that can be computed from the header alone."""
    header_patient = hasher.hash_header(volume.header)
    if header_patient is None:
        return PatientHashes(patient=hasher.hash_volume(volume))
    bare_patient = hasher.hash_id(volume.header.patient_id or "")
    identity = read_identities(volume).get(len(volume) // 2)
    values = _normalise_demographics(identity) if identity else ()
    demographics = [value and hasher.hash_values("demographics", bare_patient, value) for value in values]
    return PatientHashes(
        patient=header_patient,
        header_patient=header_patient,
        bare_patient=bare_patient,
        demographics=demographics if any(demographics) else None,
    )


def resolve_patient(
    connection: Connection, hasher: PatientHasher, hashes: PatientHashes, stored: StoredVolume | None = None
) -> PatientHashes:
    """Sets the person in `hashes` from `hash_patient`. `stored` is the scan's stored volume, if any."""
    if hashes.header_patient is None:
        return hashes
    is_same_id = stored and stored.header_patient == hashes.header_patient
    previous = stored.header_person if stored and is_same_id else None
    if not (stored and previous and stored.demographics == hashes.demographics):
        other_hashes = volumes.list_hashes_by_id(connection, hashes, stored.id if stored else None)
        previous = _choose_patient(hasher, hashes, other_hashes, previous)
    return replace(
        hashes, patient=previous, resolved_patient=None if previous == hashes.header_patient else previous
    )


def _choose_patient(
    hasher: PatientHasher, hashes: PatientHashes, other_hashes: Sequence[PatientHashes], previous: str | None
) -> str:
    records_by_patient: defaultdict[str, list[PatientHashes]] = defaultdict(list)
    for other in other_hashes:
        records_by_patient[other.header_person or ""].append(other)
    same_id_patients = {
        other.header_person for other in other_hashes if other.header_patient == hashes.header_patient
    }
    match_counts = {}
    for patient, records in records_by_patient.items():
        comparisons = [_compare_demographics(hashes, record) for record in records]
        match_count = max(matches for matches, _ in comparisons)
        if patient in same_id_patients:
            is_eligible = not any(mismatches >= 2 and not matches for matches, mismatches in comparisons)
        else:  # different hashes join only if one lacks the issuer, and both name and birth date match
            header_hashes = {hashes.header_patient, *(record.header_patient for record in records)}
            is_eligible = match_count == 2 and hashes.bare_patient in header_hashes
        # Among several people, a lack of contradiction is no evidence.
        if is_eligible and (match_count or len(same_id_patients) == 1 or patient == previous):
            match_counts[patient] = match_count
    if match_counts:
        return max(match_counts, key=lambda patient: (match_counts[patient], patient == previous))
    if previous and previous not in records_by_patient:
        return previous
    if hashes.header_patient and not same_id_patients and hashes.header_patient not in records_by_patient:
        return hashes.header_patient
    return hasher.hash_values("namesake", hashes.header_patient, hashes.demographics)


def _compare_demographics(a: PatientHashes, b: PatientHashes) -> tuple[int, int]:
    """The count of matches in name and birth date, and of mismatches in name, birth date and sex."""
    pairs = zip(a.demographics or (), b.demographics or (), strict=False)
    is_equal = [x == y if x and y else None for x, y in pairs]
    return is_equal[:2].count(True), is_equal.count(False)


def _normalise_demographics(identity: Identity) -> tuple[str | None, ...]:
    """None stands for a value that is missing or a placeholder."""
    name = unicodedata.normalize("NFKD", identity["PatientName"].partition("=")[0]).casefold()
    name = "".join(character for character in name if not unicodedata.combining(character))
    birth_date, sex = re.sub(r"\D", "", identity["PatientBirthDate"]), identity["PatientSex"].upper()[:1]
    return (
        "^".join(sorted(re.findall(r"[^\W_]+", name))) if is_real_id(name) else None,
        birth_date if birth_date > _MAX_PLACEHOLDER_DATE else None,
        sex if sex in ("F", "M") else None,
    )
