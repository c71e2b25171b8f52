"""Names a volume's files from the template `name`, so that no two volumes share a name."""

import re
import unicodedata
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from ctloc_db.errors import UsageError
from ctloc_db.imaging.output_directory import has_conflict, lock_directory, move_files
from ctloc_db.options import FetchOptions
from ctloc_db.templates import Template
from ctloc_db.workflows.fetch.columns import Columns, remove_extension
from ctloc_db.workflows.fetch.files import CopyResult
from ctloc_db.workflows.fetch.manifest import MANIFEST_NAMES, Manifest

QC_DIRECTORY = "qc"
_MAX_PART_BYTES = 100  # leaves room for a scan key and a mask's name within a file name's 255 bytes
_MAX_PARTS = 8


class Targets(NamedTuple):
    entry: Path  # the file or directory that the manifest lists
    paths: dict[Path, Path]  # by staged file, the scan's files first


def parse_name(options: FetchOptions) -> Template | None:
    if options.name is None:
        return None
    template = Template(options.name, "name")
    parts = re.split(r"[/\\]", options.name)
    if len(parts) > _MAX_PARTS or not all(part.strip(". ") for part in parts):
        raise UsageError(f"`name` must be a relative path of at most {_MAX_PARTS} parts, without . or ..")
    if options.layout and len(parts) > 1:
        raise UsageError("With `layout`, `name` cannot contain a directory.")
    return template


def format_name(template: Template, values: Columns) -> str:
    """A relative path of letters, digits, dots, hyphens and underscores. Only `template` adds directories."""
    text = remove_extension(template.fill(values, _replace_unsafe_characters, "unknown"))
    parts = (_replace_unsafe_characters(part).encode()[:_MAX_PART_BYTES] for part in text.split("/"))
    name = "/".join(part.decode(errors="ignore").strip(".-") or "unknown" for part in parts)
    return f"_{name}" if name.partition("/")[0].lower() in (QC_DIRECTORY, *MANIFEST_NAMES) else name


def _replace_unsafe_characters(text: str) -> str:
    return re.sub(r"[^\w.-]+|\.{2,}", "_", unicodedata.normalize("NFC", text))


def list_plain_targets(staged: CopyResult, directory: Path, name: str) -> Targets:
    """DICOM files get the directory `name`. NIfTI files get `name` as their stem."""
    first_file, *other_files = staged.files
    if first_file.suffix == ".dcm":
        return Targets(directory / name, {file: directory / name / file.name for file in staged.files})
    entry = directory / (name + first_file.name.removeprefix(remove_extension(first_file.name)).lower())
    return Targets(
        entry, {first_file: entry} | {file: directory / f"{name}-{file.name}" for file in other_files}
    )


def move_to_unique_name(
    name: str, scan_key: str, list_targets: Callable[[str], Targets], manifest: Manifest
) -> tuple[str, list[Path]]:
    """Appends `scan_key` to a `name` that another scan has. Returns the final name and the files.

    A scan keeps the name that `manifest` lists for it, so a repeated run creates no duplicate.
    """
    unique_name = f"{name}_{scan_key}"
    targets, unique_targets = list_targets(name), list_targets(unique_name)
    owner = manifest.get_scan_key(targets.entry)
    with lock_directory(manifest.directory):
        if owner != scan_key and (
            owner or manifest.get_scan_key(unique_targets.entry) or has_conflict(*targets)
        ):
            name, targets = unique_name, unique_targets
        move_files(targets.paths)
    return name, list(targets.paths.values())
