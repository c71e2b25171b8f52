"""The result types of the client's methods: plain data that needs neither NumPy nor a database."""

from collections.abc import Callable, Mapping
from dataclasses import InitVar, asdict, dataclass, field
from datetime import datetime
from typing import Any, Literal

from ctloc_db.anatomy.phases import Phase
from ctloc_db.anatomy.ranges import RangeLike
from ctloc_db.anatomy.regions import format_spans, list_regions
from ctloc_db.errors import Reason, RefusalError
from ctloc_db.options import Follow, Format

# Files that accompany scans in any archive. Skipping them is not a failure.
_BENIGN_SKIP_REASONS = {
    Reason.NOT_A_SCAN,
    Reason.NOT_CT,
    Reason.LOCALIZER,
    Reason.NO_GEOMETRY,
    Reason.STRAY_IMAGE,
    Reason.NOT_TRANSVERSE,
    Reason.NOT_HOUNSFIELD,
}


@dataclass(frozen=True)
class Neighbour:
    """An atlas slice that voted."""

    volume: int
    slice_index: int
    position: float
    distance: float  # cosine distance
    name: str | None = None  # the name of a starter volume


@dataclass(frozen=True)
class LocatedSlice:
    """`low_mm` and `high_mm` bound a 90% interval. A slice without a position has None, and a `reason`."""

    z_mm: float
    position: float | None
    height_mm: float | None
    low_mm: float | None
    high_mm: float | None
    reason: Reason | None = None
    instance_uid: str | None = None
    neighbours: list[Neighbour] | None = None  # if requested, and the slice was searched in the atlas

    def as_dict(self) -> dict[str, Any]:
        fields = {name: value for name, value in vars(self).items() if name != "neighbours"}
        return (
            fields
            if self.neighbours is None
            else fields | {"neighbours": [asdict(neighbour) for neighbour in self.neighbours]}
        )


@dataclass(frozen=True)
class Organ:
    """The z range of an organ in a scan. A truncated end has the z of that end of the scan."""

    low_z_mm: float
    high_z_mm: float
    coverage: Literal["whole", "partial", "unsure"]
    low_interval_mm: tuple[float, float] | None  # the 90% interval of that end's z; None if it is truncated
    high_interval_mm: tuple[float, float] | None


@dataclass(frozen=True, kw_only=True)
class OrganInfo:
    """An organ that a model finds."""

    organ: str
    people: int  # who have a label for it in the atlas
    mean_error_mm: float | None  # of an end in held-out people; None if it cannot be measured
    optional: bool  # not everybody has it, so a result gives the level at which it would lie


@dataclass(frozen=True, kw_only=True)
class Result:
    """The outcome for one volume, or for files that yielded no volume."""

    source: str  # as passed by the caller
    status: str
    reason: Reason | None = None
    message: str | None = None
    files: tuple[str, ...] = ()  # the skipped files
    notes: tuple[str, ...] = ()

    @property
    def ok(self) -> bool:
        return self.status not in ("skipped", "refused")

    @property
    def failed(self) -> bool:
        """True for a refusal and for a skipped scan; false for a skipped non-CT file, such as a report."""
        return self.status == "refused" or (
            self.status == "skipped" and self.reason not in _BENIGN_SKIP_REASONS
        )

    def as_dict(self) -> dict[str, Any]:
        """The JSON representation."""
        return dict(vars(self))


