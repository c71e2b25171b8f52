"""Reads an untrusted atlas file, and validates all of it before any of it is stored."""

import math
import re
import zipfile
from collections.abc import Mapping
from dataclasses import asdict
from itertools import pairwise
from pathlib import Path

import numpy as np

from ctloc_db.anatomy.organs import OrganLabel, normalise_organ_name
from ctloc_db.anatomy.phases import PHASES, REGIONS
from ctloc_db.anatomy.scale import BODY_HEIGHT_MM
from ctloc_db.errors import CtlocError
from ctloc_db.features.descriptors import get_descriptor_settings, get_searched_feature_count, make_descriptor
from ctloc_db.features.learned import STORED_ORGAN_WIDTHS
from ctloc_db.features.onnx_check import check_network
from ctloc_db.imaging.limits import GIB, MAX_SLICES, MIB
from ctloc_db.inference.atlas_file import AtlasFile, FileModel, FileVolume, read_atlas
from ctloc_db.inference.model import Model, Settings, check_name, get_auxiliary_outputs
from ctloc_db.prediction.position_estimate import REGION_SCALE_FIELDS, Calibration
from ctloc_db.store.rows import MAX_DIMENSIONS

MAX_ATLAS_BYTES = 4 * GIB  # uncompressed; the whole file is loaded into memory
MAX_MANIFEST_BYTES = 256 * MIB
MAX_MODELS = 20
MAX_ARRAYS = 200_000
_MAX_TEXT_LENGTH = 200
_MAX_ORGANS = 1000
_ORGAN_FIELDS = ("organs_mm", "organ_scales", "organ_errors_mm")
_MAX_CREDITS_BYTES = MIB
# The prefix prevents collisions with local hashes.
_PATIENT_PATTERN = re.compile(r"(starter|import):[\w-]{1,100}")


def read_untrusted_atlas(path: Path) -> AtlasFile:
    if not path.is_file():
        raise CtlocError("There is no such atlas file.")
    try:
        _check_sizes(path)
        atlas = read_atlas(path)
        _check_condition(0 < len(atlas.models) <= MAX_MODELS, f"it must hold from 1 to {MAX_MODELS} models")
        _check_condition(len(atlas.credits.encode()) <= _MAX_CREDITS_BYTES, "its credits are too long")
        _check_condition("\0" not in atlas.credits, "its credits are not text")
        feature_counts = {model.row.descriptor.digest: _validate_model(model) for model in atlas.models}
        organs = {organ for volume in atlas.volumes for organ in volume.organs}
        _check_condition(len(organs) <= _MAX_ORGANS, f"it has labels for over {_MAX_ORGANS:,} organs")
        for volume in atlas.volumes:
            _check_volume(volume, feature_counts)
    except CtlocError as error:
        raise CtlocError(f"This atlas cannot be imported: {str(error).rstrip('.')}.") from None
    except PermissionError:
        raise
    except Exception:  # the zip, NumPy, JSON and ONNX readers raise different exception types
        raise CtlocError("The atlas file is damaged, or was not written by `ctloc model export`.") from None
    return atlas


def _check_sizes(path: Path) -> None:
    with zipfile.ZipFile(path) as archive:
        members = archive.infolist()
    _check_condition(len(members) <= MAX_ARRAYS, f"it holds over {MAX_ARRAYS:,} arrays")
    _check_condition(
        sum(member.file_size for member in members) <= MAX_ATLAS_BYTES, "it unpacks to over 4 GiB"
    )
    for member in members:
        # `zipfile` decompresses the other methods with no memory limit.
        _check_condition(
            member.compress_type in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED), "it does not use deflate"
        )
        if member.filename.startswith("manifest"):
            _check_condition(member.file_size <= MAX_MANIFEST_BYTES, "its manifest is over 256 MiB")


def _validate_model(file_model: FileModel) -> int:
    """Validates `file_model`, and returns its raw feature count."""
    row = file_model.row
    if row.descriptor.weights:
        check_network(row.descriptor.weights)
    model = Model.from_row(row)
    check_name(model.name, model.descriptor, model.settings)
    _check_condition(model.to_row().digest == row.digest, "a model's settings are incomplete")
    _check_types(row.settings, asdict(Settings()))
    _check_types(
        row.descriptor.settings,
        get_descriptor_settings(make_descriptor(row.descriptor.kind, {}, row.descriptor.weights)),
    )
    _check_calibration(model.calibration)
    feature_count, searched_count = model.descriptor.size, get_searched_feature_count(model.descriptor)
    features = model.descriptor.extract_features(np.zeros((2, 128, 128), np.int16))
    auxiliary_outputs = get_auxiliary_outputs(features, model.descriptor)
    _check_condition(
        all(
            normalise_organ_name(organ) == organ and outputs.shape[1] in STORED_ORGAN_WIDTHS
            for organ, outputs in auxiliary_outputs.organs.items()
        )
        and (
            not auxiliary_outputs.spine
            or auxiliary_outputs.spine.read(np.arange(2)).shape == (2, len(auxiliary_outputs.spine.bins_mm))
        ),
        "a model's network has outputs of the wrong kind",
    )
    _check_condition(
        features.shape == (2, feature_count)
        and row.mean.shape == (searched_count,)
        and row.components.shape[1:] == (searched_count,)
        and 2 <= len(row.components) <= MAX_DIMENSIONS
        and all(part.dtype == np.float32 and np.isfinite(part).all() for part in (row.mean, row.components)),
        "a model's projection does not fit its descriptor",
    )
    for patient, is_trained in file_model.patients.items():
        _check_condition(
            bool(_PATIENT_PATTERN.fullmatch(patient)) and type(is_trained) is bool,
            "a model's patient is not valid",
        )
    return feature_count


