"""torch, imported on first use: it takes seconds, and plans and checks need only headers."""

import importlib
from typing import TYPE_CHECKING

__all__ = ["torch"]

if TYPE_CHECKING:
    import torch
else:

    class _LazyTorch:
        def __getattr__(self, name):
            value = getattr(importlib.import_module("torch"), name)
            setattr(self, name, value)
            return value

    torch = _LazyTorch()
