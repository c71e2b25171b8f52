"""Archive search: by range on the index of `spans`, and by similarity on the vector indexes."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from datetime import date
from decimal import Decimal
from typing import Any

import numpy as np
import sqlalchemy as sa
from numpy.typing import NDArray
from psycopg.rows import class_row
from psycopg.types.range import Range

from ctloc_db.anatomy.phases import DEFAULT_PREFERRED_PHASE, expand_phases, get_undecided_phases, parse_phases
from ctloc_db.anatomy.ranges import SPAN_ORGANS, BodyRange
from ctloc_db.anatomy.scale import BODY_HEIGHT_MM
from ctloc_db.options import PREDICTED_ATTRIBUTES, Coverage, FindOptions
from ctloc_db.store.database import Connection
from ctloc_db.store.schema.volumes import copies, details, organ_ends, spans, volumes
from ctloc_db.store.statements import equals_any, fetch_column
from ctloc_db.store.vectors import get_partition_name

_COVERAGES = ("whole", "unsure", "partial")
_MAX_PROBED_SPANS = 2000  # sorting this many spans takes a millisecond
_MAX_EF_SEARCH = 1000  # the upper limit of hnsw.ef_search


@dataclass(frozen=True)
class SliceRangeRow:
    """A range of consecutive slices, with its volume's metadata."""

    volume: int
    patient: str
    study_uid: str | None
    series_uid: str | None
    body_part_examined: str | None
    attributes: dict[str, Any]  # predicted
    phase: str
    aorta_hu: int | None
    liver_hu: int | None
    warnings: list[str]
    corrected: bool
    study_date: date | None
    series_number: int | None
    acquisition_number: int | None
    series_description: str | None
    slice_thickness_mm: float | None
    kernel: str | None
    contrast_agent: str | None
    derived: bool | None
    first_slice: int
    last_slice: int
    first_z_mm: float
    last_z_mm: float
    first_position: float | None
    last_position: float | None
    first_instance_uid: str | None
    last_instance_uid: str | None
    first_instance_number: int | None
    last_instance_number: int | None
    low_mm: float | None  # of the first slice
    high_mm: float | None


# Each LIMIT forces its lateral subquery to be a key lookup, regardless of table statistics.
_SELECT_SLICE_RANGES = """
    SELECT id AS volume, patient, study_uid, series_uid, body_part_examined, study_date,
           jsonb_build_object({attributes}) AS attributes,
           coalesce(phase, 'unknown') AS phase, aorta_hu, liver_hu, warnings, corrected,
           series_number, acquisition_number, series_description, slice_thickness_mm, kernel, contrast_agent,
           derived, first_slice, last_slice, a.low_mm, a.high_mm,
           instance_numbers[first_slice + 1] AS first_instance_number,
           instance_numbers[last_slice + 1] AS last_instance_number,
           a.z_mm AS first_z_mm, a.position AS first_position, a.instance_uid AS first_instance_uid,
           b.z_mm AS last_z_mm, b.position AS last_position, b.instance_uid AS last_instance_uid
    FROM ({ranges_query}) AS slice_range
    CROSS JOIN LATERAL (SELECT * FROM volumes WHERE id = slice_range.volume_id LIMIT 1) AS volume
    LEFT JOIN LATERAL (SELECT * FROM details WHERE volume_id = id LIMIT 1) AS details ON true
    CROSS JOIN LATERAL (SELECT * FROM slices WHERE (volume_id, slice_index) = (id, first_slice) LIMIT 1) AS a
    CROSS JOIN LATERAL (SELECT * FROM slices WHERE (volume_id, slice_index) = (id, last_slice) LIMIT 1) AS b
    ORDER BY ordinal
"""


# Groups by patient too, since a pseudonymised copy may keep the original UIDs.
_SELECT_STUDY_VOLUMES = """
    SELECT candidate.id, study.*
    FROM (SELECT DISTINCT patient, study_uid FROM volumes WHERE id = ANY(%s)) AS study,
         LATERAL (SELECT id, patient FROM volumes WHERE study_uid = study.study_uid OFFSET 0) AS candidate
    WHERE candidate.patient = study.patient
"""
# Least preferred first.
_SELECT_BY_PREFERENCE = """
    SELECT volume_id FROM unnest(%s::int8[]) AS input (id),
         LATERAL (SELECT volume_id, preference, phase FROM series WHERE volume_id = id OFFSET 0) AS series
    ORDER BY prefer_phase(preference, phase, %s) DESC
"""


