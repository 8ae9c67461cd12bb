"""Results as people see them: lines of text, a heat map and a spectrum. A zero has a colour that nothing else has."""

import html
import math
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from pathlib import Path

from ..common.errors import UsageError, explain_os_errors
from ..common.messages import listing, number_runs, printable
from .measures import Spectrum, UpdateSizes


class Shown(ABC):
    """A result that a notebook shows as the command prints it, with its findings and its notes."""

    @abstractmethod
    def summary(self) -> Iterable[str]:
        """The lines that the command prints."""

    def __str__(self) -> str:
        return "\n".join(printable(line, whole=True) for line in self.summary())

    def _repr_html_(self) -> str:
        findings = (line for finding in getattr(self, "findings", ()) for line in f"error: {finding}".split("\n"))
        return as_html([*findings, *self.summary(), *(f"note: {note}" for note in getattr(self, "notes", ()))])


def as_html(lines: Iterable[str]) -> str:
    """Plain text. Names come from files, so none may become markup."""
    return "<pre>{}</pre>".format("\n".join(html.escape(printable(line, whole=True)) for line in lines))


Colour = tuple[int, int, int]

_RAMP: tuple[Colour, ...] = ((24, 34, 84), (34, 108, 148), (82, 186, 140), (246, 236, 122))
_ZERO: Colour = (236, 40, 70)
_ABSENT: Colour = (225, 225, 225)
_SVG_WIDTH = 720


def largest_size(sizes: UpdateSizes) -> float:
    """What the colours are scaled to."""
    return max(value or 0.0 for row in sizes.rows for value in row) or 1.0


def size_colour(value: float | None, top: float) -> Colour:
    """That of one cell."""
    if not value:
        return _ABSENT if value is None else _ZERO
    position = min(value / top, 1.0) * (len(_RAMP) - 1)
    step = min(int(position), len(_RAMP) - 2)
    red, green, blue = (
        round(a + (b - a) * (position - step)) for a, b in zip(_RAMP[step], _RAMP[step + 1], strict=True)
    )
    return red, green, blue


def zero_report(sizes: UpdateSizes) -> list[str]:
    """Lines that name the experts or modules with no update."""
    layers_by_gap: dict[str, list[int]] = {}
    for layer, row in enumerate(sizes.rows):
        if zeros := [column for column, value in enumerate(row) if value == 0]:
            gap = number_runs(zeros) if sizes.axis == "expert" else listing(sizes.columns[column] for column in zeros)
            layers_by_gap.setdefault(gap, []).append(layer)
    lines = [f"no update: {sizes.axis} {gap} in layer {number_runs(layers)}" for gap, layers in layers_by_gap.items()]
    return lines if len(lines) <= 10 else [*lines[:10], f"no update: {len(lines) - 10} more such groups"]


