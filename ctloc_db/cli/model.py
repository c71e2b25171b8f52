"""`ctloc model`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from ctloc_db.cli.options import Changes, Queue, Steps, parse_changes
from ctloc_db.cli.output import AsCsv, AsJson, print_rows, print_stderr, print_table, select_format
from ctloc_db.cli.session import open_client, show_progress_bars

if TYPE_CHECKING:
    from ctloc_db import Client
    from ctloc_db.results import ModelInfo, Score

app = typer.Typer(no_args_is_help=True, help="List, fit, train, select, export and import models.")

ModelReference = Annotated[str, typer.Argument(metavar="NAME[@VERSION]")]
Apply = Annotated[bool, typer.Option(help="Update the archive's positions now, not in a worker.")]


@app.command("list")
def list_models(as_json: AsJson = False, as_csv: AsCsv = False) -> None:
    """List the stored models."""
    output_format = select_format(as_json, as_csv)
    with open_client() as client:
        print_rows(
            map(vars if output_format == "json" else _build_model_row, client.model.list()), output_format
        )


@app.command()
def fit(
    name: Annotated[
        str | None, typer.Argument(help="The model to refit or create; the default model if left out.")
    ] = None,
    like: Annotated[
        str | None, typer.Option(metavar="NAME", help="Take the descriptor and settings from this model.")
    ] = None,
    changes: Changes = None,
    queue: Queue = False,
    apply: Apply = True,
) -> None:
    """Fit a new version of a model on the atlas, and switch to it."""
    settings = parse_changes(changes)
    with open_client() as client:
        if queue:
            print(f"queued (job {client.model.queue_fit(name, like=like, **settings)})")
        else:
            _finish_model_switch(client, client.model.fit(name, like=like, apply=False, **settings), apply)


@app.command()
def use(
    model: ModelReference,
    default: Annotated[
        bool, typer.Option(help="Make it the default model, not only its name's current version.")
    ] = True,
    apply: Apply = True,
) -> None:
    """Switch to a stored model, or back to an earlier version."""
    with open_client() as client:
        _finish_model_switch(client, client.model.use(model, default=default, apply=False), apply)


@app.command("apply")
def apply_model(
    everything: Annotated[
        bool, typer.Option("--all", help="Include volumes that this model has already located.")
    ] = False,
    queue: Queue = False,
) -> None:
    """Recompute the archive's positions with the default model, from stored features."""
    with open_client() as client:
        if queue:
            print(f"queued (job {client.model.queue_apply(everything=everything)})")
        else:
            print(_apply_default_model(client, everything) or "The archive is up to date.")


@app.command()
def drop(model: ModelReference) -> None:
    """Delete a model that is not in use."""
    with open_client() as client:
        info = client.model.drop(model)
    print(f"Dropped {info.name}@{info.version}.")


@app.command()
def export(
    file: Annotated[str, typer.Argument(metavar="FILE.npz")],
    models: Annotated[
        list[str] | None, typer.Argument(metavar="[NAME]...", help="By default, all current models.")
    ] = None,
    credit: Annotated[str, typer.Option(metavar="TEXT", help="Add this to the atlas's credits.")] = "",
) -> None:
    """Write models and their atlas to a file, without pixels, identifiers or paths."""
    with open_client() as client:
        exported = client.model.export(file, *models or (), credit=credit)
    print(f"Exported {', '.join(exported.models)}; atlas volumes: {exported.volumes}.")


@app.command("import")
def import_atlas(file: Annotated[str, typer.Argument(metavar="FILE.npz")]) -> None:
    """Load an exported atlas. Its volumes vote immediately; `use` switches to its models."""
    with open_client() as client:
        existing_ids = {volume.volume for volume in client.iter_volumes("atlas")}
        print_table([_build_model_row(info) for info in client.model.import_(file)])
        new_volumes = [
            vars(volume) for volume in client.iter_volumes("atlas") if volume.volume not in existing_ids
        ]
    print(f"\nNew atlas volumes: {len(new_volumes)}.")
    print_rows(new_volumes, "table", ("volume", "origin", "slices", "summary"))


@app.command()
def train(
    name: Annotated[str, typer.Argument(help="The new model's name.")] = "learned",
    like: Annotated[
        str | None, typer.Option(metavar="NAME", help="The model to start from and compare with.")
    ] = None,
    steps: Steps = None,
    from_scratch: Annotated[bool, typer.Option("--from-scratch", help="Start from random weights.")] = False,
) -> None:
    """Fine-tune the network on your own annotated scans, and compare old with new."""
    with open_client() as client:
        training = client.model.train(name, like=like, steps=steps, from_scratch=from_scratch)
    print(f"Lone slices of held-out patients ({training.held_out_patients}):")
    print_table([_build_score_row(score) for score in (training.old, training.new) if score], indent="  ")
    print(f"The new model knows {training.covers}.")
    if training.old and not training.new.mean_mm <= training.old.mean_mm:
        print(f"It did worse than {training.old.model}, so keep that one.")
    elif not training.model.default:
        print(f"To switch: ctloc model use {training.new.model}")


@app.command()
def build_starter(
    corpus: Annotated[
        Path,
        typer.Argument(exists=True, file_okay=False, help="A directory with landmarks.csv and sources.csv."),
    ],
    out: Annotated[Path, typer.Option(metavar="DIR", help="The directory for atlas.npz and CREDITS.md.")],
    steps: Steps = None,
    networks: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Cache trained networks in this directory.")
    ] = None,
) -> None:
    """Build the starter atlas from public scans (for maintainers)."""
    from ctloc_db.api.models import build_starter

    with show_progress_bars() as bars:
        build_starter(corpus, out, steps=steps, networks=networks, progress=bars)


def _finish_model_switch(client: Client, info: ModelInfo, apply: bool) -> None:
    print_table([_build_model_row(info)])
    if apply and info.default and (outcome := _apply_default_model(client, read=False)):
        print_stderr(outcome)


def _apply_default_model(client: Client, everything: bool = False, read: bool = True) -> str:
    applied = client.model.apply(everything=everything, read=read)
    lines = [f"Archive volumes placed with {applied.model}: {applied.placed}."] if applied.placed else []
    if applied.need_indexing:
        explanation = (
            "since no copy of them can be read"
            if read
            else "until `ctloc model apply` or a worker reads them again"
        )
        lines.append(
            f"Archive volumes that keep their old positions, {explanation}: {applied.need_indexing}."
        )
    return "\n".join(lines)


def _build_model_row(info: ModelInfo) -> dict[str, Any]:
    return {
        "model": f"{info.name}@{info.version}",
        "use": "default" if info.default else "current" if info.current else "",
        "origin": info.origin,
        "descriptor": info.descriptor,
        "settings": " ".join(f"{name}={value}" for name, value in sorted(info.settings.items())),
    }


def _build_score_row(score: Score) -> dict[str, str]:
    return {
        "model": score.model,
        "mean error": f"{score.mean_mm:.1f} mm",
        "over 50 mm": f"{score.over_50_mm:.1%}",
        "refused": f"{score.refused:.1%}",
    }
