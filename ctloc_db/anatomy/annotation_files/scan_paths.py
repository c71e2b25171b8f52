"""Resolves the scan paths in a table, including paths written on Windows."""

import os
import unicodedata
from collections import Counter
from collections.abc import Callable, Collection
from functools import cache
from pathlib import Path, PureWindowsPath


def resolve_scan_paths(cells: Collection[str], directory: Path) -> dict[str, Path]:
    """The path of each of `cells`, for a table in `directory`. The path need not exist."""
    find_path = _create_path_finder(directory)
    root = _find_windows_root(cells, find_path)
    paths = {}
    for cell in cells:
        windows_path = PureWindowsPath(cell)
        if root and windows_path.is_relative_to(root):
            windows_path = windows_path.relative_to(root)
        literal_path = directory / os.path.expanduser(cell)  # noqa: PTH111
        existing_path = literal_path if _path_exists(literal_path) else find_path(windows_path)
        paths[cell] = existing_path or directory / os.path.expanduser(windows_path.as_posix())  # noqa: PTH111
    return paths


def _path_exists(path: Path) -> bool:
    return os.path.exists(path)  # noqa: PTH110 (Path.exists raises on a name that is too long)


def _fold_case(name: str) -> str:
    return unicodedata.normalize("NFC", name).casefold()


def _create_path_finder(directory: Path) -> Callable[[PureWindowsPath], Path | None]:
    """Returns a case-insensitive lookup of paths relative to `directory`. An ambiguous path gives None."""

    @cache
    def list_children(parent: Path) -> dict[str, list[Path]]:
        children: dict[str, list[Path]] = {}
        for child in parent.glob("*"):
            children.setdefault(_fold_case(child.name), []).append(child)
        return children

    def find_path(relative_path: PureWindowsPath) -> Path | None:
        if relative_path.anchor:
            return None
        path = directory
        for part in relative_path.parts:
            matches = (
                [path / part] if _path_exists(path / part) else list_children(path).get(_fold_case(part), [])
            )
            if len(matches) != 1:
                return None
            path = matches[0]
        return path

    return find_path


def _find_windows_root(
    cells: Collection[str], find_path: Callable[[PureWindowsPath], Path | None]
) -> PureWindowsPath | None:
    """The Windows directory that maps to the table's directory: the root that resolves the most `cells`."""
    roots: Counter[PureWindowsPath] = Counter()
    for path in {PureWindowsPath(cell) for cell in cells}:
        if path.drive and os.name != "nt":
            roots.update(root for root in path.parents if find_path(path.relative_to(root)))
    match roots.most_common(2):
        case [(root, _)]:
            return root
        case [(root, count), (_, second_count)] if count > second_count:
            return root
    return None
