"""A private PostgreSQL server with pgvector, for when no database URL is set."""

from ctloc_db.store.embedded.server import EmbeddedServer

__all__ = ["EmbeddedServer"]
