"""An atlas file loaded into memory. It writes nothing and needs no database driver."""

from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from ctloc_db import forks, starter
from ctloc_db.anatomy.phases import PhaseExample
from ctloc_db.errors import CtlocError, UsageError
from ctloc_db.inference.atlas_file import FileVolume, read_atlas
from ctloc_db.inference.model import Model, StoredModel
from ctloc_db.prediction.neighbours import MemoryAtlas, Neighbours
from ctloc_db.prediction.organ_atlas import OrganAtlas, VolumeLabels, VolumeSlices
from ctloc_db.prediction.phase_vote import PhaseClassifier


class FileAtlas:
    """Models and volumes are numbered from 1, in the file's order."""

    def __init__(self, path: Path) -> None:
        if path == starter.ATLAS:
            self._file = read_atlas(path)
        else:
            from ctloc_db.inference.atlas_validation import read_untrusted_atlas

            self._file = read_untrusted_atlas(path)
        self._atlases: dict[int, MemoryAtlas] = {}
        self._organ_atlases: dict[int, OrganAtlas] = {}
        self._models: dict[int, StoredModel] = {}
        # Another thread may have been running a network at the time of the fork.
        forks.register_fork_handler(self, lambda atlas: atlas._models.clear())

    def get_model(self, reference: str | None = None) -> StoredModel:
        """The first model named `reference`, or by default the file's first model."""
        names = [model.row.name for model in self._file.models]
        if (name := (reference or names[0]).strip().lower()) not in names:
            raise UsageError(f"There is no model {reference!r} in this atlas; there are {', '.join(names)}.")
        if (model_id := names.index(name) + 1) not in self._models:
            model = Model.from_row(self._file.models[model_id - 1].row)
            self._models[model_id] = StoredModel(
                **vars(model), id=model_id, version=1, descriptor_id=model_id
            )
        return self._models[model_id]

    def search(self, model: StoredModel, queries: NDArray[np.float32]) -> Neighbours:
        if model.id not in self._atlases:
            self._atlases[model.id] = self._build_memory_atlas(model)
        return self._atlases[model.id].search(queries, model.settings.k1, model.settings.k2)

    def get_organ_atlas(self, model: StoredModel) -> OrganAtlas | None:
        if model.settings.robust and model.id not in self._organ_atlases:
            self._organ_atlases[model.id] = self._build_organ_atlas(model)
        return self._organ_atlases.get(model.id)

    def list_organs(self) -> list[str]:
        labelled = {organ for volume in self._file.volumes for organ in volume.organs}
        return sorted(
            labelled.union(*(model.row.calibration.get("organs_mm", ()) for model in self._file.models))
        )

    def get_phase_classifier(self, model: StoredModel) -> PhaseClassifier:
        return PhaseClassifier(
            [
                PhaseExample(volume.patient, volume.phase, volume.hu)
                for volume in self._file.volumes
                if volume.phase
                and volume.hu
                and (model.settings.starter or not starter.is_public(volume.patient))
            ]
        )

    def get_volume_names(self, volume_ids: Iterable[int]) -> dict[int, str | None]:
        return dict(enumerate((volume.name for volume in self._file.volumes), 1))

    def _list_voters(self, model: StoredModel) -> tuple[str, dict[int, FileVolume]]:
        """The digest of the model's descriptor, and by id the volumes that vote under the model."""
        digest = self._file.models[model.id - 1].row.descriptor.digest
        return digest, {
            volume_id: volume
            for volume_id, volume in enumerate(self._file.volumes, 1)
            if digest in volume.features and (model.settings.starter or not starter.is_public(volume.patient))
        }

    def _build_organ_atlas(self, model: StoredModel) -> OrganAtlas:
        digest, volumes = self._list_voters(model)

        def load_slices(volume_ids: Sequence[int]) -> dict[int, VolumeSlices]:
            return {
                volume_id: VolumeSlices.sample(
                    volumes[volume_id].z_mm,
                    volumes[volume_id].position,
                    model.compute_vectors(volumes[volume_id].features[digest].astype(np.float32)),
                )
                for volume_id in volume_ids
            }

        labels = {
            volume_id: VolumeLabels(volume.patient, volume.organs)
            for volume_id, volume in volumes.items()
            if volume.organs
        }
        return OrganAtlas(labels, load_slices)

    def _build_memory_atlas(self, model: StoredModel) -> MemoryAtlas:
        digest, volumes = self._list_voters(model)
        patients: dict[str, int] = {}
        parts = []
        for volume_id, volume in volumes.items():
            if volume.annotations:
                vectors, position = (
                    model.compute_vectors(volume.features[digest].astype(np.float32)),
                    volume.position,
                )
                rows = np.flatnonzero(np.isfinite(position) & np.isfinite(vectors[:, 0]))
                patient = patients.setdefault(volume.patient, len(patients))
                parts.append(
                    (
                        vectors[rows],
                        np.full(len(rows), volume_id),
                        rows,
                        np.full(len(rows), patient),
                        position[rows],
                    )
                )
        if not any(len(part[0]) for part in parts):
            raise CtlocError(f"No annotated slice in this atlas votes under the model {model.name}.")
        return MemoryAtlas(*map(np.concatenate, zip(*parts, strict=True)))
