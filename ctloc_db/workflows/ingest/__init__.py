"""Stores scans in the atlas (`add`) or the archive (`index`)."""
