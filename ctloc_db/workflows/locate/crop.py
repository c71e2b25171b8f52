"""Crops an in-memory image, and other images on its grid, to a body range."""

from collections.abc import Sequence
from typing import Any

from ctloc_db.anatomy.ranges import RangeLike
from ctloc_db.catalog.context import Context
from ctloc_db.catalog.references import Spacing, resolve_volumes
from ctloc_db.errors import Reason, RefusalError, UsageError
from ctloc_db.imaging.files import translate_parse_errors
from ctloc_db.imaging.volume import Skipped
from ctloc_db.imaging.voxels.cropping import find_matching_index, make_axis_index
from ctloc_db.imaging.voxels.in_memory import is_array, is_image, wrap_image
from ctloc_db.workflows.locate.locate import locate_scan


def crop_images(
    context: Context,
    images: Sequence[Any],
    body_range: RangeLike,
    margin_mm: float | None,
    spacing_mm: Spacing,
    model: str | None,
) -> tuple[Any, ...]:
    """The first image is the scan."""
    context.parse_range(body_range)  # refuses a misspelt range before any work
    if not all(is_image(image) or is_array(image) for image in images):
        raise UsageError(
            "`crop` takes nibabel and SimpleITK images, arrays and (array, affine); `fetch` takes files."
        )
    volume, *other_volumes = resolve_volumes(context, images[0], spacing_mm=spacing_mm)
    if isinstance(volume, Skipped):
        raise RefusalError(volume.reason, volume.message)
    if other_volumes:
        raise RefusalError(
            Reason.SEVERAL_VOLUMES, "The image holds several volumes; pass a single volume as `image`"
        )
    if volume.slice_axis is None:
        raise UsageError("`crop` needs an array of three axes.")
    source_indices = set(
        locate_scan(context, volume, context.get_model(model)).slices_in(body_range, margin_mm)
    )
    rows = [row for row, index in enumerate(volume.source_indices) if index in source_indices]
    shape = tuple(images[0].shape) if is_array(images[0]) else wrap_image(images[0]).shape

    def crop_image(original: Any) -> Any:
        if is_image(original):
            image = wrap_image(original)
            with translate_parse_errors("A mask"):
                return image.crop(find_matching_index(volume, rows, image.shape, image.affine))
        # SimpleITK's arrays have its axes in reverse, so an equal shape does not prove the axis order.
        if hasattr(images[0], "GetSize") or tuple(original.shape[:3]) != shape[:3]:
            message = "A bare array is cropped only beside an array or a nibabel image of the same shape"
            raise RefusalError(Reason.BAD_ANNOTATION, message)
        return original[make_axis_index(volume.slice_axis or 0, list(source_indices))]

    return tuple(map(crop_image, images))
