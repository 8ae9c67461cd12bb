"""What vLLM and SGLang load with default flags."""

from ...adapter import Adapter
from ...base import shell
from ...base.errors import is_printable


def base_argument(adapter: Adapter) -> str:
    """The base model, for a command line."""
    name, revision = (_word(adapter.config.get(field)) for field in ("base_model_name_or_path", "revision"))
    return f"{name} --revision {revision}" if name and revision else name or "MODEL"


def _word(text: object) -> str | None:
    """It comes from a file, so it must not pass for a flag."""
    usable = isinstance(text, str) and text and is_printable(text) and not text.startswith("-")
    return shell.quote(str(text)) if usable else None
