"""A patient is stored only as a keyed hash. The key is stored outside the database."""

import hmac
import json
import os
import re
import secrets
import tempfile
from contextlib import suppress

from ctloc_db.catalog.context import Context
from ctloc_db.errors import CtlocError, UsageError
from ctloc_db.imaging.contents import Identity
from ctloc_db.imaging.volume import Header, Volume
from ctloc_db.store import settings

_KEY_FILE = "patient.key"
_MIN_KEY_LENGTH = 16
_FINGERPRINT_SETTING = "patient_key_fingerprint"
_KEY_HINT = (
    "Set CTLOC_PATIENT_KEY to the key of the machine that first added scans: "
    f"the text of {_KEY_FILE} in its CTLOC_HOME."
)
# Placeholders that anonymisers write. Treated as an id, one would merge many patients.
_PLACEHOLDER_PATTERN = re.compile(
    r"(anon(ym(ous|e|o|us)?|ymi[sz](ed|iert|e))?|anonimo|deid(entified)?|removed|redacted|hidden|masked|unknown"
    r"|unbekannt|inconnu|none|null|empty|blank|dummy|default|test|not(available|specified)|(no)?(patient|id|name)"
    r"|subject){1,4}|na|x*|0*"
)


class PatientKeyError(CtlocError):
    """This machine has no patient key, or not the database's."""


class PatientHasher:
    """Hashes ids with the database's key.

    Only callers that store scans may `create` the key. Until then no hash is stored, so a random key works.
    """

    def __init__(self, context: Context, *, create: bool = False) -> None:
        with context.database.snapshot() as connection:
            expected = settings.get_setting(connection, _FINGERPRINT_SETTING)
        if create:
            make_key_file(context)
        if (key := _read_key(context)) is None and expected:
            raise PatientKeyError(f"This machine lacks the database's patient key. {_KEY_HINT}")
        self._key, self.has_key = key or secrets.token_bytes(32), key is not None
        fingerprint = self.hash_values("fingerprint")
        if create and expected is None:
            with context.database.transaction() as connection:
                expected = settings.set_default_setting(connection, _FINGERPRINT_SETTING, fingerprint)
        if expected not in (None, fingerprint):
            raise PatientKeyError(f"This database was filled with another patient key. {_KEY_HINT}")

    def hash_id(self, patient_id: str, issuer: str | None = None) -> str:
        return self.hash_values("patient", (issuer or "").strip(), patient_id.strip())

    def hash_header(self, header: Header) -> str | None:
        has_real_id = header.patient_id and is_real_id(header.patient_id)
        return self.hash_id(header.patient_id or "", header.issuer) if has_real_id else None

    def hash_study(self, study_uid: str | None) -> str:
        """A study whose header has no real id counts as a patient."""
        return self.hash_values("study", study_uid)

    def hash_volume(self, volume: Volume) -> str:
        """Hashes the header's id, else the study UID, else the volume's fingerprint."""
        header = volume.header
        if header_hash := self.hash_header(header):
            return header_hash
        return (
            self.hash_study(header.study_uid)
            if header.study_uid
            else self.hash_values("volume", volume.fingerprint())
        )

    def hash_stated_id(self, stated_id: str | None, header: Header) -> str | None:
        """Hashes a landmark table's id. None if it is a placeholder or equals the header's id."""
        is_distinct = stated_id and is_real_id(stated_id) and stated_id != header.patient_id
        return self.hash_id(stated_id) if stated_id and is_distinct else None

    def hash_table_id(self, stated_patient: str, scope: object) -> str:
        """`scope` is the id's issuer if the table names one, and else identifies the table."""
        return self.hash_values("table", stated_patient, scope)

    def hash_identity(self, identity: Identity) -> str:
        return self.hash_values("identity", *identity.values)

    def get_header_hashes(self, header: Header) -> tuple[str | None, str]:
        """The current hash, and the hash stored before the id was classified as a placeholder."""
        return self.hash_header(header), self.hash_id(header.patient_id or "", header.issuer)

    def get_export_alias(self, patient: str) -> str:
        """An alias that is stable across exports, and cannot be traced to a local hash."""
        return patient if ":" in patient else f"import:{self.hash_values('exported patient', patient)}"

    def get_export_fingerprint(self, fingerprint: str) -> str:
        return self.hash_values("exported volume", fingerprint)

    def hash_values(self, *parts: object) -> str:
        """The keyed hash of anything else that could name a patient, such as a path."""
        return hmac.digest(self._key, json.dumps(parts).encode(), "sha256").hex()[:32]


def is_real_id(patient_id: str) -> bool:
    return not _PLACEHOLDER_PATTERN.fullmatch(re.sub(r"[\W_]", "", patient_id.lower()))


def check_real_id(patient_id: str) -> None:
    if not is_real_id(patient_id):
        raise UsageError(
            "This id counts as a placeholder, so each study that has it is a patient of its own. "
            "Give the hash that `ctloc volumes --json` lists, or a volume's id."
        )


def is_listed_hash(text: str) -> bool:
    """Whether `text` has the format in which `volumes` lists a patient."""
    return text.isprintable() and bool(re.fullmatch(r"[0-9a-f]{32}|(starter|import):.+", text))


def get_starter_patient(public_id: str) -> str:
    """The starter atlas's patients are public, and have the same name in every database."""
    return "starter:" + re.sub(r"[\W_]+", "-", public_id.strip().lower())


def is_imported(patient: str) -> bool:
    return patient.startswith("import:")


def make_key_file(context: Context) -> None:
    """Creates the key file, unless this machine has a key or the database expects one."""
    with context.database.snapshot() as connection:
        if settings.get_setting(connection, _FINGERPRINT_SETTING) or _read_key(context):
            return
    context.home.mkdir(mode=0o700, parents=True, exist_ok=True)
    # Hard-linking a complete file is atomic, so concurrent commands agree on one key.
    with tempfile.NamedTemporaryFile("w", dir=context.home) as file, suppress(FileExistsError):
        print(secrets.token_hex(32), file=file, flush=True)
        os.fsync(file.fileno())
        (context.home / _KEY_FILE).hardlink_to(file.name)


def _read_key(context: Context) -> bytes | None:
    key, path = os.environ.get("CTLOC_PATIENT_KEY"), context.home / _KEY_FILE
    if not (key or path.exists()):
        return None
    if len(key := (key or path.read_text()).strip()) < _MIN_KEY_LENGTH:
        raise UsageError(f"The patient key must have at least {_MIN_KEY_LENGTH} characters.")
    return key.encode()