def _check_calibration(calibration: Calibration) -> None:
    collection_fields = (*REGION_SCALE_FIELDS, "scale_heights_mm", "others", *_ORGAN_FIELDS)
    scalars = {name: value for name, value in vars(calibration).items() if name not in collection_fields}
    _check_types(scalars, dict.fromkeys(scalars, 0.0))
    _check_condition(min(scalars.values()) >= 0, "a model's calibration is negative")
    heights_mm = calibration.get_scale_heights_mm()
    _check_condition(
        all(low < high for low, high in pairwise([0, *heights_mm, BODY_HEIGHT_MM])),
        "a model's scale_heights_mm are not ascending heights on the body scale",
    )
    region_count = len(heights_mm)
    scale_lists = [
        (calibration.region_scales, region_count),
        *(
            (scales, region_count)
            for scales in (calibration.volume_scales, calibration.no_spine_scales)
            if scales
        ),
        *((ends, 2) for ends in (*calibration.organs_mm.values(), *calibration.organ_scales.values())),
        *(([1 + error_mm], 1) for error_mm in calibration.organ_errors_mm.values()),
    ]
    for values, expected_count in scale_lists:
        _check_condition(
            len(values) == expected_count and all(0 < value < 1e3 for value in values),
            "a model's calibration has wrong scales",
        )
    for other in calibration.others.values():
        _check_calibration(other)


def _check_volume(volume: FileVolume, feature_counts: Mapping[str, int]) -> None:
    z_mm, thickness_mm = volume.z_mm, volume.slice_thickness_mm
    _check_condition(
        bool(
            re.fullmatch(r"[0-9a-f]{32,64}", volume.fingerprint)
            and _PATIENT_PATTERN.fullmatch(volume.patient)
        )
        and (volume.header_patient is None or bool(_PATIENT_PATTERN.fullmatch(volume.header_patient)))
        and all(map(_is_text, (volume.name, volume.manufacturer)))
        and (thickness_mm is None or math.isfinite(thickness_mm)),
        "a volume's description is not valid",
    )
    _check_condition(
        z_mm.ndim == 1
        and 0 < len(z_mm) <= MAX_SLICES
        and np.abs(z_mm).max() < 1e6
        and (np.diff(z_mm) >= 0).all(),
        "a volume's slices are not in ascending order",
    )
    _check_condition(
        len(volume.annotations) <= MAX_SLICES
        and bool(volume.annotations) == (volume.predicted_positions is None)
        and all(
            abs(annotation.z_mm) < 1e6 and 0 <= annotation.position <= 1 and _is_text(annotation.landmark)
            for annotation in volume.annotations
        ),
        "a volume's annotations are not valid",
    )
    position = volume.position
    _check_condition(
        position.shape == z_mm.shape and not (np.abs(position - 0.5) > 0.5).any(),
        "a volume's positions are not valid",
    )
    _check_condition(
        all(_is_valid_label(organ, label) for organ, label in volume.organs.items()),
        "a volume's organ labels are not valid",
    )
    _check_condition(
        volume.phase in (None, *PHASES)
        and (
            volume.hu is None
            or all(name in REGIONS and type(hu) is int and abs(hu) <= 5000 for name, hu in volume.hu.items())
        ),
        "a volume's phase or HU are not valid",
    )
    for digest, values in volume.features.items():
        _check_condition(
            values.dtype == np.float16 and values.shape == (len(z_mm), feature_counts.get(digest)),
            "a volume's features match no model's descriptor",
        )
        is_finite_or_empty = np.isfinite(values).all(axis=1) | np.isnan(values).all(axis=1)
        _check_condition(is_finite_or_empty.all(), "a volume's features are not finite")


def _is_valid_label(organ: str, label: OrganLabel) -> bool:
    ends_mm = [end for end in (label.low_z_mm, label.high_z_mm) if end is not None]
    return (
        normalise_organ_name(organ) == organ
        and all(type(end) in (int, float) and abs(end) < 1e6 for end in ends_mm)
        and ends_mm == sorted(ends_mm)
    )


def _check_types(values: Mapping[str, object], defaults: Mapping[str, object]) -> None:
    for name, value in values.items():
        types = (int, float) if isinstance(defaults[name], float) else (type(defaults[name]),)
        is_finite = not isinstance(value, float) or math.isfinite(value)
        _check_condition(type(value) in types and is_finite, "a model has a setting of the wrong type")


def _is_text(text: str | None) -> bool:
    return text is None or (len(text) <= _MAX_TEXT_LENGTH and "\0" not in text.encode().decode())


def _check_condition(condition: bool | np.bool_, message: str) -> None:
    if not condition:
        raise CtlocError(message)
