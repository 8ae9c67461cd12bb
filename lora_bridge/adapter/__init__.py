"""The neutral form that every format is read into and written from. It holds shapes, and loads values on demand."""

from .adapter import Adapter, LeftOut, Origin, StoredLayout
from .extras import Extra, ExtraKind, ExtraSetting, ExtraTensor
from .piece import Change, Piece, load_updates

__all__ = [
    "Adapter",
    "Change",
    "Extra",
    "ExtraKind",
    "ExtraSetting",
    "ExtraTensor",
    "LeftOut",
    "Origin",
    "Piece",
    "StoredLayout",
    "load_updates",
]
