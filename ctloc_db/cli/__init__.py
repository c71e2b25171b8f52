"""The `ctloc` command: a thin layer over the public API."""
