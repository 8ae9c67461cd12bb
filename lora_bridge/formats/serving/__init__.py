"""What vLLM and SGLang load with default flags."""

import shlex

from ...adapter import Adapter


def base_argument(adapter: Adapter) -> str:
    """The base model, for a command line. Its name comes from a file, so it must not pass for a flag."""
    name = adapter.config.get("base_model_name_or_path")
    usable = isinstance(name, str) and name and name.isprintable() and not name.startswith("-")
    return shlex.quote(str(name)) if usable else "MODEL"
