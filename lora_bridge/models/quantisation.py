"""How a base model's config says that it is quantised."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

_IMPLIED_METHODS = {"load_in_4bit": "bitsandbytes", "quant_algo": "modelopt"}


def quantisation_settings(config: Mapping[str, Any]) -> dict[str, Any]:
    """Its `quantization_config`, which is empty for a plain model."""
    text = config.get("text_config")
    settings = config.get("quantization_config") or (isinstance(text, dict) and text.get("quantization_config"))
    return settings if isinstance(settings, dict) else {"quant_method": settings} if settings else {}


def quantisation_method(config: Mapping[str, Any]) -> str | None:
    """Such as `fp8` or `mxfp4`, and None for a plain model."""
    if not (settings := quantisation_settings(config)):
        return None
    implied = next((method for field, method in _IMPLIED_METHODS.items() if field in settings), "an unnamed method")
    method = settings.get("quant_method", implied)
    return str(getattr(method, "value", method))
