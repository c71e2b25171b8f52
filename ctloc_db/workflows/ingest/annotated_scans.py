"""Joins annotation files with the scans that they describe."""

import os
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache
from itertools import groupby
from pathlib import Path
from typing import Any, NoReturn

from ctloc_db.anatomy.annotation_files.marks import InvalidMark, Mark
from ctloc_db.anatomy.annotation_files.markups import read_markups
from ctloc_db.anatomy.annotation_files.organ_table import ORGAN_TABLE, OrganMark
from ctloc_db.anatomy.annotation_files.phase_table import PHASE_TABLE, PhaseMark
from ctloc_db.anatomy.annotation_files.rois import RoiLabeller, RoiMap, parse_roi_map
from ctloc_db.anatomy.annotation_files.table import (
    LANDMARK_TABLE,
    ScanRows,
    Table,
    TableLayout,
    get_scan_key,
    read_rows,
)
from ctloc_db.anatomy.labels import Annotation, check_annotations, make_annotation_error, merge_repeats
from ctloc_db.anatomy.names import parse_level
from ctloc_db.anatomy.organs import OrganLabels
from ctloc_db.anatomy.phases import Phase
from ctloc_db.errors import Reason, RefusalError, UsageError
from ctloc_db.imaging.files import get_file_version
from ctloc_db.imaging.read import read_scans
from ctloc_db.imaging.volume import Skipped, Volume
from ctloc_db.workflows.ingest.marks_to_slices import (
    check_one_frame,
    check_within,
    group_marks_by_volume,
    resolve_landmark_marks,
    resolve_organ_marks,
)

PathLike = str | os.PathLike[str]


@dataclass
class AnnotatedScan:
    """A volume with validated annotations. Without `annotations`, a new volume votes for no position."""

    volume: Volume
    annotations: list[Annotation]
    patient: str | None = field(default=None, repr=False)  # the table's patient column
    id_scope: object = field(default=None, repr=False)  # of `patient`: its issuer, or else the table
    organs: OrganLabels = field(default_factory=dict)
    notes: tuple[str, ...] = field(default=(), repr=False)  # ROI names are free text
    phase: Phase | None = None


def read_annotated_scans(
    scan: PathLike | Volume | None = None,
    *,
    landmarks: PathLike | Mapping[Any, float] | None = None,
    segmentation: PathLike | None = None,
    markups: PathLike | None = None,
    organs: PathLike | None = None,
    phases: PathLike | None = None,
    roi_map: RoiMap | None = None,
    site_organs: Collection[str] = (),
) -> Iterator[AnnotatedScan | Skipped]:
    """Yields each annotated volume, and a `Skipped` for each file, scan or row that cannot be used.

    `landmarks` is a table's path, or a mapping from landmark or position to `z_mm`. Only a table
    makes `scan` optional. Invalid arguments raise `UsageError` immediately; scans are opened lazily.
    `segmentation` labels the known organs, `site_organs`, and the organs in `roi_map`.
    """
    if (roi_map := parse_roi_map(roi_map)) and segmentation is None:
        raise UsageError("`map` names the ROIs of a `segmentation`, so give one")
    landmark_source_count = sum(argument is not None for argument in (landmarks, segmentation, markups))
    if landmark_source_count > 1 or (not landmark_source_count and organs is None and phases is None):
        raise UsageError(
            "Give exactly one of `landmarks`, `segmentation` and `markups`, or only `organs` or `phases`"
        )
    layout, label_table = (ORGAN_TABLE, organs) if phases is None else (PHASE_TABLE, phases)
    if label_table is not None:
        other_organs = None if phases is None else organs
        has_other_labels = bool(landmark_source_count) or other_organs is not None
        annotated = (
            read_annotated_scans(
                scan,
                landmarks=landmarks,
                segmentation=segmentation,
                markups=markups,
                organs=other_organs,
                roi_map=roi_map,
                site_organs=site_organs,
            )
            if has_other_labels
            else ()
        )
        return _catch_refusal(
            os.fspath(label_table),
            _merge_label_table(
                annotated, label_table, layout, scan, include_remaining=scan is None or not has_other_labels
            ),
        )
    if isinstance(landmarks, str | os.PathLike):
        return _catch_refusal(os.fspath(landmarks), _annotate_from_table(landmarks, scan))
    if scan is None:
        raise UsageError("Name the scan that these annotations describe")
    if segmentation is not None:
        labeller = RoiLabeller(roi_map, site_organs)
        return _catch_refusal(
            _get_source(scan), _annotate_from_segmentation(scan, Path(segmentation), labeller)
        )
    if markups is not None:
        return _catch_refusal(os.fspath(markups), _annotate_from_markups(scan, markups))
    return _annotate_from_marks(scan, _parse_marks(landmarks), _get_source(scan))


