"""The tables, as SQLAlchemy metadata. A test verifies that the migrations match it."""

from ctloc_db.store.schema import deliveries, evaluation, jobs, models, review, volumes
from ctloc_db.store.schema.base import metadata

__all__ = ["deliveries", "evaluation", "jobs", "metadata", "models", "review", "volumes"]
