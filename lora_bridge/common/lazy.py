"""torch, imported on first use: it takes seconds, and plans and checks need only headers."""

import concurrent.futures.thread  # noqa: F401  torch needs it, and it cannot be imported once the main thread has ended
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
