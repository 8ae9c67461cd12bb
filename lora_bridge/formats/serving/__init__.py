"""What vLLM and SGLang load with default flags."""

import shlex

from ...adapter import Adapter


def base_argument(adapter: Adapter) -> str:
    """The base model, for a command line."""
    name, revision = (_word(adapter.config.get(field)) for field in ("base_model_name_or_path", "revision"))
    return f"{name} --revision {revision}" if name and revision else name or "MODEL"


def _word(text: object) -> str | None:
    """It comes from a file, so it must not pass for a flag."""
    usable = isinstance(text, str) and text and text.isprintable() and not text.startswith("-")
    return shlex.quote(str(text)) if usable else None
