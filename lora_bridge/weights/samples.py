"""Whether two checkpoints are one model, by a few rows of each kind of tensor."""

from __future__ import annotations

import re

from ..common import dtypes
from ..storage.checkpoint import Checkpoint

_ROWS = 4


def have_same_samples(one: Checkpoint, other: Checkpoint) -> bool | None:
    """A cast makes no difference. None if all that can be compared is the same, but some cannot, as if quantised."""
    by_kind: dict[str, list[str]] = {}
    for key in sorted(one.infos):
        by_kind.setdefault(re.sub(r"\.\d+\.", ".", key), []).append(key)
    samples = {keys[index] for keys in by_kind.values() for index in (0, len(keys) // 2, -1)}
    compared = [key for key in sorted(samples) if _are_comparable(one, other, key)]
    if not all(_have_same_rows(one, other, key) for key in compared):
        return False
    return True if len(compared) == len(samples) else None


def _are_comparable(one: Checkpoint, other: Checkpoint, key: str) -> bool:
    own, theirs = one.infos[key], other.infos.get(key)
    is_alike = theirs is not None and own.shape == theirs.shape and bool(own.shape)
    return is_alike and all(side.infos[key].dtype in dtypes.EPSILON for side in (one, other))


def _have_same_rows(one: Checkpoint, other: Checkpoint, key: str) -> bool:
    shape = one.infos[key].shape
    rows = None if len(shape) == 1 else range(min(_ROWS if len(shape) == 2 else 1, shape[0]))
    own, theirs = one.read(key, rows), other.read(key, rows)
    return own.to(theirs.dtype).equal(theirs) or theirs.to(own.dtype).equal(own)
