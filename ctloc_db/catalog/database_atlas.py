"""The database's atlas: its models and the two-stage search.

The store is imported lazily, so that a `Locator` loads no driver.
"""

from collections.abc import Iterable, Sequence
from contextlib import nullcontext
from functools import partial
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from ctloc_db import forks
from ctloc_db.anatomy.organs import OrganLabel
from ctloc_db.anatomy.scale import BODY_HEIGHT_MM
from ctloc_db.errors import CtlocError, UsageError
from ctloc_db.inference.model import Model, StoredModel
from ctloc_db.prediction.neighbours import MemoryAtlas, Neighbours, rerank_neighbours
from ctloc_db.prediction.organ_atlas import MAX_VOTING_SLICES, OrganAtlas, VolumeLabels, VolumeSlices
from ctloc_db.prediction.phase_vote import PhaseClassifier
from ctloc_db.prediction.position_estimate import PositionEstimate
from ctloc_db.store.rows import Features

if TYPE_CHECKING:
    from ctloc_db.store.database import Connection, Database

_MAX_EXACT_SLICES = 10_000  # for a larger atlas, the HNSW index selects the volumes
# One SQL query costs as much as transferring this many vectors, so many queries fetch a small atlas instead.
_VECTORS_PER_QUERY = 2_000
_MAX_FETCHED_BYTES = 25_000_000


