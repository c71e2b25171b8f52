"""The options of `find` and `fetch`. The command, the method and the route take their parameters from here.

`ctloc --help` imports this module, so it must not import NumPy.
"""

from dataclasses import KW_ONLY, dataclass
from datetime import date
from numbers import Integral, Real
from typing import Annotated, Any, Literal

from ctloc_db.anatomy.phases import PHASES, parse_phase, parse_phases
from ctloc_db.anatomy.ranges import RangeLike, validate_length_mm
from ctloc_db.anatomy.scale import BODY_HEIGHT_MM
from ctloc_db.arguments import (
    PathLike,
    Paths,
    Period,
    Texts,
    coerce_date,
    coerce_id,
    coerce_list,
    coerce_path,
    coerce_paths,
)
from ctloc_db.errors import UsageError
from ctloc_db.parameters import Option, Options, get_option_fields

# The catalog, a higher layer, defines and validates volume references.
type VolumeRef = Any

Coverage = Literal["whole", "unsure", "partial", "unexamined"]
Follow = Literal["bone", "organs"]
Format = Literal["dicom", "nifti"]

FOLLOW_HELP = "Align on bone or on organs where breathing has displaced them. Default: both."
OUT_HELP = "A directory, in which no file is overwritten, or dicom://AE@HOST:PORT."


@dataclass(frozen=True)
class FindOptions(Options):
    """`store/archive_search.py` has the SQL condition of each filter."""

    requires_query = True  # if a subclass sets False, the filters alone select from all volumes

    covers: Annotated[
        RangeLike | None,
        Option("Volumes that cover all of t12:l3, chest, liver...", "RANGE", text_type=list[str]),
    ] = None
    _: KW_ONLY
    touches: Annotated[RangeLike | None, Option("Volumes that overlap a range.", "RANGE", str)] = None
    at: Annotated[
        str | float | None, Option("Each volume's slice at one level, such as l3.", "LEVEL", str)
    ] = None
    like: Annotated[
        VolumeRef, Option("The slices most similar to a slice of this volume.", "VOLUME", str)
    ] = None
    slice_index: Annotated[
        int | None, Option("With `like`: which slice, from 0. Default: the middle.", "N", flag="--slice")
    ] = None
    patient: Annotated[
        str | int | None,
        Option("Only this PatientID or patient hash. Needs no range.", "ID", str, coerce_id),
    ] = None
    issuer: Annotated[
        str | None, Option("The IssuerOfPatientID, if the scans have one.", "NAME", coerce=coerce_id)
    ] = None
    tolerance_mm: Annotated[
        float | None, Option("How much may be missing at either end. Default: 0; 25 for a region.", "MM")
    ] = None
    coverage: Annotated[Coverage, Option("The required coverage of an organ.")] = "whole"
    small_view: Annotated[
        bool | None,
        Option(
            "Only volumes whose field of view truncates the body, or only the others.",
            flag="--small-view/--full-view",
            is_predicted=True,
        ),
    ] = None
    phase: Annotated[
        Texts,
        Option(
            f"Only this contrast phase: {', '.join(PHASES)}. Any phase with contrast matches enhanced.",
            "PHASE",
            list[str],
            parse_phases,
        ),
    ] = ()
    max_thickness_mm: Annotated[float | None, Option("The maximum slice thickness.", "MM")] = None
    since: Annotated[
        date | str | None,
        Option("Only studies on or after this date, as 2024-12-31.", "DATE", str, coerce_date),
    ] = None
    until: Annotated[
        date | str | None, Option("Only studies on or before this date.", "DATE", str, coerce_date)
    ] = None
    best_per_study: Annotated[
        bool, Option("One volume per study, by phase, then original, full view, soft kernel, thin slices.")
    ] = False
    prefer_phase: Annotated[
        str | None,
        Option(
            "The phase that `best_per_study` prefers. Default: portal_venous.",
            "PHASE",
            coerce=lambda text: None if text is None else parse_phase(text),
        ),
    ] = None
    tags: Annotated[
        Texts,
        Option(
            "Also read the tag with this DICOM keyword from the source.",
            "KEYWORD",
            list[str],
            lambda keywords: tuple(coerce_list(keywords or ())),
            flag="--tag",
            is_local=True,
        ),
    ] = ()
    limit: Annotated[int | None, Option("The maximum result count. Default: all; 10 with `like`.", "N")] = (
        None
    )
    after: Annotated[VolumeRef, Option("Continue after this volume.", "ID", str)] = 0

    def __post_init__(self) -> None:
        super().__post_init__()
        Period(coerce_date(self.since), coerce_date(self.until))  # validates the bounds and their order
        query_count = sum(query is not None for query in (self.covers, self.touches, self.at, self.like))
        needs_query = (self.requires_query and self.patient is None) or self.tolerance_mm is not None
        if query_count > 1 or (needs_query and not query_count):
            raise UsageError(
                "Specify exactly one of `covers`, `touches`, `at` and `like`, or only `patient`."
            )
        thickness = self.max_thickness_mm
        if not (thickness is None or (isinstance(thickness, Real) and 0 < thickness <= BODY_HEIGHT_MM)):
            raise UsageError(f"`max_thickness_mm` must be above 0 and at most {BODY_HEIGHT_MM:.0f}.")
        if self.best_per_study and self.like is not None:
            raise UsageError("`best_per_study` cannot be combined with `like`.")
        if self.prefer_phase and not self.best_per_study:
            raise UsageError("`prefer_phase` requires `best_per_study`.")
        if not (self.limit is None or (isinstance(self.limit, Integral) and self.limit > 0)):
            raise UsageError(f"`limit` must be an integer of at least 1, not {self.limit!r}.")
        if self.issuer is not None and self.patient is None:
            raise UsageError("`issuer` requires `patient`.")
        if self.slice_index is not None and self.like is None:
            raise UsageError("`slice_index` requires `like`.")
        if self.tolerance_mm is not None and self.like is not None:
            raise UsageError("`tolerance_mm` requires a range and cannot be combined with `like`.")

    @property
    def attribute_filters(self) -> dict[str, object]:
        """The required value of each predicted attribute that has one."""
        return {name: value for name in PREDICTED_ATTRIBUTES if (value := getattr(self, name)) is not None}


