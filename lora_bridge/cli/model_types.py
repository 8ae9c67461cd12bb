"""The command that lists model types."""

from typing import Annotated

import typer

from ..operations.model_types import support_table
from .commands import AsJson
from .terminal import say, show_json


def models_command(
    word: Annotated[str, typer.Argument(help="Only the types with this in their name.", show_default=False)] = "",
    as_json: AsJson = False,
) -> None:
    """Show what works, and what is proved, for each model type."""
    table = support_table(word)
    if as_json:
        show_json({"models": table})
    elif not table:
        say(f"no model type on record has {word!r} in its name. A newer one may still work: try `inspect`")
    else:
        rows = [("model_type", *next(iter(table.values()))), *((name, *row.values()) for name, row in table.items())]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        say(*("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows))
