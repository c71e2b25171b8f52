"""Generates the parameters of a method, a command or a route from the fields of an options dataclass."""

import inspect
from collections.abc import Callable
from dataclasses import MISSING, dataclass, fields
from functools import wraps
from inspect import Parameter
from typing import Annotated, Any, Concatenate, Literal, NamedTuple, Union, get_args, get_origin

from ctloc_db.errors import UsageError


@dataclass(frozen=True)
class Option:
    """The metadata of a field, which is declared as `name: Annotated[type, Option(...)] = default`."""

    help: str  # the command shows `name` in backticks as its flag
    metavar: str | None = None
    text_type: Any = None  # the type that the command and the route parse, if not the field's type
    coerce: Callable[[Any], object] | None = None  # must be idempotent
    flag: str | None = None  # by default the name, with hyphens and without "_mm"
    is_local: bool = False  # accesses server paths or identifying tags, so HTTP does not offer it
    is_predicted: bool = False  # selects the volumes whose predicted attribute of this name has this value


class OptionField(NamedTuple):
    name: str
    type: Any
    option: Option
    default: Any
    is_keyword_only: bool

    @property
    def flag(self) -> str:
        return self.option.flag or f"--{self.name.removesuffix('_mm').replace('_', '-')}"

    @property
    def is_repeatable(self) -> bool:
        return get_origin(self.option.text_type) is list

    def create_text_parameter(self, metadata: object) -> Parameter:
        """`metadata` is Typer's or FastAPI's description of the parameter."""
        text_type, default = self.option.text_type or self.type, self.default
        if self.is_repeatable or default is None:
            text_type, default = text_type | None, None
        elif text_type is str:
            default = str(default)
        annotation = Annotated[text_type, metadata]  # type: ignore[valid-type]
        return Parameter(self.name, Parameter.KEYWORD_ONLY, default=default, annotation=annotation)


class Options:
    """The base of the frozen dataclasses in `options.py`. Coerces each field and checks enumerated values."""

    def __post_init__(self) -> None:
        for field in get_option_fields(type(self)):
            value = getattr(self, field.name)
            if field.option.coerce:
                object.__setattr__(self, field.name, field.option.coerce(value))
            elif (choices := _get_choices(field.type)) and value not in choices:
                names = ", ".join(str(choice) for choice in choices if choice is not None)
                raise UsageError(f"`{field.name}` must be one of {names}.")


def _get_choices(annotation: Any) -> tuple[object, ...]:
    """The values of a `Literal`, an optional `Literal` or an optional `bool`; otherwise empty."""
    if annotation == bool | None:
        return True, False, None
    if get_origin(annotation) is Union:
        choices = _get_choices(get_args(annotation)[0])
        return choices and (*choices, None)
    return get_args(annotation) if get_origin(annotation) is Literal else ()


def get_option_fields(options_type: Any) -> list[OptionField]:
    """In signature order: positional before keyword-only, and required before optional."""
    ordered = sorted(fields(options_type), key=lambda field: (field.kw_only, field.default is not MISSING))
    return [
        OptionField(
            field.name,
            get_args(field.type)[0],
            get_args(field.type)[1],
            Parameter.empty if field.default is MISSING else field.default,
            bool(field.kw_only),
        )
        for field in ordered
    ]


def expand_method_options[**P, O, S, R](
    options_type: Callable[P, O],
) -> Callable[[Callable[[S, O], R]], Callable[Concatenate[S, P], R]]:
    """Gives `method(self, options)` the parameters of `options_type`, for type checkers too."""

    def decorate(method: Callable[[S, O], R]) -> Callable[Concatenate[S, P], R]:
        @wraps(method)
        def call_method(self: S, /, *args: P.args, **kwargs: P.kwargs) -> R:
            return method(self, options_type(*args, **kwargs))

        option_fields = get_option_fields(options_type)
        help_lines = "".join(f"\n- `{field.name}`: {field.option.help}" for field in option_fields)
        call_method.__doc__ = f"{inspect.getdoc(method)}\n{help_lines}"
        parameters = [
            Parameter(
                field.name,
                Parameter.KEYWORD_ONLY if field.is_keyword_only else Parameter.POSITIONAL_OR_KEYWORD,
                default=field.default,
                annotation=field.type,
            )
            for field in option_fields
        ]
        signature = inspect.signature(method)
        _set_signature(call_method, signature, [signature.parameters["self"], *parameters])
        return call_method

    return decorate


def expand_text_options(
    function: Callable[..., Any], create_parameter: Callable[[OptionField], Parameter | None]
) -> Callable[..., Any]:
    """Replaces the parameter `options` of a command or a route with a parameter for each of its fields."""
    signature = inspect.signature(function)
    options_type = signature.parameters["options"].annotation
    generated = list(filter(None, map(create_parameter, get_option_fields(options_type))))

    @wraps(function)
    def call_function(**arguments: Any) -> Any:
        values = {parameter.name: arguments.pop(parameter.name) for parameter in generated}
        options = options_type(**{name: value for name, value in values.items() if value is not None})
        return function(options=options, **arguments)

    parameters = [
        parameter.replace(kind=Parameter.KEYWORD_ONLY)
        for name, declared in signature.parameters.items()
        for parameter in (generated if name == "options" else [declared])
    ]
    _set_signature(call_function, signature, parameters)
    return call_function


def _set_signature(function: Any, signature: inspect.Signature, parameters: list[Parameter]) -> None:
    function.__signature__ = signature.replace(parameters=parameters)
    annotations = {
        parameter.name: parameter.annotation
        for parameter in parameters
        if parameter.annotation is not parameter.empty
    }
    function.__annotations__ = annotations | {"return": signature.return_annotation}