def attach_organ_labels(
    scans: Iterable[AnnotatedScan | Skipped], organs: PathLike | None
) -> Iterator[AnnotatedScan | Skipped]:
    """Attaches the matching rows of the table `organs` to `scans`, and ignores the other rows."""
    if organs is None:
        return iter(scans)
    return _catch_refusal(os.fspath(organs), _merge_label_table(scans, organs, ORGAN_TABLE, None, False))


def attach_phase_labels(
    scans: Iterable[AnnotatedScan | Skipped], phases: PathLike
) -> Iterator[AnnotatedScan | Skipped]:
    """Like `attach_organ_labels`, for a phase table."""
    return _catch_refusal(os.fspath(phases), _merge_label_table(scans, phases, PHASE_TABLE, None, False))


def list_table_scans(path: PathLike, layout: TableLayout[Any] = LANDMARK_TABLE) -> list[Path | Skipped]:
    """Lists a table's scan paths without opening them, and a `Skipped` for each row without a scan.

    `read_annotated_scans(scan, landmarks=path)` then reads one scan and reports its invalid rows.
    """
    source = os.fspath(path)
    try:
        table = _read_scan_table(path, layout)
    except RefusalError as error:
        return [Skipped(source, error.reason, error.message)]
    paths = [rows.path or _skip_url(name) for name, rows in table.scans.items()]
    return [*_skip_invalid_marks(source, table.unassigned_rows.marks), *paths]


def _read_table[Entry](path: PathLike, layout: TableLayout[Entry]) -> Table[Entry]:
    return _read_table_cached(Path(path), _get_table_version(path), layout)


def _get_table_version(table: PathLike) -> tuple[object, ...] | None:
    try:
        return os.path.realpath(table), get_file_version(os.fspath(table))
    except OSError:  # `read_rows` reports the error
        return None


@lru_cache(maxsize=2)
def _read_table_cached(path: Path, version: object, layout: TableLayout[Any]) -> Table[Any]:
    """Cached by `version`, because a worker runs one job for each scan of the table."""
    return read_rows(path, layout)


def _read_scan_table[Entry](path: PathLike, layout: TableLayout[Entry]) -> Table[Entry]:
    table = read_rows(Path(path), layout)
    if not table.has_scan_column:
        raise make_annotation_error(f"The {layout.name} has no scan column. Add one, or name the scan")
    return table


def _annotate_from_table(path: PathLike, scan: PathLike | Volume | None) -> Iterator[AnnotatedScan | Skipped]:
    source = os.fspath(path)
    if scan is not None:
        yield from _annotate_from_rows(
            scan,
            _find_scan_rows(scan, _read_table(path, LANDMARK_TABLE))
            or _raise_scan_not_in_table(LANDMARK_TABLE),
            source,
        )
        return
    table = _read_scan_table(path, LANDMARK_TABLE)
    yield from _skip_invalid_marks(source, table.unassigned_rows.marks)
    for name, rows in table.scans.items():
        yield from _annotate_from_rows(str(rows.path), rows, source) if rows.path else [_skip_url(name)]


def _merge_label_table(
    scans: Iterable[AnnotatedScan | Skipped],
    path: PathLike,
    layout: TableLayout[Any],
    scan: PathLike | Volume | None,
    include_remaining: bool,
) -> Iterator[AnnotatedScan | Skipped]:
    """`include_remaining` also yields the scans without landmarks: `scan`, or else those in the table."""
    source, visited_keys = os.fspath(path), set()
    table = _read_scan_table(path, layout) if scan is None else _read_table(path, layout)
    yield from _skip_invalid_marks(source, table.unassigned_rows.marks) if scan is None else ()
    for name, group in groupby(
        scans, lambda item: (item if isinstance(item, Skipped) else item.volume).source
    ):
        visited_keys.add(get_scan_key(name))
        items = list(group)
        annotated = [item for item in items if isinstance(item, AnnotatedScan)]
        yield from (item for item in items if isinstance(item, Skipped))
        rows = _find_scan_rows(name if scan is None else scan, table)
        yield from _LABELLERS[layout](annotated, rows, source) if rows and annotated else annotated
    if not include_remaining:
        return
    if scan is not None:
        yield from _annotate_without_landmarks(
            scan, layout, _find_scan_rows(scan, table) or _raise_scan_not_in_table(layout), source
        )
        return
    for name, rows in table.scans.items():
        if name not in visited_keys:
            yield from (
                _annotate_without_landmarks(str(rows.path), layout, rows, source)
                if rows.path
                else [_skip_url(name)]
            )