@dataclass(frozen=True, kw_only=True)
class Location(Result):
    status: Literal["located", "refused", "skipped"]
    location: str | None = field(default=None, compare=False)  # the file, directory or URL of this scan
    model: str | None = None
    model_version: int | None = None
    series_uid: str | None = None
    quarter_turns: int = 0  # the `k` of `np.rot90` that makes the slices upright, if the header is wrong
    # The lowest and highest height of each contiguous span, from the top down.
    runs_mm: list[tuple[float, float]] = field(default_factory=list)
    organs: dict[str, Organ] = field(default_factory=dict)  # the organs detected in the scan
    small_view: bool = False  # the field of view truncates the body
    phase: Phase = "unknown"  # of intravenous contrast
    aorta_hu: int | None = None  # as measured for `phase`; None if the scan does not show it
    liver_hu: int | None = None
    warnings: list[str] = field(default_factory=list, hash=False)  # codes, such as "spacing-corrected"
    corrected: bool = False  # a correction overrides the prediction
    slices: list[LocatedSlice] = field(default_factory=list, repr=False)  # in ascending z_mm
    slice_axis: int | None = field(
        default=None, compare=False
    )  # the slice axis of the input image or voxel file
    # An `InitVar`, so that the fields stay plain data. Selecting slices needs NumPy.
    _select_slices: InitVar[Callable[[RangeLike, float | None], list[int]] | None] = None

    def __post_init__(self, _select_slices: object) -> None:
        object.__setattr__(self, "_select_slices", _select_slices)

    def slices_in(self, range: RangeLike, margin_mm: float | None = None) -> list[int]:
        """The ascending indices of the slices that `crop` and `fetch` would select, in the input's order.

        They index `slice_axis`, or a list of datasets. A directory's slices are indexed in ascending z.
        Raises `RefusalError` if the scan was not located or has no slice in `range`.
        """
        if not self.ok or not (select_slices := vars(self)["_select_slices"]):
            raise RefusalError(self.reason or Reason.NOT_FOUND, self.message or "The scan was not located")
        return list(select_slices(range, margin_mm))

    @property
    def range_mm(self) -> tuple[float, float] | None:
        """The lowest and highest height."""
        heights = [
            located_slice.height_mm for located_slice in self.slices if located_slice.height_mm is not None
        ]
        return (min(heights), max(heights)) if heights else None

    @property
    def regions(self) -> list[str]:
        """The covered regions, from the top down. A region within a gap is excluded."""
        return list(dict.fromkeys(name for span in self.runs_mm for name in list_regions(*span)))

    @property
    def summary(self) -> str:
        """For example "T2 to L1: chest, upper abdomen", or `message` if the scan was not located."""
        return format_spans(self.runs_mm) or self.message or ""

    def as_dict(self) -> dict[str, Any]:
        fields = super().as_dict()
        del fields["slices"], fields["_select_slices"]
        return fields | {
            "organs": {name: dict(vars(organ)) for name, organ in self.organs.items()},
            "regions": self.regions,
            "summary": self.summary,
            "slices": [located_slice.as_dict() for located_slice in self.slices],
        }


@dataclass(frozen=True, kw_only=True)
class Ingested(Result):
    status: Literal["added", "indexed", "updated", "unchanged", "queued", "refused", "skipped"]
    volume: int | None = None
    job: int | None = None
    summary: str | None = None  # the levels and regions of an indexed volume
    location: str | None = None  # the file, directory or URL of this volume, within `source`


Role = Literal["atlas", "archive"]
Origin = Literal["starter", "site", "import"]

Kind = Literal["index", "add", "fit", "apply", "tidy", "deliver"]
State = Literal["waiting", "running", "done", "failed"]


@dataclass(frozen=True)
class Job:
    job: int
    kind: Kind
    state: State
    attempts: int
    queued_at: datetime
    due_at: datetime | None
    started_at: datetime | None
    ended_at: datetime | None
    reason: str | None
    message: str | None
    volumes: list[int]
    outcomes: list[dict[str, Any]]  # status, reason, message and count
    source: str | None = field(default=None, repr=False)  # the path or URL
    files: list[str] = field(default_factory=list, repr=False)  # the scan or annotation files that failed


@dataclass(frozen=True)
class QueueSummary:
    kind: Kind
    waiting: int
    running: int
    failed: int
    done: int
    done_last_hour: int
    failed_last_hour: int
    longest_wait_s: int | None


DeliveryKind = Literal["dicom", "directory", "notify"]
DeliveryState = Literal["waiting", "running", "sent", "failed", "skipped", "cancelled"]


@dataclass(frozen=True)
class Delivery:
    """A volume that a worker has matched to a route."""

    delivery: int
    route: str
    kind: DeliveryKind
    volume: int
    series_uid: str | None
    state: DeliveryState
    resend: bool  # the series has grown since this route sent it
    slice_count: int | None  # the number sent; None for a POST
    queued_at: datetime
    due_at: datetime | None
    sent_at: datetime | None
    attempts: int
    job: int | None  # None if the delivery never had a job, or the job was removed
    reason: str | None
    message: str | None


