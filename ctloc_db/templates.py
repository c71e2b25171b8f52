"""Templates with fields in braces, such as "{PatientID}_{study_date}"."""

import re
from collections.abc import Callable, Collection, Mapping
from string import Formatter

from ctloc_db.errors import UsageError

_MAX_LENGTH = 1000
_FORMAT_PATTERN = re.compile(r"(?:0([1-9])d?)?")  # nothing, or the width to pad with zeros


class Template:
    """Unlike `str.format`, it evaluates no attribute or index, and escapes each value."""

    def __init__(self, text: object, parameter: str) -> None:
        """`parameter` names the template in error messages."""
        if not (isinstance(text, str) and 0 < len(text) <= _MAX_LENGTH and text.isprintable()):
            raise UsageError(f"`{parameter}` must be 1 to {_MAX_LENGTH} printable characters.")
        self.text, self._parameter = text, parameter
        self._parts: list[tuple[str, str | None, int]] = []
        try:
            for literal, field, format_spec, conversion in Formatter().parse(text):
                if conversion or field == "" or not (match := _FORMAT_PATTERN.fullmatch(format_spec or "")):
                    raise ValueError
                self._parts.append((literal, field, int(match[1] or 0)))
        except ValueError:
            raise UsageError(
                f"A field of `{parameter}` must have the form {{name}} or {{name:04}}."
            ) from None
        self.fields = list(dict.fromkeys(field for _, field, _ in self._parts if field))

    def validate_fields(self, known_fields: Collection[str], hint: str) -> None:
        for field in self.fields:
            if field not in known_fields:
                raise UsageError(f"`{self._parameter}` has the unknown field {{{field}}}. {hint}")

    def fill(self, values: Mapping[str, object], escape: Callable[[str], str], default: str = "") -> str:
        """`default` replaces a value that is missing, None or empty."""

        def format_field(field: str, width: int) -> str:
            return default if values.get(field) in (None, "") else escape(str(values[field]).zfill(width))

        return "".join(
            literal + (format_field(field, width) if field else "") for literal, field, width in self._parts
        )