def _annotate_without_landmarks(
    scan: PathLike | Volume, layout: TableLayout[Any], rows: ScanRows[Any], source: str
) -> Iterator[AnnotatedScan | Skipped]:
    volumes, skipped = _open_scan(scan)
    yield from skipped
    try:
        patient, id_scope = _get_stated_patient(rows, source)
    except RefusalError as error:
        yield Skipped(source, error.reason, error.message)
        return
    phases = [AnnotatedScan(volume, [], patient, id_scope) for volume in volumes]
    labelled = _LABELLERS[layout](phases, rows, source) if phases else []
    yield from (item for item in labelled if isinstance(item, Skipped) or item.organs or item.phase)


def _get_stated_patient(rows: ScanRows[Any], source: str) -> tuple[str | None, object]:
    """The patient id in `rows`, and its scope."""
    if len(rows.patients) > 1:
        message = f"{rows.marks[0].source_label}: The rows of this scan name more than one patient"
        raise make_annotation_error(message)
    patient, issuer = next(iter(rows.patients), (None, None))
    return patient, issuer or _get_table_version(source)


def _label_organs(
    phases: list[AnnotatedScan], rows: ScanRows[OrganMark], source: str
) -> list[AnnotatedScan | Skipped]:
    """An invalid row excludes only its organ."""
    volumes = [phase.volume for phase in phases]
    try:
        check_one_frame(volumes)
    except RefusalError as error:
        return [Skipped(volumes[0].source, error.reason, error.message), *phases]
    labels, invalid_marks = resolve_organ_marks(
        [mark for mark in rows.marks if isinstance(mark, OrganMark)], volumes
    )
    labelled = [
        replace(phase, organs={**phase.organs, **phase_labels})
        for phase, phase_labels in zip(phases, labels, strict=True)
    ]
    return [*_skip_invalid_marks(source, [*rows.marks, *invalid_marks]), *labelled]


def _label_phase(
    scans: list[AnnotatedScan], rows: ScanRows[PhaseMark], source: str
) -> list[AnnotatedScan | Skipped]:
    marks = [mark for mark in rows.marks if isinstance(mark, PhaseMark)]
    skipped = _skip_invalid_marks(source, rows.marks)
    if not marks:
        return [*skipped, *scans]
    if len({mark.phase for mark in marks}) > 1:
        message = "The rows of this scan name more than one phase"
    elif len(scans) > 1:
        message = (
            f"This scan has {len(scans)} volumes, whose phases may differ. Name each volume's directory or id"
        )
    else:
        return [*skipped, replace(scans[0], phase=marks[0].phase)]
    return [*skipped, Skipped(source, Reason.BAD_ANNOTATION, f"{marks[0].source_label}: {message}"), *scans]


_LABELLERS: dict[TableLayout[Any], Callable[..., list[AnnotatedScan | Skipped]]] = {
    ORGAN_TABLE: _label_organs,
    PHASE_TABLE: _label_phase,
}


def _skip_url(url: str) -> Skipped:
    """Requesting `url` would let the table's author choose the host that gets the DICOMweb credentials."""
    message = (
        "ctloc does not request URLs from a table. Name the series too: ctloc add URL --landmarks FILE.csv"
    )
    return Skipped(url, Reason.BAD_ANNOTATION, message)


def _find_scan_rows[Entry](scan: PathLike | Volume, table: Table[Entry]) -> ScanRows[Entry] | None:
    if not table.has_scan_column:
        return table.unassigned_rows
    paths = (scan.location, scan.source) if isinstance(scan, Volume) else (scan,)
    return next(filter(None, (table.scans.get(get_scan_key(path)) for path in paths if path)), None)


def _raise_scan_not_in_table(layout: TableLayout[Any]) -> NoReturn:
    raise make_annotation_error(
        f"No row of the {layout.name} names this scan. Its paths are relative to the table"
    )


