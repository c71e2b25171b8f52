"""Options and arguments that several commands share."""

import re
from collections.abc import Callable
from inspect import Parameter
from typing import Annotated, Any

import typer

from ctloc_db.errors import UsageError
from ctloc_db.options import FOLLOW_HELP, Follow
from ctloc_db.parameters import OptionField, expand_text_options

VOLUME_HELP = "A stored volume's id, a path or a series' URL on a PACS."
Atlas = Annotated[
    str | None,
    typer.Option(metavar="starter|FILE", help="Use this atlas from memory, and no database."),
]
Changes = Annotated[
    list[str] | None,
    typer.Option("--set", metavar="NAME=VALUE", help="Change a setting, such as k2=5. Repeatable."),
]
FollowOption = Annotated[Follow | None, typer.Option(help=FOLLOW_HELP)]
RoiMap = Annotated[
    list[str] | None,
    typer.Option(
        "--map", metavar="'ROI NAME=organ'", help="The organ of a local ROI name; empty to leave it."
    ),
]
Queue = Annotated[bool, typer.Option("--queue", help="Queue the work for `ctloc worker`.")]
Steps = Annotated[int | None, typer.Option(min=1, help="Training steps of 32 images.")]


def make_option(metavar: str, help: str, *names: str) -> Any:
    return typer.Option(*names, metavar=metavar, help=help)


def expand_options(command: Callable[..., None]) -> Callable[..., None]:
    """Adds a flag to `command` for each field of its `options` parameter."""
    return expand_text_options(command, _create_parameter)


def _create_parameter(field: OptionField) -> Parameter:
    help_text = re.sub(r"`(\w+)`", r"--\1", field.option.help) + " Repeatable." * field.is_repeatable
    return field.create_text_parameter(typer.Option(field.flag, metavar=field.option.metavar, help=help_text))


def parse_changes(changes: list[str] | None) -> dict[str, Any]:
    pairs = [change.partition("=") for change in changes or ()]
    if not all(
        separator and name.strip().lower() not in ("name", "like", "apply") for name, separator, _ in pairs
    ):
        raise UsageError("--set requires a model setting as NAME=VALUE, such as --set k2=5.")
    return {name.strip().lower(): value for name, _, value in pairs}