@dataclass(frozen=True)
class VolumeQuery:
    """The criteria that a volume must match."""

    options: FindOptions
    body_range: BodyRange  # resolved from the options
    coverage: Coverage  # of the organs that the range names
    volume_ids: Sequence[int] | None
    # If True, matches the volumes that the tag filters reject only because a tag is missing.
    untagged: bool = False
    # If True, matches the volumes that the phase filter rejects only because their phase is not known.
    unknown_phase: bool = False
    id_bounds: tuple[int, int] | None = None  # the lowest and highest volume id to consider

    @property
    def requires_full_range(self) -> bool:
        """Whether a volume must contain the range's entire core, rather than overlap it."""
        return self.options.covers is not None

    @property
    def key_column(self) -> sa.Column[int]:
        """The volume id column to scan. Without a range, volumes without positions also match."""
        return (
            spans.c.volume_id if self.body_range.has_heights or self.body_range.organs else copies.c.volume_id
        )

    def build_exists(self, table: sa.Table, *conditions: sa.ColumnElement[bool]) -> sa.Exists:
        id_column = table.c.id if table is volumes else table.c.volume_id
        return sa.exists().where(id_column == self.key_column, *conditions)

    def build_bounds(self, id_column: sa.Column[int]) -> list[sa.ColumnElement[bool]]:
        """The planner carries no inequality across a join, so a table that drives a query needs these too."""
        return [id_column.between(*self.id_bounds)] if self.id_bounds else []

    @property
    def has_tag_filter(self) -> bool:
        return any(_iter_tag_conditions(self.options))


def find_matching_volumes(
    connection: Connection, query: VolumeQuery, after_id: int, limit: int | None
) -> list[int]:
    """The first `limit` matching volume ids greater than `after_id`."""
    statement = _build_match_query(connection, query).where(query.key_column > after_id)
    return fetch_column(connection, statement.order_by(query.key_column).limit(limit), prepare=False)


def count_matching_volumes(
    connection: Connection, query: VolumeQuery, *, without_details: bool = False
) -> int:
    statement = _build_match_query(connection, query)
    if without_details:
        statement = statement.where(~query.build_exists(details))
    return fetch_column(
        connection, sa.select(sa.func.count()).select_from(statement.subquery()), prepare=False
    )[0]


def filter_best_per_study(connection: Connection, query: VolumeQuery, volume_ids: Sequence[int]) -> list[int]:
    """The `volume_ids` that the view `series` ranks first among the matches of their study."""
    study_volumes = connection.execute(_SELECT_STUDY_VOLUMES, [list(volume_ids)], prepare=False).fetchall()
    study_by_id = {
        row[0]: row[1:] for row in study_volumes if query.volume_ids is None or row[0] in query.volume_ids
    }
    # `volume_ids` are known to match, and only the studies with several matches need a ranking.
    statement = _build_match_query(
        connection, replace(query, volume_ids=list(study_by_id.keys() - volume_ids))
    )
    matching_ids = {*fetch_column(connection, statement, prepare=False), *(study_by_id.keys() & volume_ids)}
    match_counts = Counter(study_by_id[volume_id] for volume_id in matching_ids)
    contested_ids = [volume_id for volume_id in matching_ids if match_counts[study_by_id[volume_id]] > 1]
    parameters = [contested_ids, query.options.prefer_phase or DEFAULT_PREFERRED_PHASE]
    ranked_rows = connection.execute(_SELECT_BY_PREFERENCE, parameters, prepare=False)
    best_by_study = {study_by_id[volume_id]: volume_id for (volume_id,) in ranked_rows}
    outranked_ids = set(contested_ids) - set(best_by_study.values())
    return [volume_id for volume_id in volume_ids if volume_id not in outranked_ids]


