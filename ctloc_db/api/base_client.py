"""The client's database methods. Each method imports its workflow lazily, to keep startup fast."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from datetime import date
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, Self

from ctloc_db.anatomy.ranges import RangeLike
from ctloc_db.api.scans import ScanMethods
from ctloc_db.arguments import PathLike, Period, Texts, coerce_date, coerce_id, coerce_list, coerce_path
from ctloc_db.catalog.references import (
    VolumeRef,
    VolumeRefs,
    flatten_references,
    resolve_path_or_volume,
    resolve_single_volume,
    resolve_volume_id,
)
from ctloc_db.options import AuditOptions, FindOptions, ReviewOptions
from ctloc_db.parameters import expand_method_options
from ctloc_db.results import (
    Alignment,
    Audited,
    AuditGroup,
    Correction,
    Doubtful,
    Evaluation,
    Follow,
    Forgotten,
    Ingested,
    Location,
    Match,
    Prior,
    Role,
    VolumeInfo,
)

if TYPE_CHECKING:
    from ctloc_db.api.db import DatabaseMethods
    from ctloc_db.api.jobs import QueueMethods
    from ctloc_db.api.models import ModelMethods
    from ctloc_db.api.routes import RouteMethods
    from ctloc_db.api.runs import RunMethods
    from ctloc_db.catalog.stored_volume import OpenedVolume
    from ctloc_db.workflows.evaluation.plan import Sweep
    from ctloc_db.workflows.search.find import VolumeFinder
    from ctloc_db.workflows.viewer.view import View


class BaseClient(ScanMethods):
    """`Client` without `serve` and `worker`. The HTTP routes depend on this class only."""

    def add(
        self,
        scan: VolumeRef | None = None,
        *,
        landmarks: PathLike | Mapping[Any, float] | None = None,
        segmentation: PathLike | None = None,
        markups: PathLike | None = None,
        organs: PathLike | None = None,
        phases: PathLike | None = None,
        map: Mapping[str, str] | Sequence[str] | None = None,
        queue: bool = False,
    ) -> list[Ingested]:
        """Adds annotated scans to the atlas, where they vote immediately. With `queue`, workers add them.

        Pass a `landmarks` table that lists its scans. Alternatively pass one `scan` with a table, a mapping
        such as `{"t12": -235.4}`, or 3D Slicer's `markups`. `organs` is a table of organ ends. `segmentation`
        is TotalSegmentator's or Slicer's output, an RTSTRUCT or a SEG file, and `map` gives the organs of its
        local names, as in `{"Herz": "heart"}`. `phases` is a table of contrast phases. A scan without
        landmarks votes only for its organs and its phase. A `scan` without annotations must be a volume that
        `correct` has corrected or accepted, whose answer becomes its labels.
        """
        return list(
            self.iter_add(
                scan,
                landmarks=landmarks,
                segmentation=segmentation,
                markups=markups,
                organs=organs,
                phases=phases,
                map=map,
                queue=queue,
            )
        )

    def iter_add(
        self, scan: VolumeRef | None = None, *, queue: bool = False, **annotations: Any
    ) -> Iterator[Ingested]:
        """Like `add`, but processes each scan when its result is requested."""
        from ctloc_db.anatomy.annotation_files.rois import parse_roi_map
        from ctloc_db.workflows.ingest.add import add_scans, read_scans_to_add
        from ctloc_db.workflows.ingest.batch import reindex_after_updates
        from ctloc_db.workflows.ingest.superseded_jobs import close_superseded_jobs

        scan = None if scan is None else resolve_path_or_volume(self._context, scan)
        for name in ("segmentation", "markups", "organs", "phases"):
            if annotations.get(name) is not None:
                coerce_path(annotations[name], name)
        annotations["roi_map"] = parse_roi_map(annotations.pop("map", None)) or None
        if queue:
            from ctloc_db.workflows.jobs.submit import queue_add

            return queue_add(self._context, scan, **annotations)
        if scan is not None and all(value is None for value in annotations.values()):
            from ctloc_db.workflows.review.promote import annotate_from_correction

            return add_scans(self._context, [annotate_from_correction(self._context, scan)])
        results = add_scans(self._context, read_scans_to_add(self._context, scan, **annotations))
        return reindex_after_updates(
            self._context, close_superseded_jobs(self._context, results, annotations)
        )

    def index(
        self,
        *sources: PathLike | Iterable[PathLike],
        since: date | str | None = None,
        until: date | str | None = None,
        queue: bool = False,
    ) -> list[Ingested]:
        """Adds the scans in directories, files or servers to the archive. With `queue`, workers add them.

        `since` and `until` filter a server's studies by date, inclusive. A rerun processes only new or
        changed scans.
        """
        return list(self.iter_index(*sources, since=since, until=until, queue=queue))

    def iter_index(
        self,
        *sources: PathLike | Iterable[PathLike],
        since: date | str | None = None,
        until: date | str | None = None,
        queue: bool = False,
    ) -> Iterator[Ingested]:
        """Like `index`, but processes each scan when its result is requested."""
        from ctloc_db.workflows.ingest.batch import attach_summaries, reindex_after_updates
        from ctloc_db.workflows.ingest.index import index_scans
        from ctloc_db.workflows.ingest.server_series import check_source, list_scans_to_index

        source_paths = [
            coerce_path(source, "Each item of `sources`") for source in flatten_references(sources)
        ]
        period = Period(coerce_date(since), coerce_date(until))
        for source_path in source_paths:
            check_source(source_path, period)
        if queue:
            from ctloc_db.workflows.jobs.submit import queue_index

            return queue_index(self._context, source_paths, period)
        scans = chain.from_iterable(
            list_scans_to_index(self._context, source_path, period) for source_path in source_paths
        )
        return attach_summaries(
            self._context, reindex_after_updates(self._context, index_scans(self._context, scans))
        )

    def volumes(self, role: Role | None = None) -> list[VolumeInfo]:
        """Lists the stored volumes: all of them, or those whose `role` is "atlas" or "archive"."""
        return list(self.iter_volumes(role))

    def iter_volumes(self, role: Role | None = None) -> Iterator[VolumeInfo]:
        """Like `volumes`, but returns an iterator."""
        from ctloc_db.workflows.search.list_volumes import list_volumes

        return list_volumes(self._context, role)

    def forget(
        self,
        *volumes: VolumeRefs,
        patient: str | int | None = None,
        issuer: str | None = None,
        whole_patient: bool = False,
    ) -> Forgotten:
        """Removes volumes, or all of a patient's, and lists the models that were fitted on them.

        `patient` is the id in the headers or the landmark table, or the hash that `volumes` lists.
        `whole_patient` also removes the other volumes of the given volumes' patients.
        """
        from ctloc_db.workflows.ingest.forget import forget_volumes

        volume_ids = [
            resolve_volume_id(self._context, reference) for reference in flatten_references(volumes)
        ]
        return forget_volumes(self._context, volume_ids, coerce_id(patient), coerce_id(issuer), whole_patient)

    @expand_method_options(FindOptions)
    def find(self, options: FindOptions) -> list[Match]:
        """Returns the stored volumes that match a query, each with its matching slices.

        Pass one of `covers`, `touches`, `at` and `like`, or only `patient`. A range is "t12:l3", "chest",
        "liver" or (0.6, 0.7). Except with `like`, the matches are ordered by id. An organ must be whole,
        unless you pass another `coverage`.
        """
        return list(self._create_finder(options).iter_matches())

    def iter_find(self, covers: RangeLike | None = None, **options: Any) -> Iterator[Match]:
        """Like `find`, but returns an iterator, which needs less memory."""
        return self._create_finder(FindOptions(covers, **options)).iter_matches()

    def count_unjudged(self, covers: RangeLike | None = None, **options: Any) -> dict[str, int]:
        """Counts the volumes for which `find` cannot evaluate the query.

        `find` omits the "unsure" volumes, where the scan may cut the organ, the "unexamined", which the
        current model has not processed, and the "untagged", whose date or thickness is unknown. The
        "unranked" have no kernel or image type for `best_per_study`. The "unknown" are omitted because
        their contrast phase is not known.
        """
        return self._create_finder(FindOptions(covers, **options)).count_unjudged()

    def _create_finder(self, options: FindOptions) -> VolumeFinder:
        from ctloc_db.workflows.search.find import VolumeFinder

        return VolumeFinder(self._context, options)

    def align(
        self, a: VolumeRef, b: VolumeRef, *, follow: Follow | None = None, plot: PathLike | None = None
    ) -> Alignment:
        """Returns the matching position in `b` for each slice of `a`.

        Either may be a single slice. The match can `follow` "bone" or "organs"; otherwise its uncertainty
        covers both. `plot` is a file for a plot of some matched slices. Raises `RefusalError` if `a` or `b`
        cannot be read.
        """
        from ctloc_db.workflows.align.align import align_references

        return align_references(self._context, a, b, follow, plot)

    def priors(
        self,
        scan: VolumeRef,
        *,
        image: int | None = None,
        follow: Follow | None = None,
        undated: bool = False,
        later: bool = False,
        link: str | None = None,
    ) -> list[Prior]:
        """Lists the same patient's earlier stored volumes that overlap `scan`, the newest first.

        `image` is an InstanceNumber of `scan` to match in each prior. `follow` is as for `align`. `undated`
        includes volumes whose order in time is unknown, and `later` those after `scan`. `link` is the
        template of a viewer's URL, with a result's attributes in braces. It defaults to CTLOC_VIEWER_LINK.
        """
        from ctloc_db.workflows.align.priors import find_priors

        return find_priors(self._context, scan, image, follow, undated, later, link)

    def find_namesakes(
        self, scan: VolumeRef | None = None, *, patient: str | int | None = None, issuer: str | None = None
    ) -> list[int]:
        """Returns the ids of other patients' volumes that have the PatientID of `scan` or `patient`.

        Their issuer or their demographics differ, so `priors`, `find` and `forget` omit them.
        """
        from ctloc_db.workflows.align.priors import find_namesakes

        return find_namesakes(self._context, scan, coerce_id(patient), coerce_id(issuer))

    @expand_method_options(AuditOptions)
    def audit(self, options: AuditOptions) -> list[Audited]:
        """Checks each volume's `BodyPartExamined`, and measures the scan against that tag or `expect`.

        The other parameters select volumes as in `find`. Without them, all searchable volumes are audited.
        """
        return list(self.iter_audit(**vars(options)))

    def iter_audit(self, covers: RangeLike | None = None, **options: Any) -> Iterator[Audited]:
        """Like `audit`, but returns an iterator."""
        from ctloc_db.workflows.search.audit import audit_volumes

        return audit_volumes(self._context, AuditOptions(covers, **options))

    def summarise_audit(self, by: Texts, **options: Any) -> list[AuditGroup]:
        """Returns the counts and medians of `audit(**options)` for each value of the DICOM keywords `by`."""
        from ctloc_db.workflows.search.audit import summarise_audit

        return summarise_audit(self._context, AuditOptions(**options), coerce_list(by))

    @expand_method_options(ReviewOptions)
    def review(self, options: ReviewOptions) -> list[Doubtful]:
        """Lists the archive volumes that await review, the most doubtful first, each with its `reasons`.

        It takes the filters of `find`, and needs no range.
        """
        return list(self.iter_review(**vars(options)))

    def iter_review(self, covers: RangeLike | None = None, **options: Any) -> Iterator[Doubtful]:
        """Like `review`, but returns an iterator."""
        from ctloc_db.workflows.review.review import review_volumes

        return review_volumes(self._context, ReviewOptions(covers, **options))

    def correct(
        self,
        volume: VolumeRef,
        *,
        landmarks: Mapping[str, float | str] | None = None,
        shift: Literal["up", "down"] | None = None,
        organs: Mapping[str, Sequence[float | str | None] | None] | None = None,
        phase: str | None = None,
        accept: bool = False,
        undo: bool = False,
    ) -> Correction:
        """Overrides the prediction for one archive volume. A correction does not vote.

        `landmarks` is as `{"l3": -328.4}` or `{"l3": "image:57"}`, and `shift` moves each vertebra's name to
        the next vertebra. Both carry over to the study's other volumes in the same frame of reference.
        `organs` is as `{"liver": (-402, -231)}`, with None for a cut end or for an absent organ.
        `accept` confirms the current answer, and `undo` restores the prediction.
        """
        from ctloc_db.workflows.review.correct import CorrectionRequest, correct_volume

        request = CorrectionRequest(landmarks or {}, shift, organs or {}, phase, accept, undo)
        return correct_volume(self._context, resolve_volume_id(self._context, volume), request)

    def get_correction(self, volume: VolumeRef) -> Correction:
        """Returns a stored volume's current correction."""
        from ctloc_db.workflows.review.correct import get_correction

        return get_correction(self._context, resolve_volume_id(self._context, volume))

    def open_volume(self, volume: VolumeRef) -> OpenedVolume:
        """Opens a stored volume, with its slices in stored order. `read(indices)` loads only those slices."""
        from ctloc_db.catalog.stored_volume import open_volume

        return open_volume(self._context, resolve_volume_id(self._context, volume))

    def stored_location(self, volume: VolumeRef) -> Location:
        """Returns a stored volume's positions in the same form as `locate`, without loading pixels."""
        from ctloc_db.workflows.locate.stored_location import get_stored_location

        return get_stored_location(self._context, self.open_volume(volume))

    def evaluate(
        self,
        model: str | None = None,
        *,
        landmarks: PathLike | None = None,
        organs: PathLike | None = None,
        phases: PathLike | None = None,
        folds: int | str | None = None,
        settings: Mapping[str, Any] | None = None,
        sweep: Sweep | None = None,
        contexts: Sequence[str] = (),
        apart: Sequence[str] = (),
        retrain: bool = False,
        steps: int | None = None,
        networks: PathLike | None = None,
    ) -> Evaluation:
        """Measures errors on patients that the model has not seen, and stores each run.

        With `landmarks` alone it tests the stored `model` on that table's scans. Otherwise it cross-validates
        the table's scans, or else the atlas, in `folds` (5, or "all" for one per patient), with the model's
        descriptor and settings. `settings` overrides settings, as in {"k2": 5}; `sweep` tries every
        combination, as in {"m": range(11), "weighting": "all"}. `retrain` trains a network for `steps` steps
        in each fold, and caches it in the directory `networks`. Scans whose names match a pattern in `apart`
        are summarised separately. `organs` and `phases` are tables of labels for the scans in `landmarks`.
        """
        from ctloc_db.workflows.evaluation.evaluate import run_evaluation
        from ctloc_db.workflows.evaluation.plan import EvaluationPlan

        plan = EvaluationPlan(
            model=model,
            landmarks=None if landmarks is None else Path(landmarks),
            organs=None if organs is None else Path(organs),
            phases=None if phases is None else Path(phases),
            folds=folds,
            changes=settings or {},
            sweep=sweep or {},
            contexts=coerce_list(contexts),
            apart=coerce_list(apart),
            retrain=retrain,
            steps=steps,
            networks=None if networks is None else Path(networks),
        )
        return run_evaluation(self._context, plan)

    def view(self, volume: VolumeRef, location: Location | None = None) -> View:
        """Returns a `View` of a volume's images, neighbours and landmarks.

        Pass `location` if the volume has already been located.
        """
        from ctloc_db.workflows.viewer.view import View

        return View(self._context, resolve_single_volume(self._context, volume, "The scan"), location)

    @property
    def url(self) -> str:
        return self._context.database.url

    @property
    def model(self) -> ModelMethods:
        from ctloc_db.api.models import ModelMethods

        return ModelMethods(self._context)

    @property
    def runs(self) -> RunMethods:
        from ctloc_db.api.runs import RunMethods

        return RunMethods(self._context)

    @property
    def jobs(self) -> QueueMethods:
        from ctloc_db.api.jobs import QueueMethods

        return QueueMethods(self._context)

    @property
    def routes(self) -> RouteMethods:
        from ctloc_db.api.routes import RouteMethods

        return RouteMethods(self._context)

    @property
    def db(self) -> DatabaseMethods:
        from ctloc_db.api.db import DatabaseMethods

        return DatabaseMethods(self._context)

    def close(self) -> None:
        """Closes idle connections. The embedded server keeps running."""
        self._context.database.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
