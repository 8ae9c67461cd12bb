"""Modules and experts whose trained factors are identical, which is the mark of a rank's share copied over another."""

from __future__ import annotations

import hashlib

from ..adapter import Piece
from ..algebra.lora import Lora
from ..common.arrays import bytes_of, contiguous
from ..common.lazy import torch
from ..models.site import Site


class Repeats:
    """Sees each piece once, and keeps only digests."""

    def __init__(self) -> None:
        self._first: dict[bytes, str] = {}
        self._pairs: list[tuple[str, str]] = []

    def add(self, site: Site, piece: Piece, lora: Lora) -> None:
        """One adapter that all of a layer's experts share is no repeat."""
        whole = lora.expand(lora.experts)
        a, b = contiguous(whole.a), contiguous(whole.b)
        digests = {expert: _digest(a[expert], b[expert]) for expert in range(lora.experts) if b[expert].any()}
        is_shared = len(digests) == site.batch and len(set(digests.values())) == 1
        if is_shared or lora.experts == 1:
            named = [(piece.name, digest) for digest in set(digests.values())]
        else:
            named = [(f"expert {expert} of {piece.name}", digest) for expert, digest in digests.items()]
        for name, digest in named:
            if digest in self._first:
                self._pairs.append((self._first[digest], name))
            self._first.setdefault(digest, name)

    def notes(self) -> list[str]:
        """At most one."""
        more = f", and {len(self._pairs) - 1} more are repeats" if len(self._pairs) > 1 else ""
        return [
            f"{first} and {second} have identical factors{more}: was one rank's share copied over another's?"
            for first, second in self._pairs[:1]
        ]


def _digest(*factors: torch.Tensor) -> bytes:
    digest = hashlib.sha1(usedforsecurity=False)
    for factor in factors:
        digest.update(bytes_of(factor))
    return digest.digest()
