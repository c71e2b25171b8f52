"""Locates CT slices in the body. `connect()` and `Locator()` are the entry points; see docs/python.md."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from ctloc_db.errors import CtlocError, Reason, RefusalError, UnavailableError, UsageError

if TYPE_CHECKING:
    from ctloc_db.api.locator import Locator
    from ctloc_db.catalog.stored_volume import OpenedVolume
    from ctloc_db.client import Client, connect
    from ctloc_db.imaging.volume import Volume
    from ctloc_db.results import (
        AlignedSlice,
        Alignment,
        Applied,
        Audited,
        AuditGroup,
        Backup,
        Correction,
        Delivery,
        Doubtful,
        Evaluation,
        Exported,
        Fetched,
        Forgotten,
        Ingested,
        Job,
        LocatedSlice,
        Location,
        Match,
        ModelInfo,
        Neighbour,
        Organ,
        OrganInfo,
        PlannedDelivery,
        Prior,
        QueueSummary,
        Result,
        Training,
        VolumeInfo,
    )
    from ctloc_db.tables import to_dataframe, to_records
    from ctloc_db.workflows.viewer.view import View

__all__ = [
    "AlignedSlice",
    "Alignment",
    "Applied",
    "AuditGroup",
    "Audited",
    "Backup",
    "Client",
    "Correction",
    "CtlocError",
    "Delivery",
    "Doubtful",
    "Evaluation",
    "Exported",
    "Fetched",
    "Forgotten",
    "Ingested",
    "Job",
    "LocatedSlice",
    "Location",
    "Locator",
    "Match",
    "ModelInfo",
    "Neighbour",
    "OpenedVolume",
    "Organ",
    "OrganInfo",
    "PlannedDelivery",
    "Prior",
    "QueueSummary",
    "Reason",
    "RefusalError",
    "Result",
    "Training",
    "UnavailableError",
    "UsageError",
    "View",
    "Volume",
    "VolumeInfo",
    "connect",
    "to_dataframe",
    "to_records",
]
_MODULE_BY_NAME = {
    "connect": "client",
    "to_dataframe": "tables",
    "to_records": "tables",
    "Client": "client",
    "Locator": "api.locator",
    "OpenedVolume": "catalog.stored_volume",
    "View": "workflows.viewer.view",
    "Volume": "imaging.volume",
}


def __getattr__(name: str) -> Any:
    """Imports `name` on first access, so that `ctloc --help` starts quickly."""
    if name in __all__:
        return getattr(import_module(f"ctloc_db.{_MODULE_BY_NAME.get(name, 'results')}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