def _build_match_query(connection: Connection, query: VolumeQuery) -> sa.Select[Any]:
    body_range, candidate_ids = query.body_range, query.volume_ids
    has_location = copies.c.location.is_not(None)
    conditions = [
        has_location if query.key_column.table is copies else query.build_exists(copies, has_location),
        *query.build_bounds(query.key_column),
        *_iter_conditions(query),
    ]
    connection.execute("SET LOCAL enable_seqscan = off")
    if body_range.has_heights:
        core = sa.literal(
            _make_position_range(body_range.core_low_mm, body_range.core_high_mm), spans.c.extent.type
        )
        is_match: sa.ColumnElement[bool] = spans.c.extent.op(
            "@>" if query.requires_full_range else "&&", is_comparison=True
        )(core)
        if body_range.organs and not query.requires_full_range:
            is_match |= query.build_exists(organ_ends, equals_any(organ_ends.c.organ, body_range.organs))
        elif candidate_ids is None and not query.id_bounds:
            # A scan in id order is fast only if matches are common. The planner cannot estimate that, as
            # it assumes that a span's bounds are independent, so probe the range index first.
            connection.execute("SET LOCAL enable_bitmapscan = off")  # a bitmap scan would read all matches
            probe = sa.select(spans.c.volume_id).where(is_match).limit(_MAX_PROBED_SPANS).scalar_subquery()
            (probed_ids,) = fetch_column(connection, sa.select(sa.func.array(probe)), prepare=False)
            candidate_ids = probed_ids if len(probed_ids) < _MAX_PROBED_SPANS else None
        conditions.append(is_match.is_(True))  # IS TRUE prevents use of the range index
    if candidate_ids is not None:
        conditions.append(equals_any(query.key_column, candidate_ids))
    return sa.select(query.key_column).distinct().where(*conditions)


def _iter_conditions(query: VolumeQuery) -> Iterator[sa.ColumnElement[bool]]:
    """All conditions except heights. The SQL functions `covering` and `touching` apply the same rules."""
    organ_names, organ, coverage = query.body_range.organs, organ_ends.c.organ, organ_ends.c.coverage
    attribute_filters = query.options.attribute_filters
    yield from _iter_tag_filters(query)
    if phases := parse_phases(query.options.phase):
        accepted_phases = (get_undecided_phases if query.unknown_phase else expand_phases)(phases)
        has_phase = equals_any(
            volumes.c.phase, sorted(accepted_phases)
        )  # `coalesce` would hide the statistics
        yield query.build_exists(
            volumes, has_phase | volumes.c.phase.is_(None) if "unknown" in accepted_phases else has_phase
        )
    if query.coverage == "unexamined":
        has_sought_organs = volumes.c.organs_sought.op("@>", is_comparison=True)(list(organ_names))
        is_missing = (volumes.c[name].is_(None) for name in attribute_filters)
        yield query.build_exists(
            volumes, sa.or_(has_sought_organs.is_not(True), *is_missing), *query.build_bounds(volumes.c.id)
        )
        return
    yield from (
        query.build_exists(volumes, volumes.c[name] == value) for name, value in attribute_filters.items()
    )
    if not query.requires_full_range:
        if organ_names and not query.body_range.has_heights:
            yield query.build_exists(organ_ends, equals_any(organ, organ_names))
        return
    if implied_organs := query.body_range.implied_organs:
        is_cut = (coverage == "partial") | (equals_any(organ, SPAN_ORGANS) & (coverage == "unsure"))
        unnamed_organs = [name for name in implied_organs if name not in organ_names]
        yield ~query.build_exists(organ_ends, equals_any(organ, unnamed_organs), is_cut)
    accepted_coverages = _COVERAGES[: _COVERAGES.index(query.coverage) + 1]
    yield from (
        query.build_exists(organ_ends, organ == name, coverage.in_(accepted_coverages))
        for name in organ_names
    )
    if query.coverage != "whole":
        yield query.build_exists(organ_ends, equals_any(organ, organ_names), coverage == query.coverage)


def _iter_tag_conditions(options: FindOptions) -> Iterator[tuple[sa.Table, Any]]:
    """The filters on header attributes, each as a table and a comparison with a column of it on the left."""
    if options.max_thickness_mm is not None:
        yield volumes, volumes.c.slice_thickness_mm <= float(options.max_thickness_mm)
    if options.since or options.until:
        yield details, details.c.study_date.between(options.since or date.min, options.until or date.max)


def _iter_tag_filters(query: VolumeQuery) -> Iterator[sa.ColumnElement[bool]]:
    filters = list(_iter_tag_conditions(query.options))
    if query.untagged:
        yield from (~query.build_exists(table, ~condition) for table, condition in filters)
        # Few volumes lack a tag, and indexes find them. An OR would be evaluated for each volume instead.
        untagged_ids = [
            sa.select(*table.primary_key).where(condition.left.is_(None)) for table, condition in filters
        ]
        if any(table is details for table, _ in filters):
            has_details = sa.exists().where(details.c.volume_id == volumes.c.id)
            untagged_ids.append(
                sa.select(volumes.c.id).where(~has_details, *query.build_bounds(volumes.c.id))
            )
        yield query.key_column == sa.any_(sa.func.array(sa.union_all(*untagged_ids).scalar_subquery()))
    else:
        yield from (query.build_exists(table, condition) for table, condition in filters)


