"""How PEFT packs the factors of fused experts into two matrices, and which way round each release holds them.

Standard: the stored A spans the input. Transposed: it spans the output, so each expert's A is Bᵀ and its B is Aᵀ.
"""

from __future__ import annotations

from einops import rearrange

from ...adapter.adapter import ExpertPacking, Orientation
from ...common.arrays import Array
from ...common.versions import Version
from ...models.spec import ExpertStorage

CURRENT_VERSION = (0, 19, 1)  # the first release with today's orientation
CURRENT = ".".join(map(str, CURRENT_VERSION))

_PACKED_B = {"rank-major": "n (rank expert)", "by-expert": "n (expert rank)"}  # PEFT's own, and Unsloth's


def unpack_a(stored: Array, rank: int) -> Array:
    """A view with an axis of experts. Unlike in B, the expert is the slower index."""
    return rearrange(stored, "(expert rank) n -> expert rank n", rank=rank)


def unpack_b(stored: Array, rank: int, packing: ExpertPacking) -> Array:
    """A view with an axis of experts. Here are the two columns of each of three experts:

    >>> unpack_b(torch.arange(6)[None], 2, "rank-major")[:, 0].tolist()
    [[0, 3], [1, 4], [2, 5]]
    """
    return rearrange(stored, f"{_PACKED_B[packing]} -> expert n rank", rank=rank)


def pack_b(b: Array) -> Array:
    """A view whose row-major order is PEFT's. Joining its last two axes would copy it, and slowly."""
    return rearrange(b, "expert n rank -> n rank expert")


def orient(a: Array, b: Array, orientation: Orientation) -> tuple[Array, Array]:
    """Between unpacked stored factors and true ones, in either direction."""
    return (a, b) if orientation == "standard" else (b.swapaxes(1, 2), a.swapaxes(1, 2))


def orientation_of(peft: Version, storage: ExpertStorage, transformers: int = 5) -> Orientation:
    """What this PEFT reads and writes. It is standard where PEFT assumes the axes that the model really has."""
    flagged = storage.flagged and transformers == 5
    if peft < (0, 19, 0):
        assumes_in_out = True
    elif peft == (0, 19, 0):  # it read the flag the wrong way round
        assumes_in_out = not flagged
    else:
        assumes_in_out = flagged
    holds_in_out = storage.transposed if transformers == 5 else storage.hub_transposed
    return "standard" if assumes_in_out == holds_in_out else "transposed"