def _annotate_from_rows(
    scan: PathLike | Volume, rows: ScanRows[Mark], source: str
) -> Iterator[AnnotatedScan | Skipped]:
    try:
        patient, id_scope = _get_stated_patient(rows, source)
    except RefusalError as error:
        yield from [*_skip_invalid_marks(source, rows.marks), Skipped(source, error.reason, error.message)]
        return
    for item in _annotate_from_marks(scan, rows.marks, source):
        yield replace(item, patient=patient, id_scope=id_scope) if isinstance(item, AnnotatedScan) else item


def _annotate_from_markups(scan: PathLike | Volume, markups: PathLike) -> Iterator[AnnotatedScan | Skipped]:
    yield from _annotate_from_marks(scan, read_markups(Path(markups)), os.fspath(markups))


def _parse_marks(landmarks: Any) -> list[Mark | InvalidMark]:
    try:
        pairs = [(parse_level(level), float(z_mm)) for level, z_mm in landmarks.items()]
    except UsageError:
        raise
    except AttributeError, TypeError, ValueError:
        raise UsageError(
            "`landmarks` must be a table's path, or map landmarks or positions to z_mm"
        ) from None
    return [Mark(f"Entry {number}", *pair) for number, pair in enumerate(pairs, 1)]


def _annotate_from_marks(
    scan: PathLike | Volume, marks: Sequence[Mark | InvalidMark], source: str
) -> Iterator[AnnotatedScan | Skipped]:
    """Invalid marks are reported under `source`, the origin of `marks`."""
    yield from _skip_invalid_marks(source, marks)
    valid_marks = [mark for mark in marks if isinstance(mark, Mark)]
    if not marks:
        yield Skipped(source, Reason.BAD_ANNOTATION, "No annotation is given")
    if not valid_marks:
        return
    volumes, skipped = _open_scan(scan)
    yield from skipped
    if not volumes:
        return
    try:
        groups = group_marks_by_volume(volumes, valid_marks)
    except RefusalError as error:
        yield Skipped(_get_source(scan), error.reason, error.message)
        return
    for phases, group_marks in groups:
        annotations, invalid_marks = resolve_landmark_marks(group_marks, phases)
        yield from _skip_invalid_marks(source, invalid_marks)
        for volume in phases:
            yield _make_annotated_scan(volume, annotations, phases)


def _annotate_from_segmentation(
    scan: PathLike | Volume, path: Path, labeller: RoiLabeller
) -> Iterator[AnnotatedScan | Skipped]:
    # Imported here because nibabel is slow to import.
    from ctloc_db.workflows.ingest.segmentations import read_segmentation

    volumes, skipped = _open_scan(scan)
    segmentation_key = [get_scan_key(path)]  # it may lie in the scan's directory
    yield from (
        item for item in skipped if not volumes or [*map(get_scan_key, item.files)] != segmentation_key
    )
    for segmented in read_segmentation(path, volumes, labeller) if volumes else ():
        volume, landmarks = segmented.volume, segmented.landmarks
        result = _make_annotated_scan(volume, landmarks, [volume]) if landmarks else AnnotatedScan(volume, [])
        yield (
            replace(result, organs=segmented.organs, notes=tuple(segmented.notes))
            if isinstance(result, AnnotatedScan)
            else result
        )


def _open_scan(scan: PathLike | Volume) -> tuple[list[Volume], list[Skipped]]:
    items = [scan] if isinstance(scan, Volume) else list(read_scans(os.fspath(scan)))
    return [item for item in items if isinstance(item, Volume)], [
        item for item in items if isinstance(item, Skipped)
    ]


def _make_annotated_scan(
    volume: Volume, annotations: list[Annotation], phases: Sequence[Volume]
) -> AnnotatedScan | Skipped:
    try:
        check_annotations(annotations)
        check_within(annotations, volume, phases)
    except RefusalError as error:
        return Skipped(volume.source, error.reason, error.message)
    return AnnotatedScan(volume, merge_repeats(annotations))


def _skip_invalid_marks(source: str, marks: Iterable[object]) -> list[Skipped]:
    return [
        Skipped(source, Reason.BAD_ANNOTATION, str(mark)) for mark in marks if isinstance(mark, InvalidMark)
    ]


def _catch_refusal(
    source: str, items: Iterator[AnnotatedScan | Skipped]
) -> Iterator[AnnotatedScan | Skipped]:
    try:
        yield from items
    except RefusalError as error:
        yield Skipped(source, error.reason, error.message)


def _get_source(scan: PathLike | Volume) -> str:
    return scan.source if isinstance(scan, Volume) else os.fspath(scan)
