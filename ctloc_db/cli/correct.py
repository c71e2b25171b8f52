"""`ctloc correct`."""

import re
from typing import Annotated, Literal

import typer

from ctloc_db.cli.options import make_option
from ctloc_db.cli.output import AsJson, print_rows
from ctloc_db.cli.session import open_client
from ctloc_db.errors import UsageError

_ENDS_PATTERN = re.compile(r"(?i)\s*(image\s*:[^:]*|[^:]*):\s*(image\s*:[^:]*|[^:]*)")


def correct(
    volume: Annotated[str, typer.Argument(help="An archive volume's id, or the path of an indexed scan.")],
    landmark: Annotated[
        list[str] | None,
        make_option("NAME=Z_MM", "A landmark's z, as l3=-328.4, or its image, as l3=image:57. Repeatable."),
    ] = None,
    shift: Annotated[
        Literal["up", "down"] | None,
        typer.Option(help="Move each vertebra's name to the vertebra above or below."),
    ] = None,
    organ: Annotated[
        list[str] | None,
        make_option(
            "NAME=LOW:HIGH",
            "An organ's ends, each a z or image:N. Omit an end outside the scan. NAME=none removes the "
            "organ. Repeatable.",
        ),
    ] = None,
    phase: Annotated[str | None, make_option("PHASE", "The contrast phase.", "--phase")] = None,
    accept: Annotated[bool, typer.Option("--accept", help="The answer is right; stop listing it.")] = False,
    undo: Annotated[bool, typer.Option("--undo", help="Restore the prediction.")] = False,
    as_json: AsJson = False,
) -> None:
    """Correct or accept the answer for one stored volume. A correction does not vote.

    Example: ctloc correct 67 --landmark l3=image:57
    """
    landmarks = _parse_pairs(landmark, "--landmark", "l3=-328.4")
    organ_texts = _parse_pairs(organ, "--organ", "liver=-402:-231")
    organs = {name: _split_ends(text) for name, text in organ_texts.items()}
    with open_client() as client:
        result = client.correct(
            volume, landmarks=landmarks, shift=shift, organs=organs, phase=phase, accept=accept, undo=undo
        )
    if as_json:
        print_rows([vars(result)], "json")
    else:
        print("; ".join([f"volume {result.volume}: {result.status}", result.summary, *result.notes]))


def _parse_pairs(texts: list[str] | None, flag: str, example: str) -> dict[str, str]:
    pairs = {name: value for text in texts or () for name, _, value in [text.partition("=")] if value}
    if len(pairs) != len(texts or ()):
        raise UsageError(f"{flag} requires each name once and with a value, as in {flag} {example}.")
    return pairs


def _split_ends(text: str) -> list[str | None] | None:
    if text.strip().lower() == "none":
        return None
    if not (match := _ENDS_PATTERN.fullmatch(text)):
        raise UsageError("--organ requires two ends, as in --organ liver=-402:-231.")
    return [end.strip() or None for end in match.groups()]
