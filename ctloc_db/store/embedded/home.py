"""ctloc's home directory."""

import os
from pathlib import Path

import platformdirs


def get_default_home() -> Path:
    """`CTLOC_HOME`, or else the platform's user data directory."""
    if configured_path := os.environ.get("CTLOC_HOME"):
        return Path(configured_path).expanduser().absolute()
    return platformdirs.user_data_path("ctloc")