@dataclass(frozen=True, kw_only=True)
class PlannedDelivery:
    """A stored volume that matches a route."""

    route: str
    kind: DeliveryKind
    destination: str  # of a `notify` URL, only the scheme and the host
    volume: int
    series_uid: str | None
    slice_count: int | None  # the number that would be sent; None for a POST
    reason: Reason | None  # why the volume could not be delivered
    message: str | None
    summary: str
    source: str
    location: str


@dataclass(frozen=True)
class ModelInfo:
    id: int
    name: str
    version: int
    origin: Origin
    descriptor_id: int
    descriptor: str
    descriptor_settings: Mapping[str, Any]
    settings: Mapping[str, Any]
    dimensions: int
    created_at: datetime
    ready: bool
    current: bool  # `name` without a version resolves to this version
    default: bool


Method = Literal["content", "standard-body"]


@dataclass(frozen=True, kw_only=True)
class Match:
    """A volume and its slices that match the query. Slice indices start at 0, in ascending z."""

    volume: int
    source: str  # as passed to `index`
    location: str  # the file, directory or series URL of this volume
    patient: str  # a keyed hash
    study_uid: str | None
    series_uid: str | None
    body_part_examined: str | None
    summary: str  # of the whole volume
    lowest_mm: float | None
    highest_mm: float | None
    first_slice: int
    last_slice: int
    slice_count: int
    first_z_mm: float
    last_z_mm: float
    first_height_mm: float | None
    last_height_mm: float | None
    first_instance_uid: str | None
    last_instance_uid: str | None
    distance: float | None = None  # cosine distance, in a similarity search
    small_view: bool | None = None  # None until a model with this output has processed the volume
    study_date: str | None = None  # as 1999-01-23
    series_number: int | None = None
    acquisition_number: int | None = None
    series_description: str | None = None
    slice_thickness_mm: float | None = None
    kernel: str | None = None
    contrast_agent: str | None = None
    derived: bool | None = None  # according to ImageType
    first_instance_number: int | None = None  # as a viewer shows it
    last_instance_number: int | None = None
    low_mm: float | None = None  # the 90% interval of the height, if the match is one slice
    high_mm: float | None = None
    phase: Phase = "unknown"  # of intravenous contrast
    aorta_hu: int | None = None  # as measured for `phase`; None if the scan does not show it
    liver_hu: int | None = None
    warnings: list[str] = field(default_factory=list, hash=False)  # codes, such as "spacing-corrected"
    corrected: bool = False  # a correction overrides the prediction
    tags: dict[str, str | None] = field(default_factory=dict, hash=False)  # the requested tags, by keyword
    tags_error: str | None = None  # why `tags` could not be read

    def as_dict(self) -> dict[str, Any]:
        """The JSON representation, in which each tag is also a top-level key."""
        return vars(self) | self.tags


@dataclass(frozen=True, kw_only=True)
class Doubtful(Match):
    """A volume that awaits review."""

    doubt: float  # for ranking only; it is not a probability
    reasons: list[str] = field(hash=False)  # codes, such as "disagreement", followed by `warnings`
    disagreement_mm: float | None  # the largest, with another volume in its frame of reference
    picture: str | None = None  # the image file, if `qc` was set
    picture_error: str | None = None  # why it could not be drawn


@dataclass(frozen=True, kw_only=True)
class Correction:
    """What users have stated about one archive volume."""

    volume: int
    status: Literal["corrected", "accepted", "unreviewed", "undone", "unchanged"]
    summary: str  # the volume's levels and regions, with the correction
    landmarks: dict[str, float]  # the z of each
    organs: dict[str, list[float | None] | None]  # the lower and upper z; None for a removed organ
    phase: str | None
    carried_from: int | None  # the volume for which `landmarks` were given, if it is another
    carried_to: list[int] = field(default_factory=list)  # the other volumes that this call changed
    notes: tuple[str, ...] = ()


