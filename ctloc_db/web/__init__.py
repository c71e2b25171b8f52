"""The viewer and HTTP API: a thin layer over the public API."""
