"""What an adapter is, and how we know."""

import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Unpack

from ..common.messages import listing, number_runs
from ..conversion.options import ReadOptions, pick
from ..conversion.public import public
from ..sources.opening import AdapterLike, open_one
from ..storage.places import local_path
from ..storage.tasks import Progress
from .display import Shown, as_html, heatmap_svg, save_heatmap, spectrum_svg, zero_report
from .measures import Spectrum, UpdateSizes, spectra, update_sizes

_RANKS_TITLE = "share of the update's norm that each rank keeps:"


@dataclass(frozen=True)
class Inspection(Shown):
    """What `inspect` found. The fields up to `notes` are those of `Adapter.describe`.

    Attributes:
        format: The format that it was read from.
        family: Its base's model type.
        base_model: The base that it names.
        parameters: How many its pairs have.
        layout: For each question of layout, its `value` and the `evidence`.
        modules: Each kind, with its `name`, `rank`, `scale`, `dtype`, `experts` and `layers`.
        other: What it has besides pairs, by `name` and `kind`.
        notes: What reading it found worth saying.
        spectrum: If asked for: for each kind of module, its `name`, and at each rank the share `kept` and the `error`.
        sizes: If asked for: the update's norm, in `rows` for the layers and in `columns` along an `axis`.
    """

    format: str
    family: str
    base_model: str | None
    parameters: int
    layout: Mapping[str, Mapping[str, str]]
    modules: Sequence[Mapping[str, Any]]
    other: Sequence[Mapping[str, str]]
    notes: tuple[str, ...]
    spectrum: Sequence[Spectrum] | None = None
    sizes: UpdateSizes | None = None

    def summary(self) -> Iterator[str]:
        """The adapter, how its layout is known, a line for each kind of module, and any spectrum."""
        yield f"{self.format} adapter for {self.family}, {self.parameters:,} parameters"
        for question, answer in self.layout.items():
            yield f"{question}: {answer['value']} ({answer['evidence']})"
        width = max(len(module["name"]) for module in self.modules)
        for module in self.modules:
            columns = [f"{module['name']:{width}}", f"rank {module['rank']}", f"scale {module['scale']:.4g}"]
            columns.append(module["dtype"])
            if module["layers"]:
                columns.append(f"layers {number_runs(module['layers'])}")
            if module["experts"]:
                columns.append(f"{module['experts']} experts")
            yield "  " + "  ".join(columns)
        for kind in dict.fromkeys(other["kind"] for other in self.other):
            yield f"also {kind}: {listing((other['name'] for other in self.other if other['kind'] == kind), 1)}"
        if self.spectrum:
            yield from _spectrum_table(self.spectrum)

    def _repr_html_(self) -> str:
        pictures = [spectrum_svg(self.spectrum)] if self.spectrum else []
        if self.sizes:
            pictures += [heatmap_svg(self.sizes), as_html(zero_report(self.sizes))]
        return "\n".join([super()._repr_html_(), *pictures])


@public
def inspect(
    adapter: AdapterLike,
    *,
    plot: bool = False,
    image: str | os.PathLike[str] | None = None,
    spectrum: bool = False,
    progress: Progress | None = None,
    **options: Unpack[ReadOptions],
) -> Inspection:
    """Say what an adapter is, and how we know. By default that reads headers alone. A notebook draws the result.

    Args:
        adapter: A folder, a weights file in one, a hub id, a PeftModel or an open adapter.
        plot: Measure the update's size by layer and expert, for a heat map.
        image: Do that, and draw it into this PNG file.
        spectrum: Measure how much each rank would keep.
        progress: Called with the sites done and the sites in all, for each of those.
        **options: Those of `ReadOptions`.

    >>> found = lora_bridge.inspect("adapter", plot=True, spectrum=True)
    >>> found.family, found.sizes.axis, found.spectrum[0].kept[-1]
    ('qwen3_moe', 'expert', 1.0)
    """
    opened = open_one(adapter, pick(ReadOptions, options))
    sizes = update_sizes(opened, progress) if plot or image else None
    if sizes and image:
        save_heatmap(sizes, local_path(image))
    facts: dict[str, Any] = opened.describe() | {"notes": tuple(opened.notes)}
    return Inspection(**facts, spectrum=spectra(opened, progress) if spectrum else None, sizes=sizes)


def _spectrum_table(spectra: Sequence[Spectrum]) -> Iterator[str]:
    """A row for each kind of module, and a column for each power of two and for the highest rank."""
    highest, width = max(len(kind.kept) for kind in spectra), max(len(kind.name) for kind in spectra)
    ranks = sorted({highest, *(2**power for power in range(highest.bit_length()))})
    yield _RANKS_TITLE
    yield f"  {'':{width}}" + "".join(f"{rank:8}" for rank in ranks)
    for kind in spectra:
        yield f"  {kind.name:{width}}" + "".join(f"{kind.kept[:rank][-1]:8.1%}" for rank in ranks)
