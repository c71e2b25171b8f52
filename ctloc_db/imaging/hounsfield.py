"""Distinguishes Hounsfield units from other pixel values, and replaces padding with air."""

import numpy as np
from numpy.typing import NDArray

from ctloc_db.errors import Reason, RefusalError

AIR_HU = -1024
MAX_HU = 3071
_MAX_PADDING_HU = -1200  # lower values are padding
_SAMPLES_PER_AXIS = 64

Pixels = NDArray[np.float32]


def is_hounsfield(image: Pixels) -> bool:
    """True if the values are clearly HU, False if `image` is blank. Otherwise raises `RefusalError`."""
    step = max(1, min(image.shape) // _SAMPLES_PER_AXIS)
    sample = image[::step, ::step]
    values = sample[sample > _MAX_PADDING_HU]
    if values.size == 0 or (low := values.min()) == (high := values.max()):
        return False
    if low >= 0 and high <= 255:
        raise _make_refusal("The values fit 8 bits, as in a windowed image or a mask")
    air_or_fat_fraction = np.count_nonzero(values < -50) / values.size
    shifted_water_fraction = np.count_nonzero((values > 900) & (values < 1150)) / values.size
    if air_or_fat_fraction < 0.01 or shifted_water_fraction > 0.25:
        raise _make_refusal(
            "The values show neither air nor fat; the rescale may be missing, or this is not CT"
        )
    is_air_clipped = low > -500 and np.mean(values == low) > 0.1
    is_bone_clipped = 100 <= high < 300 and np.mean(values == high) > 0.005 and len(np.unique(values)) > 100
    if is_air_clipped or is_bone_clipped:
        raise _make_refusal("The values are clipped to a window")
    return True


def blank_margin(image: Pixels, low: float, high: float) -> Pixels:
    """Replaces padding with values from `low` to `high` with air.

    Only spans that touch the left or right edge are replaced, because tissue may have the same values.
    """
    return image if high <= AIR_HU else _blank_edge_spans(image, (image >= low) & (image <= high))


def blank_padding(image: Pixels) -> Pixels:
    """Also replaces padding below air, for pixels that are not clamped to the working grid's range."""
    return blank_undeclared_margin(_blank_edge_spans(image, image <= _MAX_PADDING_HU))


def _blank_edge_spans(image: Pixels, is_padding: NDArray[np.bool_]) -> Pixels:
    if not (is_padding[:, 0].any() or is_padding[:, -1].any()):
        return image
    width = image.shape[1]
    # `argmin` finds each row's first pixel that is not padding, and gives 0 if there is none.
    left_counts = np.where(is_padding.all(1), width, is_padding.argmin(1))
    right_starts = width - is_padding[:, ::-1].argmin(1)
    columns = np.arange(width, dtype=np.int16)
    is_margin = (columns < left_counts.astype(np.int16)[:, None]) | (
        columns >= right_starts.astype(np.int16)[:, None]
    )
    return np.where(is_margin, np.float32(AIR_HU), image)


def blank_undeclared_margin(image: Pixels) -> Pixels:
    """Replaces a fill value with air if it is denser than air and equal in all four corners."""
    fill = float(image[0, 0])
    if fill > -900 and fill == image[0, -1] == image[-1, 0] == image[-1, -1]:
        return blank_margin(image, fill, fill)
    return image


def _make_refusal(message: str) -> RefusalError:
    return RefusalError(Reason.NOT_HOUNSFIELD, f"{message}. Hounsfield units are needed")