@explain_os_errors
def save_heatmap(sizes: UpdateSizes, path: Path) -> None:
    """Draw the sizes into a PNG file."""
    try:
        from PIL import Image, ImageDraw, ImageFont
    except ImportError:
        raise UsageError("an image needs Pillow", "Install it: pip install pillow") from None
    if path.suffix.lower() != ".png":
        raise UsageError(f"{path} is not a .png file")
    count, layers, top = len(sizes.columns), len(sizes.rows), largest_size(sizes)
    wide, high = max(1024 // count, 2), min(max(560 // layers, 6), 40)
    left, upper = 64, 44
    right, lower = left + count * wide, upper + layers * high
    image = Image.new("RGB", (right + 130, max(lower, upper + 240) + 56), "white")
    draw, font = ImageDraw.Draw(image), ImageFont.load_default(14)

    def label(x: float, y: float, text: object, anchor: str) -> None:
        draw.text((x, y), str(text), fill="black", font=font, anchor=anchor)

    for layer, row in enumerate(sizes.rows):
        for column, value in enumerate(row):
            x, y = left + column * wide, upper + layer * high
            draw.rectangle((x, y, x + wide - 1, y + high - 1), size_colour(value, top))
    label(left, 22, f"Norm of the update, by layer (down) and {sizes.axis} (across)", "lm")
    for layer in range(0, layers, -(-24 // high)):
        label(left - 8, upper + (layer + 0.5) * high, layer, "rm")
    for column in range(0, count, 1 << (47 // wide).bit_length()):
        text = sizes.columns[column].replace("+", "\n")
        draw.multiline_text((left + (column + 0.5) * wide, lower + 6), text, "black", font, "ma", spacing=0)
    for step in range(180):
        draw.line((right + 20, upper + step, right + 40, upper + step), size_colour(top * (1 - step / 180), top))
    label(right + 46, upper + 6, f"{top:.3g}", "lm")
    label(right + 46, upper + 174, "above 0", "lm")
    for offset, colour, text in ((192, _ZERO, "zero"), (216, _ABSENT, "none here")):
        draw.rectangle((right + 20, upper + offset, right + 40, upper + offset + 16), colour)
        label(right + 46, upper + offset + 8, text, "lm")
    image.save(path)


def heatmap_svg(sizes: UpdateSizes) -> str:
    """The same picture for a notebook. Pointing at a cell shows its value."""
    count, layers, top = len(sizes.columns), len(sizes.rows), largest_size(sizes)
    wide, high = min(_SVG_WIDTH / count, 110), min(max(400 / layers, 6), 28)
    shapes = [_svg_text(0, 14, f"Norm of the update, by layer (down) and {sizes.axis} (across), up to {top:.3g}")]
    for layer, row in enumerate(sizes.rows):
        for column, value in enumerate(row):
            label = html.escape(f"layer {layer}, {sizes.axis} {sizes.columns[column]}: {value or 0:.3g}")
            shapes.append(
                f'<rect x="{30 + column * wide:.1f}" y="{24 + layer * high:.1f}" width="{wide:.1f}" '
                f'height="{high:.1f}" fill="rgb{size_colour(value, top)}"><title>{label}</title></rect>'
            )
    shapes += [_svg_text(0, 28 + (n + 0.5) * high, n) for n in range(0, layers, math.ceil(16 / high))]
    for column in range(0, count, math.ceil(32 / wide)):
        shapes.append(_svg_text(30 + column * wide, 38 + layers * high, sizes.columns[column][:16]))
    return _svg(shapes, 46 + layers * high)


def spectrum_svg(spectra: Sequence[Spectrum]) -> str:
    """A curve for each kind of module: the share of its update's norm that each rank keeps."""
    highest, width, height = max(len(kind.kept) for kind in spectra), _SVG_WIDTH - 240, 200
    shapes = [
        _svg_text(0, 14, f"Share of the update's norm that is kept, from rank 0 to {highest}"),
        f'<rect x="40" y="24" width="{width}" height="{height}" fill="none" stroke="gray"/>',
        _svg_text(0, 32, "100%"),
        _svg_text(0, 24 + height, "0%"),
    ]
    for number, kind in enumerate(spectra):
        colour = f"hsl({360 * number // len(spectra)}, 70%, 45%)"
        points = (f"{40 + width * r / highest:.1f},{24 + height * (1 - s):.1f}" for r, s in enumerate([0, *kind.kept]))
        shapes.append(f'<polyline points="{" ".join(points)}" fill="none" stroke="{colour}" stroke-width="2"/>')
        shapes.append(_svg_text(width + 52, 36 + 16 * number, kind.name, colour))
    return _svg(shapes, 32 + max(height, 16 * len(spectra)))


def _svg(shapes: Iterable[str], height: float) -> str:
    size = f'width="{_SVG_WIDTH + 40}" height="{height:.0f}"'
    return f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-size="12" display="block">{"".join(shapes)}</svg>'


def _svg_text(x: float, y: float, text: object, colour: str = "currentColor") -> str:
    return f'<text x="{x:.1f}" y="{y:.1f}" fill="{colour}">{html.escape(printable(text))}</text>'
