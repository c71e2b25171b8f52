"""Lists the archive volumes that await review, the most doubtful first."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from ctloc_db.anatomy.organs import ORGANS
from ctloc_db.anatomy.scale import LANDMARK_HEIGHTS_MM
from ctloc_db.catalog.context import Context
from ctloc_db.catalog.stored_volume import OpenedVolume, open_volume
from ctloc_db.errors import RefusalError, UnavailableError, UsageError
from ctloc_db.imaging.output_directory import validate_output_directory
from ctloc_db.options import ReviewOptions
from ctloc_db.results import Doubtful
from ctloc_db.store import corrections
from ctloc_db.workflows.review.qc_images import Image, draw_contact_sheets, draw_qc_image, write_png
from ctloc_db.workflows.search.find import VolumeFinder

# The doubt that an organ at the scan's edge adds, if the query names that organ and if it has no range.
_NAMED_ORGAN_DOUBT, _ANY_ORGAN_DOUBT = 2.0, 0.05


def review_volumes(context: Context, options: ReviewOptions) -> Iterator[Doubtful]:
    """Ranks eagerly, and builds the results lazily."""
    directory = None if options.qc is None else validate_output_directory(options.qc)
    finder = VolumeFinder(context, options)
    organs, organ_doubt = finder.body_range.organs + finder.body_range.implied_organs, _NAMED_ORGAN_DOUBT
    if not (organs or finder.body_range.has_heights):
        organs, organ_doubt = tuple(ORGANS), _ANY_ORGAN_DOUBT
    with context.database.snapshot() as connection:
        doubts_by_id = corrections.read_doubts(connection, organs, organ_doubt)
    ranked_ids = list(doubts_by_id)
    if finder.after:
        if finder.after not in doubts_by_id:
            raise UsageError(f"`after` must be a volume that awaits review, not {finder.after}.")
        ranked_ids = ranked_ids[ranked_ids.index(finder.after) + 1 :]
    results = (
        Doubtful(
            **vars(match),
            doubt=round(doubt, 2),
            reasons=reasons.split(),
            disagreement_mm=disagreement_mm and round(disagreement_mm, 1),
        )
        for match in finder.iter_ranked_matches(ranked_ids)
        for _, doubt, reasons, disagreement_mm in [doubts_by_id[match.volume]]
    )
    return _attach_pictures(context, results, options, directory) if directory else results


def _draw_volume(volume: OpenedVolume, indices: range | None, reasons: Sequence[str]) -> Image:
    """Without `indices`, marks the slice nearest to T12, whose rib decides the count."""
    if indices is None:
        distance_mm = np.abs(volume.estimate.height_mm - LANDMARK_HEIGHTS_MM["t12"])
        index = len(volume) // 2 if volume.estimate.refusal else int(np.nanargmin(distance_mm))
        indices = range(index, index + 1)
    caption = [f"volume-{volume.stored.id}", *reasons]
    return draw_qc_image(volume, volume.estimate, indices, caption)[0]


def _attach_pictures(
    context: Context, results: Iterable[Doubtful], options: ReviewOptions, directory: Path
) -> Iterator[Doubtful]:
    has_query = any(
        query is not None for query in (options.covers, options.touches, options.at, options.like)
    )
    paths: list[str] = []
    for result in context.track_progress("Drawing", results):
        indices = range(result.first_slice, result.last_slice + 1) if has_query else None
        try:
            image = _draw_volume(open_volume(context, result.volume), indices, result.reasons)
        except (RefusalError, UnavailableError) as error:
            yield replace(result, picture_error=str(error))
            continue
        paths.append(str(write_png(image, directory, f"volume-{result.volume}")))
        yield replace(result, picture=paths[-1])
    draw_contact_sheets(paths)
