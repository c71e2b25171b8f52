"""The interface that inference needs from a file atlas or a database atlas."""

from collections.abc import Iterable
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from ctloc_db.inference.model import StoredModel
from ctloc_db.prediction.neighbours import Neighbours
from ctloc_db.prediction.organ_atlas import OrganAtlas
from ctloc_db.prediction.phase_vote import PhaseClassifier


class Atlas(Protocol):
    def get_model(self, reference: str | None = None) -> StoredModel:
        """The model that `reference` names, or the default model."""

    def search(self, model: StoredModel, queries: NDArray[np.float32]) -> Neighbours:
        """The `k2` neighbours of each unit vector in `queries`. A row of NaN gets none."""

    def get_organ_atlas(self, model: StoredModel) -> OrganAtlas | None:
        """The volumes that vote for organs under `model`. None if its settings exclude organs."""

    def list_organs(self) -> list[str]:
        """The organs that have labels, or that a model's network was trained on."""

    def get_phase_classifier(self, model: StoredModel) -> PhaseClassifier:
        """The classifier of the volumes that have a phase label and vote under `model`."""

    def get_volume_names(self, volume_ids: Iterable[int]) -> dict[int, str | None]:
        """The name of each volume in `volume_ids`. Only public volumes have one."""
