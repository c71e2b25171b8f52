"""`client.model`: listing, fitting, training, selecting, exporting and importing models."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ctloc_db.api.methods import Methods
from ctloc_db.arguments import PathLike
from ctloc_db.catalog.context import Progress
from ctloc_db.inference.model import LEARNED
from ctloc_db.results import ModelInfo
from ctloc_db.store import models

if TYPE_CHECKING:
    from ctloc_db.results import Applied, Exported, Training


class ModelMethods(Methods):
    def fit(
        self, name: str | None = None, *, like: str | None = None, apply: bool = True, **settings: Any
    ) -> ModelInfo:
        """Fits a new version of `name` (the default model if None) on the atlas, and switches to it.

        The descriptor and settings come from `like`, else from the last version, else from the paper.
        `settings` overrides them, as in `k2=5` or `bone_sectors=12`. If the default model changes, the
        archive's positions are recomputed, unless you leave that to a worker with `apply=False`.
        """
        from ctloc_db.workflows.models.fit import fit_model

        return self._apply_if_default(fit_model(self._context, name, like, settings), apply)

    def queue_fit(self, name: str | None = None, *, like: str | None = None, **settings: Any) -> int:
        """Queues `fit` for a worker, and returns the job's id."""
        from ctloc_db.workflows.jobs.submit import queue_fit

        return queue_fit(self._context, name, like, settings)

    def use(self, model: str, *, default: bool = True, apply: bool = True) -> ModelInfo:
        """Switches to "NAME" or "NAME@VERSION".

        With `default=False` it becomes the current version of NAME, but not the default model.
        """
        from ctloc_db.workflows.models.versions import use_model

        return self._apply_if_default(use_model(self._context, model, default=default), apply)

    def apply(self, *, everything: bool = False, read: bool = True) -> Applied:
        """Recomputes the archive's positions with the default model. An interrupted call can be resumed.

        Volumes that lack this model's features are read again from their copies, unless `read` is false.
        `everything` includes volumes that this model has already located, as the atlas may have grown.
        """
        from ctloc_db.workflows.models.apply import apply_default

        return apply_default(self._context, everything=everything, read=read)

    def queue_apply(self, *, everything: bool = False) -> int:
        """Queues `apply` for the workers, and returns the first job's id."""
        from ctloc_db.workflows.jobs.submit import submit_job

        return submit_job(self._context, "apply", {"everything": everything})

    def drop(self, model: str) -> ModelInfo:
        """Deletes a model that is not in use."""
        from ctloc_db.workflows.models.versions import drop_model

        return drop_model(self._context, model)

    def export(self, path: PathLike, *models: str, credit: str = "") -> Exported:
        """Writes `models`, or the current models, and their atlas, without pixels, identifiers or paths."""
        from ctloc_db.workflows.exchange.export_import import export_atlas

        return export_atlas(self._context, Path(path), models, credit)

    def import_(self, path: PathLike) -> Sequence[ModelInfo]:
        """Loads an exported atlas. Its volumes vote immediately; call `use` to switch to its models."""
        from ctloc_db.workflows.exchange.export_import import import_atlas

        return import_atlas(self._context, Path(path))

    def train(
        self,
        name: str = LEARNED,
        *,
        like: str | None = None,
        steps: int | None = None,
        from_scratch: bool = False,
    ) -> Training:
        """Fine-tunes the network of `like` (the default model) on your own annotated scans.

        The result compares old and new on held-out patients. Nothing switches until you call `use`.
        """
        from ctloc_db.workflows.models.train import train_model

        return train_model(self._context, name, like=like, steps=steps, from_scratch=from_scratch)

    def _apply_if_default(self, info: ModelInfo, apply: bool) -> ModelInfo:
        if apply and info.default:
            self.apply(read=False)
        return info

    def list(self) -> list[ModelInfo]:
        with self._context.database.snapshot() as connection:
            return [info for info in models.list_models(connection) if info.ready]


def build_starter(
    corpus: PathLike,
    out: PathLike,
    *,
    steps: int | None = None,
    networks: PathLike | None = None,
    progress: Progress,
) -> None:
    """Builds the starter atlas from a directory of public scans. Needs no database."""
    from ctloc_db.workflows.exchange import build_starter

    build_starter.build_starter(
        Path(corpus),
        Path(out),
        steps or build_starter.STARTER_STEPS,
        Path(networks) if networks else None,
        progress,
    )
