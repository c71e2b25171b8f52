"""The ingestion service: a thin layer over the public API."""
