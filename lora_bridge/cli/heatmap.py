"""The update's size by layer and expert, in the terminal or as an image. A zero has a colour that nothing else has."""

from pathlib import Path

from ..common.text import listing
from ..errors import LoraBridgeError, explain_os_errors
from ..operations.sizes import UpdateSizes
from .terminal import runs

Colour = tuple[int, int, int]

_RAMP: tuple[Colour, ...] = ((24, 34, 84), (34, 108, 148), (82, 186, 140), (246, 236, 122))
_ZERO: Colour = (236, 40, 70)
_ABSENT: Colour = (225, 225, 225)
_SHADES = "▁▂▃▄▅▆▇█"


def _top(sizes: UpdateSizes) -> float:
    return max(value or 0.0 for row in sizes.rows for value in row) or 1.0


def _colour(value: float | None, top: float) -> Colour:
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
            gap = runs(zeros) if sizes.axis == "expert" else listing(sizes.columns[column] for column in zeros)
            layers_by_gap.setdefault(gap, []).append(layer)
    lines = [f"no update: {sizes.axis} {gap} in layer {runs(layers)}" for gap, layers in layers_by_gap.items()]
    return lines if len(lines) <= 10 else [*lines[:10], f"no update: {len(lines) - 10} more such groups"]


def print_heatmap(sizes: UpdateSizes) -> None:
    """Print the sizes as a grid, as wide as the terminal allows."""
    from rich.console import Console
    from rich.text import Text

    console, top, count = Console(highlight=False), _top(sizes), len(sizes.columns)
    room = max(console.width - 6, 8)
    together = 1 << max((count - 1) // room, 0).bit_length()
    wide = min(max(room // count, 1), 4)
    console.print(Text(f"norm of the update by layer and {sizes.axis}: {_SHADES} up to {top:.3g}, x for zero"))
    if together > 1:
        console.print(Text(f"each cell shows the smallest of {together} experts"))
    if sizes.axis == "expert":
        every = -(-8 // wide)
        ticks = "".join(str(column).ljust(every * wide) for column in range(0, count, every * together))
        console.print(Text(f"     {ticks}".rstrip()), crop=True, no_wrap=True)
    else:
        console.print(Text(f"columns: {', '.join(sizes.columns)}"))
    for layer, row in enumerate(sizes.rows):
        line = Text(f"{layer:4} ")
        for start in range(0, count, together):
            value = min((v for v in row[start : start + together] if v is not None), default=None)
            mark = " " if value is None else _SHADES[min(int(value / top * 8), 7)] if value else "x"
            colour = "rgb({},{},{})".format(*_colour(value, top))
            line.append(mark * wide, style=f"{colour} reverse" if value == 0 else colour)
        console.print(line)


@explain_os_errors
def save_heatmap(sizes: UpdateSizes, path: Path) -> None:
    """Draw the sizes into a PNG file."""
    try:
        from PIL import Image, ImageDraw, ImageFont
    except ImportError:
        raise LoraBridgeError("an image needs Pillow", "Install it: pip install pillow") from None
    if path.suffix.lower() != ".png":
        raise LoraBridgeError(f"{path} is not a .png file")
    count, layers, top = len(sizes.columns), len(sizes.rows), _top(sizes)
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
            draw.rectangle((x, y, x + wide - 1, y + high - 1), _colour(value, top))
    label(left, 22, f"Norm of the update, by layer (down) and {sizes.axis} (across)", "lm")
    for layer in range(0, layers, -(-24 // high)):
        label(left - 8, upper + (layer + 0.5) * high, layer, "rm")
    for column in range(0, count, 1 << (47 // wide).bit_length()):
        text = sizes.columns[column].replace("+", "\n")
        draw.multiline_text((left + (column + 0.5) * wide, lower + 6), text, "black", font, "ma", spacing=0)
    for step in range(180):
        draw.line((right + 20, upper + step, right + 40, upper + step), _colour(top * (1 - step / 180), top))
    label(right + 46, upper + 6, f"{top:.3g}", "lm")
    label(right + 46, upper + 174, "above 0", "lm")
    for offset, colour, text in ((192, _ZERO, "zero"), (216, _ABSENT, "none here")):
        draw.rectangle((right + 20, upper + offset, right + 40, upper + offset + 16), colour)
        label(right + 46, upper + offset + 8, text, "lm")
    image.save(path)
