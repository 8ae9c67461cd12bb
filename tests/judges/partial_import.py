"""Import a few modules of a trainer unmodified, on a machine that lacks what the rest of it needs."""

import importlib.machinery
import sys
from unittest.mock import MagicMock


class _Finder:
    def __init__(self, packages, real):
        self.packages, self.real = packages, real

    def find_spec(self, name, path=None, target=None):
        if name.partition(".")[0] not in self.packages or name in self.real:
            return None
        found = importlib.machinery.PathFinder.find_spec(name, path)
        spec = importlib.machinery.ModuleSpec(name, self, is_package=True)
        spec.submodule_search_locations = list((found and found.submodule_search_locations) or [])
        return spec

    def create_module(self, spec):
        return None

    def exec_module(self, module):
        def attribute(name):
            if name.startswith("__") or any(f"{real}.".startswith(f"{module.__name__}.{name}.") for real in self.real):
                raise AttributeError(name)
            return MagicMock(name=name)

        module.__getattr__ = attribute


def only(real, of):
    """From now on, every module of the packages `of` is full of mocks, but for those in `real`."""
    sys.meta_path.insert(0, _Finder(set(of), set(real)))
