"""The bundled starter atlas, which lets ctloc locate slices before the user adds annotations.

See CREDITS.md.
"""

from pathlib import Path

ATLAS = Path(__file__).with_name("atlas.npz")
VERSION = 4  # increment with every rebuilt atlas, so that existing databases import it


def is_public(patient: str) -> bool:
    return patient.startswith("starter:")
