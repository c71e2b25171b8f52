"""Compares each volume's `BodyPartExamined` with its content, and measures over- and under-scanning."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import batched
from statistics import median

from ctloc_db.anatomy.ranges import RangeLike
from ctloc_db.arguments import coerce_list
from ctloc_db.catalog.context import Context
from ctloc_db.errors import UsageError
from ctloc_db.options import AuditOptions
from ctloc_db.results import Audited, AuditGroup, Match
from ctloc_db.store.audit import read_audits
from ctloc_db.workflows.search.find import VolumeFinder

_PAGE_SIZE = 1000
_MATCH_FIELDS = (
    *("volume", "patient", "study_uid", "study_date", "series_description", "summary", "source", "location"),
    *("corrected", "tags", "tags_error"),
)
_GROUP_FIELDS = ("body_part_examined", "suggested", "series_description")  # these need no source
_LENGTH_FIELDS = ("above_mm", "below_mm", "missing_above_mm", "missing_below_mm")


def audit_volumes(context: Context, options: AuditOptions) -> Iterator[Audited]:
    """Validates `options` eagerly and audits lazily."""
    expected_range = None if options.expect is None else _format_range(context, options.expect)
    return _audit_matches(context, VolumeFinder(context, options).iter_matches(), expected_range)


def _format_range(context: Context, range_like: RangeLike) -> str:
    """Validates `range_like` and returns it as SQL takes it."""
    context.parse_range(range_like)
    return ":".join(map(str, range_like if isinstance(range_like, list | tuple) else [range_like]))


def _audit_matches(
    context: Context, matches: Iterable[Match], expected_range: str | None
) -> Iterator[Audited]:
    for page in batched(context.track_progress("Auditing", matches), _PAGE_SIZE, strict=False):
        with context.database.snapshot() as connection:
            rows = read_audits(connection, [match.volume for match in page], expected_range)
        for match in page:
            if row := rows.get(match.volume):  # otherwise it was forgotten in the meantime
                row["missing"] = row["missing"] or []
                yield Audited(**row, **{name: getattr(match, name) for name in _MATCH_FIELDS})


def summarise_audit(context: Context, options: AuditOptions, keys: Sequence[str]) -> list[AuditGroup]:
    """Groups the volumes by the values of `keys`. The largest group comes first."""
    from pydicom.datadict import keyword_dict

    if not keys or not all(isinstance(key, str) and key in (*_GROUP_FIELDS, *keyword_dict) for key in keys):
        raise UsageError(f"`by` takes a DICOM keyword, such as ProtocolName, or {', '.join(_GROUP_FIELDS)}.")
    keywords = [key for key in (*keys, *coerce_list(options.tags)) if key not in _GROUP_FIELDS]
    groups = defaultdict(list)
    for result in audit_volumes(context, replace(options, tags=keywords)):
        values = result.as_dict()
        groups[tuple(values[key] for key in keys)].append(result)
    return [
        _summarise_group(dict(zip(keys, values, strict=True)), results)
        for values, results in sorted(groups.items(), key=lambda item: -len(item[1]))
    ]


def _summarise_group(values: dict[str, str | None], results: Sequence[Audited]) -> AuditGroup:
    medians = {}
    for name in _LENGTH_FIELDS:
        lengths_mm = [length for result in results if (length := getattr(result, name)) is not None]
        medians[f"median_{name}"] = round(median(lengths_mm), 1) if lengths_mm else None
    return AuditGroup(
        values=values,
        volume_count=len(results),
        measured_count=sum(result.above_mm is not None for result in results),
        mismatch_count=sum(result.mismatch for result in results),
        incomplete_count=sum(result.complete is False and result.above_mm is not None for result in results),
        tags_error_count=sum(result.tags_error is not None for result in results),
        **medians,
    )
