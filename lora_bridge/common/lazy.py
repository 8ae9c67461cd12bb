"""torch and numpy, imported on first use. torch takes seconds, and plans and checks need only headers."""

import concurrent.futures.thread  # noqa: F401  torch needs it, and it cannot be imported once the main thread has ended
import importlib
from typing import TYPE_CHECKING

__all__ = ["numpy", "torch"]

if TYPE_CHECKING:
    import numpy
    import torch
else:

    class _Lazy:
        def __init__(self, module):
            self._module = module

        def __getattr__(self, name):
            value = getattr(importlib.import_module(self._module), name)
            setattr(self, name, value)
            return value

    numpy, torch = _Lazy("numpy"), _Lazy("torch")