@dataclass(frozen=True)
class AlignedSlice:
    """A slice of scan A and its match in scan B. The `matched_` attributes are None outside B."""

    z_mm: float
    instance_uid: str | None
    matched_z_mm: float | None = None
    matched_slice: int | None = None  # the index of the nearest slice, from 0 in ascending z
    matched_instance_uid: str | None = None


@dataclass(frozen=True, kw_only=True)
class Alignment(Result):
    """`source` identifies scan A, and `matched_source` scan B."""

    status: Literal["aligned", "refused"]
    matched_source: str
    method: Method | None = None
    follows: Follow | None = None  # as requested; if None, `uncertainty_mm` covers both bone and organs
    offset_mm: float | None = None  # the mean of matched_z_mm - z_mm
    matrix: list[list[float]] | None = None  # 4 x 4, from A's patient (LPS) mm to B's
    uncertainty_mm: float | None = None  # half a 90% interval
    confidence: float | None = None  # the probability that a slice is matched within 5 mm
    corrected: bool = False  # a correction overrides the prediction of either scan
    slices: list[AlignedSlice] = field(default_factory=list, repr=False)  # one per slice of A

    def as_dict(self) -> dict[str, Any]:
        return super().as_dict() | {"slices": [dict(vars(aligned_slice)) for aligned_slice in self.slices]}


@dataclass(frozen=True, kw_only=True)
class Prior:
    """Another volume of the same patient, with its match of the requested image if it covers that."""

    volume: int
    study_date: str | None  # as 1999-01-23
    series_number: int | None
    acquisition_number: int | None
    series_description: str | None
    slice_thickness_mm: float | None
    overlap_mm: float  # the length of the overlap with the queried scan
    matched_instance_number: int | None
    matched_slice: int | None  # from 0, in ascending z
    matched_z_mm: float | None
    matched_instance_uid: str | None
    uncertainty_mm: float | None  # half a 90% interval
    method: Method | None
    earlier: bool | None  # None if the dates do not determine the order
    summary: str
    patient: str  # a keyed hash
    series_uid: str | None
    source: str
    location: str | None
    corrected: bool = False  # a correction overrides the prediction
    study_uid: str | None = None
    scan_study_uid: str | None = None  # of the queried scan
    scan_instance_uid: str | None = None  # of the requested image
    scan_z_mm: float | None = None  # of the requested image
    link: str | None = None  # to a viewer, if there is a URL template
    phase: Phase = "unknown"  # of intravenous contrast


@dataclass(frozen=True, kw_only=True)
class Audited:
    """A volume's extent, compared with its `BodyPartExamined` and with the expected range."""

    volume: int
    body_part_examined: str | None
    suggested: str | None  # None if the volume has no positions
    mismatch: bool
    judged: bool  # false if the tag is missing or unknown, or the volume has no positions
    missing: list[str]  # regions that the tag names and the scan does not cover
    above_mm: float | None  # how far the scan extends beyond `expected`
    below_mm: float | None
    summary: str
    study_date: str | None
    series_description: str | None
    series_uid: str | None
    source: str
    location: str
    patient: str | None = None  # a keyed hash
    study_uid: str | None = None
    corrected: bool = False  # a correction overrides the prediction
    expected: str | None = None  # the range `expect`, or else the range that the tag requires
    complete: bool | None = None  # with `expect`: whether the scan covers it; None if that is uncertain
    missing_above_mm: float | None = None  # with `expect`: how far the scan stops short of it
    missing_below_mm: float | None = None
    tags: dict[str, str | None] = field(default_factory=dict, hash=False)  # the requested tags, by keyword
    tags_error: str | None = None  # why `tags` could not be read

    def as_dict(self) -> dict[str, Any]:
        """The JSON representation, in which each tag is also a top-level key."""
        return vars(self) | self.tags


@dataclass(frozen=True, kw_only=True)
class AuditGroup:
    """The audit of the volumes that share the values of `by`. A median omits unmeasured lengths."""

    values: dict[str, str | None] = field(hash=False)  # by keyword; in JSON, each is a top-level key
    volume_count: int
    measured_count: int  # the volumes that show a part of their expected range
    mismatch_count: int
    incomplete_count: int  # with `expect`: the measured volumes that do not cover it
    tags_error_count: int  # the volumes whose tags could not be read
    median_above_mm: float | None
    median_below_mm: float | None
    median_missing_above_mm: float | None
    median_missing_below_mm: float | None

    def as_dict(self) -> dict[str, Any]:
        return self.values | {name: value for name, value in vars(self).items() if name != "values"}