# Each name is also a column of `volumes` and a field of `Match`.
PREDICTED_ATTRIBUTES = [field.name for field in get_option_fields(FindOptions) if field.option.is_predicted]


@dataclass(frozen=True, kw_only=True)
class AuditOptions(FindOptions):
    """`find`'s options select the volumes. Without them, all are audited."""

    requires_query = False

    expect: Annotated[
        RangeLike | None,
        Option("Measure against this range or organ instead of the tag.", "RANGE", list[str]),
    ] = None


@dataclass(frozen=True, kw_only=True)
class ReviewOptions(FindOptions):
    requires_query = False

    qc: Annotated[
        PathLike | None,
        Option(
            "Draw each listed volume, and contact sheets, into this directory.",
            "DIR",
            str,
            lambda path: None if path is None else coerce_path(path, "`qc`"),
            is_local=True,
        ),
    ] = None


@dataclass(frozen=True, kw_only=True)
class FetchOptions(Options):
    """The selection of slices to fetch, and the output format."""

    range: Annotated[RangeLike | None, Option("The slices in t12:l3, chest, 0.6:0.7...", "RANGE", str)] = None
    at: Annotated[str | float | None, Option("Only the slice at one level, such as l3.", "LEVEL", str)] = None
    like: Annotated[VolumeRef, Option("The slices that match this scan.", "VOLUME", str)] = None
    all: Annotated[bool, Option("The whole volume, even if it cannot be located.")] = False
    follow: Annotated[Follow | None, Option(FOLLOW_HELP)] = None
    format: Annotated[Format | None, Option("Default: the original DICOM files, if any.")] = None
    margin_mm: Annotated[float | None, Option("Added at either end. Default: the uncertainty.", "MM")] = None
    masks: Annotated[
        Paths,
        Option(
            "Crop this mask to the same slices as the scan. masks/{stem}.nii.gz names each scan's own.",
            "MASK",
            list[str],
            lambda masks: coerce_paths(masks, "A mask"),
            flag="--with",
            is_local=True,
        ),
    ] = ()
    qc: Annotated[bool, Option("Draw the level or the fetched range on each scan.", is_local=True)] = False
    name: Annotated[
        str | None,
        Option("Name each output, as in {PatientID}_{study_date}.", "TEMPLATE", is_local=True),
    ] = None
    layout: Annotated[
        Literal["nnunet"] | None,
        Option("Write a dataset for nnU-Net, with the masks as labels.", is_local=True),
    ] = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.follow and self.like is None:
            raise UsageError("`follow` requires `like`.")
        if self.margin_mm is not None:
            validate_length_mm(self.margin_mm, "`margin_mm`")
        if sum(selector is not None for selector in (self.range, self.at, self.like, self.all or None)) != 1:
            raise UsageError("Specify exactly one of `range`, `at`, `like` and `all`.")
        if (self.at is not None or self.all) and self.margin_mm is not None:
            raise UsageError("`margin_mm` cannot be combined with `at` or `all`; use `range`.")
        if self.layout and self.format == "dicom":
            raise UsageError("`layout` writes NIfTI, so `format` cannot be dicom.")


@dataclass(frozen=True)
class FetchRequest(FetchOptions):
    """Adds `volume` and `out`, which the CLI, the Python API and the HTTP API each obtain differently."""

    volume: Annotated[VolumeRef, Option("A volume, or a list such as `find` returns.", is_local=True)]
    _: KW_ONLY
    out: Annotated[
        PathLike,
        Option(OUT_HELP, coerce=lambda out: coerce_path(out, "The output"), is_local=True),
    ]
