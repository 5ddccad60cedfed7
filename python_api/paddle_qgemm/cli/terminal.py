"""Writing to a terminal. Names come from strangers' files, and must not reach it as commands."""

import typer


def printable(text: str) -> str:
    """Spell out control characters, line breaks among them, as Python's escapes."""
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)


def say(kind: str, message: object) -> None:
    """Write one line, such as an error or a warning, to standard error."""
    typer.echo(f"{kind}: {printable(' '.join(str(message).splitlines()))}", err=True)