def get_slice_ranges(
    connection: Connection, volume_ids: Sequence[int], body_range: BodyRange
) -> list[SliceRangeRow]:
    ranges_query = """SELECT ordinal, match.* FROM unnest(%s::int8[]) WITH ORDINALITY AS input (id, ordinal),
                      slices_in(input.id, %s, %s::text[]) AS match"""
    position_range = (
        _make_position_range(body_range.low_mm, body_range.high_mm)
        if body_range.has_heights
        else Range[Decimal](empty=True)
    )
    return _fetch_slice_ranges(
        connection,
        ranges_query,
        list(volume_ids),
        position_range,
        [*body_range.organs, *body_range.implied_organs],
    )


def get_given_slices(connection: Connection, indices_by_volume: dict[int, range]) -> list[SliceRangeRow]:
    ranges_query = """SELECT * FROM unnest(%s::int8[], %s::int4[], %s::int4[])
                      WITH ORDINALITY AS input (volume_id, first_slice, last_slice, ordinal)"""
    ends = ([indices[end] for indices in indices_by_volume.values()] for end in (0, -1))
    return _fetch_slice_ranges(connection, ranges_query, list(indices_by_volume), *ends)


def find_nearest_volumes(
    connection: Connection,
    model_id: int,
    vector: NDArray[np.float32],
    limit: int,
    candidate_ids: Sequence[int] | None,
) -> list[int]:
    """The ids of the volumes with a located copy, by increasing cosine distance from `vector`."""
    condition = "" if candidate_ids is None else "WHERE volume_id = ANY(%(candidate_ids)s)"

    def search_vectors(width: int | None) -> list[int]:
        """`width` is the number of slices to rank. None selects an exact scan."""
        distances_query = " UNION ALL ".join(
            f"""(SELECT volume_id, embedding::vector({len(vector):d}) <=> %(vector)s AS distance
                 FROM {get_partition_name(table, model_id)} {condition}
                 {"ORDER BY distance LIMIT %(width)s" if width else ""})"""
            for table in ("archive_vectors", "atlas_vectors")
        )
        query = f"""SELECT volume_id FROM ({distances_query}) AS distances GROUP BY volume_id
                    HAVING (SELECT true FROM copies
                            WHERE volume_id = distances.volume_id AND location IS NOT NULL LIMIT 1)
                    ORDER BY min(distance), volume_id LIMIT {limit:d}"""
        parameters = {"vector": vector, "width": width, "candidate_ids": candidate_ids}
        return [row[0] for row in connection.execute(query, parameters, prepare=False)]

    connection.execute("SET LOCAL hnsw.iterative_scan = relaxed_order")
    # Adjacent slices and starter atlas slices fill many result rows, so `width` far exceeds `limit`.
    for width in (40 * limit, 400 * limit + 10_000):
        connection.execute(f"SET LOCAL hnsw.ef_search = {min(max(width, 200), _MAX_EF_SEARCH):d}")
        if len(volume_ids := search_vectors(width)) == limit:
            return volume_ids
    # An index scan ends after hnsw.max_scan_tuples, however few rows passed the filter.
    return search_vectors(None)


def _fetch_slice_ranges(connection: Connection, ranges_query: str, *values: object) -> list[SliceRangeRow]:
    cursor = connection.cursor(row_factory=class_row(SliceRangeRow))
    attributes = ", ".join(f"'{name}', volume.{name}" for name in PREDICTED_ATTRIBUTES)
    return cursor.execute(
        _SELECT_SLICE_RANGES.format(ranges_query=ranges_query, attributes=attributes), values
    ).fetchall()


def _make_position_range(low_mm: float, high_mm: float) -> Range[Decimal]:
    """Rounded like `spans.extent`, so that a volume that ends at a landmark covers it."""
    return Range(Decimal(f"{low_mm / BODY_HEIGHT_MM:.9f}"), Decimal(f"{high_mm / BODY_HEIGHT_MM:.9f}"), "[]")