class DatabaseAtlas:
    def __init__(self, database: Database) -> None:
        self.database = database
        self._models: dict[int, StoredModel] = {}  # models are immutable, so they can be cached
        self._organ_atlases: dict[int, tuple[int | None, OrganAtlas]] = {}  # by model, with the voter digest
        self._memory_atlas: tuple[tuple[int, int | None], MemoryAtlas] | None = (
            None  # by model and voter digest
        )
        self._query_count = 0  # since the last fetch of a `MemoryAtlas`
        # Another thread may have been running a network at the time of the fork.
        forks.register_fork_handler(self, DatabaseAtlas.clear_model_cache)

    def get_model(self, reference: str | None = None) -> StoredModel:
        """The default model, the current version of "NAME", or "NAME@VERSION"."""
        from ctloc_db.store import lookups

        name, separator, version = (reference or lookups.DEFAULT_MODEL_KEY).strip().lower().partition("@")
        if separator and not (version.isdecimal() and len(version) < 9):
            raise UsageError(f"{reference!r} is not a valid model reference; write NAME or NAME@VERSION.")
        with self.database.snapshot() as connection:
            model_id = (
                lookups.find_model_id(connection, name, int(version) if separator else None)
                if name.isprintable()
                else None
            )
            if model_id is not None:
                return self.get_model_by_id(connection, model_id)
            references = [
                f"{info.name}@{info.version}" for info in lookups.list_models(connection) if info.ready
            ]
        if not references:
            raise CtlocError(
                "There is no model yet. Add annotated scans with `ctloc add`, then run `ctloc model fit`."
            )
        raise UsageError(f"There is no model {reference!r}; there are {', '.join(references)}.")

    def has_model(self) -> bool:
        from ctloc_db.store import lookups

        with self.database.snapshot() as connection:
            return lookups.find_model_id(connection, lookups.DEFAULT_MODEL_KEY) is not None

    def get_model_by_id(self, connection: Connection, model_id: int) -> StoredModel:
        from ctloc_db.store import lookups

        if model_id not in self._models:
            info = lookups.get_model_info(connection, model_id)
            model = Model.from_row(lookups.read_model(connection, model_id))
            self._models[model_id] = StoredModel(
                **vars(model), id=info.id, version=info.version, descriptor_id=info.descriptor_id
            )
        return self._models[model_id]

    def clear_model_cache(self) -> None:
        """After a restore, an id may refer to another model."""
        self._models.clear()
        self._organ_atlases.clear()
        self._memory_atlas = None

    def list_organs(self) -> list[str]:
        from ctloc_db.store import atlas_search

        with self.database.snapshot() as connection:
            return atlas_search.list_organs(connection)

    def get_organ_atlas(self, model: StoredModel, transaction: Connection | None = None) -> OrganAtlas | None:
        """Every call checks the cached atlas against the database, so a new label votes at once."""
        from ctloc_db.store import atlas_search

        if not model.settings.robust:
            return None
        with nullcontext(transaction) if transaction else self.database.snapshot() as connection:
            if (label_digest := atlas_search.compute_label_digest(connection)) is None:
                return None
            voter_digest = atlas_search.compute_voter_digest(connection, model.id)
            cached = self._organ_atlases.get(model.id)
            if cached and (cached[0], cached[1].digest) == (voter_digest, label_digest):
                return cached[1]
            labels = {
                volume_id: VolumeLabels(patient, {organ: OrganLabel(*ends) for organ, *ends in rows})
                for volume_id, patient, rows in atlas_search.read_voting_labels(connection, model.id)
            }
            load_slices = partial(self._load_voting_slices, model)
            atlas = OrganAtlas(labels, partial(load_slices, connection), label_digest)
        atlas.load_slices = partial(load_slices, None)  # the atlas outlives `connection`
        self._organ_atlases[model.id] = voter_digest, atlas
        return atlas

    def _load_voting_slices(
        self, model: StoredModel, transaction: Connection | None, volume_ids: Sequence[int]
    ) -> dict[int, VolumeSlices]:
        from ctloc_db.store import atlas_search

        with nullcontext(transaction) if transaction else self.database.snapshot() as connection:
            columns_by_volume = atlas_search.read_voting_slices(
                connection, model.id, len(model.projection.components), volume_ids, MAX_VOTING_SLICES
            )
        return {
            volume_id: VolumeSlices(
                columns["z_mm"].astype(np.float64),
                columns["position"] * BODY_HEIGHT_MM,
                columns["vectors"].astype(np.float32),
            )
            for volume_id, columns in columns_by_volume.items()
        }

    def get_phase_classifier(self, model: StoredModel) -> PhaseClassifier:
        from ctloc_db.store import lookups

        with self.database.snapshot() as connection:
            return PhaseClassifier(lookups.read_phase_examples(connection, model.settings.starter))

    def get_volume_names(self, volume_ids: Iterable[int]) -> dict[int, str | None]:
        from ctloc_db.store import volumes

        with self.database.snapshot() as connection:
            return volumes.get_public_names(connection, volume_ids)

    def predict_stored_volume(
        self, model: StoredModel, z_mm: NDArray[np.float64], features: Features, transaction: Connection
    ) -> PositionEstimate:
        """Predicts from stored `features`, with the atlas as `transaction` sees it."""
        search = partial(self.search, model, transaction=transaction)
        organ_atlas = self.get_organ_atlas(model, transaction)
        return model.predict_positions(z_mm, features, search, organ_atlas=organ_atlas).estimate

    def search(
        self, model: StoredModel, queries: NDArray[np.float32], transaction: Connection | None = None
    ) -> Neighbours:
        """Searches one snapshot, or `transaction` with its uncommitted rows.

        A fetched atlas is checked against the database at every use, so a new scan votes at once.
        """
        from ctloc_db.store import atlas_search

        k1, k2 = model.settings.k1, model.settings.k2
        query_indices = np.flatnonzero(np.isfinite(queries[:, 0]))
        with nullcontext(transaction) if transaction else self.database.snapshot() as connection:
            cached, digest = (
                self._memory_atlas,
                partial(atlas_search.compute_voter_digest, connection, model.id),
            )
            if cached and cached[0] == (model.id, digest()):
                return cached[1].search(queries, k1, k2)
            self._memory_atlas = None
            self._query_count += len(query_indices)
            max_fetched_slices = min(
                self._query_count * _VECTORS_PER_QUERY, _MAX_FETCHED_BYTES // queries[0].nbytes
            )
            slice_count = atlas_search.count_atlas_slices(
                connection, model.id, threshold=max(max_fetched_slices, _MAX_EXACT_SLICES) + 1
            )
            if not slice_count:
                raise CtlocError(
                    f"No annotated slice votes under the model {model.name}. Add some with `ctloc add`."
                )
            if slice_count <= max_fetched_slices:
                # The digest comes first, so a concurrent change can only invalidate the cache.
                key = model.id, digest()
                atlas = MemoryAtlas(**atlas_search.read_atlas_vectors(connection, model.id, queries.shape[1]))
                self._memory_atlas, self._query_count = (key, atlas), 0
                return atlas.search(queries, k1, k2)
            if slice_count <= _MAX_EXACT_SLICES:
                rows = atlas_search.search_stage_one_exact(connection, model.id, queries[query_indices], k1)
            else:
                rows = atlas_search.search_stage_one_indexed(
                    connection, model.id, queries[query_indices], k1, k2
                )
        return rerank_neighbours(
            Neighbours.from_rows(len(queries), query_indices[rows.pop("query")], **rows), k1, k2
        )
