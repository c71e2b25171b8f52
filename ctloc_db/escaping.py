"""Makes untrusted text safe to write to a terminal or a CSV file."""


def escape_cell(text: str) -> str:
    """Prevents formula injection by `text`, which may come from a scan's header or file name."""
    return escape_unprintable(f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) else text)


def escape_unprintable(text: str) -> str:
    """Escapes terminal control characters and code points that cannot be encoded."""
    return (
        text
        if text.isprintable()
        else "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)
    )
