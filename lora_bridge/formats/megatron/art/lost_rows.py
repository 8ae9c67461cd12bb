"""ART 0.5.20 saves gpt-oss's experts wrongly, and no stamp tells which release saved a file.

It cuts the padding from B as if all gate rows came before all up rows, though by then they alternate. So rows from the
middle are lost, the later ones move up, and zeros from the padding end B. Those zeros give the fault away.
"""

from __future__ import annotations

from dataclasses import replace

from ....adapter import Adapter, Piece
from ....algebra.lora import Lora
from ....errors import LoraBridgeError
from ....models.site import Site
from .config import FORMAT_FIELD
from .handlers import Handler

FAULTY_RELEASE = (0, 5, 20)


def zeros_at_the_end(handler: Handler, site: Site) -> int:
    """How many rows of the site's B that release saves as zeros."""
    width = site.outputs.rows // 2
    return min(handler.padded(site.inputs, width)[1] - width, width) if site.alternates else 0


def guarded(adapter: Adapter, handler: Handler) -> Adapter:
    """The same adapter, but loading a B that shows the fault raises."""
    pieces = {site: [_guarded(handler, site, piece) for piece in own] for site, own in adapter.pieces.items()}
    return replace(adapter, pieces=pieces)


def _guarded(handler: Handler, site: Site, piece: Piece) -> Piece:
    zeros = zeros_at_the_end(handler, site) * piece.layout.rows // site.outputs.rows

    def load(experts: range) -> Lora:
        lora = piece.load(experts)
        if not lora.b[:, -zeros:].any() and lora.b.any():
            raise LoraBridgeError(
                f"the B of {piece.name} ends in {zeros} rows of zeros, as ART 0.5.20 saves it: that release loses "
                "some trained rows of gpt-oss's experts, and moves others",
                "Use a TrainerRank checkpoint, or train with ART 0.5.21 or later.",
                f"To take the file as it is, and as ART served it, remove {FORMAT_FIELD} from its config.",
            )
        return lora

    return replace(piece, read=load) if zeros else piece