@dataclass(frozen=True, kw_only=True)
class Fetched(Result):
    """The outcome for one volume; `files` are the files written. Slice indices start at 0, in ascending z."""

    status: Literal["fetched", "refused", "skipped"]
    volume: int | None = None  # the id, if the volume is stored
    series_uid: str | None = None
    format: Format | None = None
    sent_to: str | None = None  # the server that received the slices, instead of `files`
    complete: bool = False  # whether the volume covers the whole requested range
    first_slice: int | None = None
    last_slice: int | None = None
    slice_axis: int | None = None  # of a NIfTI, NRRD or MetaImage file
    first_index: int | None = None  # along `slice_axis`, in the file's order
    last_index: int | None = None
    slice_count: int = 0
    volume_slice_count: int = 0
    first_z_mm: float | None = None
    last_z_mm: float | None = None
    margin_mm: float | None = None
    bytes_moved: int = 0  # from a server: every response, metadata and sampled slices included
    bytes_total: int = 0  # of the whole volume, estimated from the slices received
    bytes_saved: int = 0
    location: str | None = None  # the file, directory or URL of this volume, within `source`
    corrected: bool = False  # a correction overrides the prediction
    name: str | None = None  # of the output, with `name` or `layout`
    # The attributes from here to `from_end_mm` are set only with `at`.
    study_date: str | None = None
    instance_number: int | None = None
    height_mm: float | None = None
    low_mm: float | None = None  # the 90% interval of `height_mm`
    high_mm: float | None = None
    from_end_mm: float | None = None  # to the scan's nearer end, or to a gap
    picture: str | None = None  # the image file that shows the level or the range, if `qc` was set


@dataclass(frozen=True)
class VolumeInfo:
    volume: int
    role: Role
    origin: Origin
    patient: str  # a keyed hash, or a starter patient's public name
    series_uid: str | None
    slices: int
    lowest_mm: float | None
    highest_mm: float | None
    summary: str
    source: str | None  # as passed by the caller, or a starter volume's name
    location: str | None  # the file, directory or series URL of the volume
    warnings: list[str] = field(default_factory=list, hash=False)  # codes, such as "spacing-corrected"
    corrected: bool = False  # a correction overrides the prediction


@dataclass(frozen=True)
class Forgotten:
    volumes: list[int]
    evaluated_scans: int  # the number of scans whose stored predictions were deleted
    received_folders: int  # the number of deleted directories of the C-STORE receiver on this machine
    refit: list[str]  # models whose projection was fitted on the deleted volumes
    retrain: list[str]  # models whose network was trained on the deleted volumes
    namesakes: list[int] = field(default_factory=list)  # retained volumes of another patient with that id
    notes: tuple[str, ...] = ()


@dataclass(frozen=True)
class Score:
    """Single-slice errors on the held-out patients."""

    model: str
    mean_mm: float
    over_50_mm: float  # a fraction from 0 to 1, as is `refused`
    refused: float


@dataclass(frozen=True)
class Training:
    model: ModelInfo  # stored, but the default only if no other model existed
    covers: str  # the body range that the new model covers
    held_out_patients: int
    new: Score
    old: Score | None


@dataclass(frozen=True)
class Applied:
    model: str
    placed: int
    need_indexing: int  # volumes that lack this descriptor's features and keep their positions


@dataclass(frozen=True)
class Backup:
    file: str
    size: int  # in bytes
    notes: tuple[str, ...]  # what the backup excludes, and the remaining manual steps


@dataclass(frozen=True)
class Exported:
    models: list[str]
    volumes: int


@dataclass
class Evaluation:
    """The metrics are in the database: pass an id from `runs` to the methods of `client.runs`."""

    runs: list[int] = field(default_factory=list)  # one for each variant; none if no scan could be scored
    sources: dict[int, str] = field(default_factory=dict)  # by scan number; not stored in the database
    left_out: list[Result] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
