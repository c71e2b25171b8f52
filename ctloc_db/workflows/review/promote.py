"""Converts a reviewed volume's answer to the labels with which it enters the atlas."""

from contextlib import suppress

from ctloc_db.anatomy.labels import Annotation, check_annotations, make_annotation_error
from ctloc_db.anatomy.organs import OrganLabel
from ctloc_db.catalog.context import Context
from ctloc_db.catalog.references import VolumeRef, open_indexed_volume, resolve_single_volume
from ctloc_db.errors import RefusalError, UsageError
from ctloc_db.imaging.volume import Skipped
from ctloc_db.prediction.landmarks import interpolate_landmarks
from ctloc_db.workflows.ingest.annotated_scans import AnnotatedScan

_UNINFERRED_LANDMARKS = ("lung_apex", "carina", "iliac_crest")  # they move relative to the spine


def annotate_from_correction(context: Context, scan: VolumeRef) -> AnnotatedScan | Skipped:
    """The landmarks of the whole corrected map are stored, so that the labels keep its shape."""
    volume = None
    with suppress(RefusalError):
        volume = open_indexed_volume(context, resolve_single_volume(context, scan, "The scan"))
    if not (volume and (correction := volume.correction) and volume.stored.role == "archive"):
        raise UsageError(
            "Give exactly one of `landmarks`, `segmentation` and `markups`, or `organs` or `phases`. Without "
            "annotations, `add` requires an archive volume that "
            "`correct` has corrected or accepted."
        )
    landmarks = interpolate_landmarks(volume.z_mm, volume.estimate.height_mm) if correction.anchors else {}
    landmarks = {name: z_mm for name, z_mm in landmarks.items() if name not in _UNINFERRED_LANDMARKS}
    annotations = [Annotation.from_landmark(*item) for item in (landmarks | correction.own_landmarks).items()]
    organs = {
        name: OrganLabel(*ends).clip_ends(volume.z_mm[0], volume.z_mm[-1])
        for name, ends in correction.organs.items()
        if ends
    }
    try:
        if annotations:
            check_annotations(annotations)
        elif not (organs or correction.phase):
            raise make_annotation_error(
                "The volume has no reviewed position, and no corrected organ or phase"
            )
    except RefusalError as refusal:
        return Skipped(volume.source, refusal.reason, refusal.message)
    phase = volume.estimate.attributes.phase if correction.phase else None
    return AnnotatedScan(volume, annotations, organs=organs, phase=phase)
