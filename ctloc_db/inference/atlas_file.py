"""An atlas as one file: models, raw features and labels, but no pixels, UIDs or patient ids.

The file is NumPy's zip of arrays with a JSON manifest, and is read without pickles.
"""

import json
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from ctloc_db.anatomy.labels import Annotation, label_slices
from ctloc_db.anatomy.organs import OrganLabel, OrganLabels
from ctloc_db.anatomy.phases import Phase
from ctloc_db.errors import CtlocError
from ctloc_db.store.rows import DescriptorRow, ModelRow

FORMAT = 2


@dataclass(frozen=True)
class FileVolume:
    fingerprint: str
    patient: str
    name: str | None
    manufacturer: str | None
    slice_thickness_mm: float | None
    z_mm: NDArray[np.float64]
    annotations: Sequence[Annotation]
    features: Mapping[str, NDArray[np.floating]]  # by descriptor digest; a row for each slice
    header_patient: str | None = None
    organs: OrganLabels = field(default_factory=dict)
    # Only of a volume without `annotations`, which votes for organs alone. None for a slice without one.
    predicted_positions: Sequence[float | None] | None = None
    phase: Phase | None = None  # the label
    hu: Mapping[str, int] | None = None  # what the phase is predicted from

    @property
    def position(self) -> NDArray[np.float64]:
        if self.predicted_positions is None:
            return label_slices(self.z_mm, self.annotations)
        return np.array(self.predicted_positions, np.float64)


@dataclass(frozen=True)
class FileModel:
    row: ModelRow
    # By patient of the fit: whether the network was also trained on that patient.
    patients: Mapping[str, bool]


@dataclass(frozen=True)
class AtlasFile:
    models: Sequence[FileModel]  # the default model comes first
    volumes: Sequence[FileVolume]
    credits: str = ""


def write_atlas(atlas: AtlasFile, path: Path) -> None:
    arrays: dict[str, NDArray[np.generic]] = {}
    manifest: dict[str, object] = {"format": FORMAT, "credits": atlas.credits}
    manifest["models"] = [
        {
            "name": model.row.name,
            "descriptor": model.row.descriptor.kind,
            "descriptor_settings": model.row.descriptor.settings,
            "settings": model.row.settings,
            "calibration": model.row.calibration,
            "patients": model.patients,
        }
        for model in atlas.models
    ]
    for index, model in enumerate(atlas.models):
        arrays[f"model/{index}/weights"] = np.frombuffer(model.row.descriptor.weights or b"", np.uint8)
        arrays[f"model/{index}/mean"] = model.row.mean
        arrays[f"model/{index}/components"] = model.row.components
    manifest["volumes"] = [
        vars(volume)
        | {
            "z_mm": volume.z_mm.tolist(),
            "annotations": [asdict(annotation) for annotation in volume.annotations],
            "features": list(volume.features),
            "organs": {organ: vars(label) for organ, label in volume.organs.items()},
        }
        for volume in atlas.volumes
    ]
    for index, volume in enumerate(atlas.volumes):
        arrays |= {
            f"volume/{index}/{digest}": values.astype(np.float16)
            for digest, values in volume.features.items()
        }
    arrays["manifest"] = np.frombuffer(json.dumps(manifest).encode(), np.uint8)
    with path.open("wb") as file:
        np.savez_compressed(file, allow_pickle=False, **arrays)


def read_atlas(path: Path) -> AtlasFile:
    with np.load(path, allow_pickle=False) as arrays:
        manifest = json.loads(arrays["manifest"].tobytes())
        if manifest["format"] > FORMAT:
            raise CtlocError("A newer ctloc wrote this atlas. Upgrade ctloc to read it.")
        models = []
        for index, model in enumerate(manifest["models"]):
            weights, mean, components = (
                arrays[f"model/{index}/{part}"] for part in ("weights", "mean", "components")
            )
            descriptor = DescriptorRow(
                model["descriptor"], model["descriptor_settings"], weights.tobytes() or None
            )
            row = ModelRow(
                model["name"], descriptor, model["settings"], model["calibration"], mean, components
            )
            models.append(FileModel(row, model["patients"]))
        volumes = [
            FileVolume(
                **volume
                | {
                    "z_mm": np.array(volume["z_mm"], np.float64),
                    "annotations": [Annotation(**annotation) for annotation in volume["annotations"]],
                    "organs": {organ: OrganLabel(**ends) for organ, ends in volume.get("organs", {}).items()},
                    "features": {digest: arrays[f"volume/{index}/{digest}"] for digest in volume["features"]},
                }
            )
            for index, volume in enumerate(manifest["volumes"])
        ]
    return AtlasFile(models, volumes, manifest["credits"])
