"""An adapter of one part of a model, such as Qwen-Omni's thinker. PEFT names modules from the part that it wrapped."""

from collections.abc import Sequence
from dataclasses import replace

from ..architectures.spec import ModelSpec
from ..common.errors import FindingKind
from ..common.messages import listing
from ..conversion.reading import Reading
from ..storage.tensors import Tensors
from .names import INNER, PREFIX, Pair
from .settings import PeftSettings


def find_wrapped_part(reading: Reading, tensors: Tensors, settings: PeftSettings, pairs: Sequence[Pair]) -> None:
    """If no pair names a module of the whole model, read the names within the one part whose shapes they all fit."""
    whole = reading.spec
    if not pairs or whole.source == "family" or any(_is_named(whole, pair) for pair in pairs):
        return
    parts = sorted({whole.names.name(site, site.leaf).partition(".")[0] for site in whole.sites})
    specs = {part: replace(whole, prefixes=whole.prefixes._replace(part=f"{part}.")) for part in parts}
    fitting = [part for part, spec in specs.items() if all(_fits(spec, tensors, pair) for pair in pairs)]
    if len(fitting) > 1:
        reading.findings.add(
            FindingKind.PATH,
            f"the adapter was trained on a part of the model, and its shapes fit {listing(fitting)} alike",
            f"Put that part's name after {PREFIX} in every key, as in {PREFIX}{fitting[0]}.",
        )
    elif fitting:
        reading.spec, settings.part = specs[fitting[0]], f"{fitting[0]}."
        reading.note(f"the adapter was trained on the model's {fitting[0]} alone. What is written is for the whole")


def _is_named(spec: ModelSpec, pair: Pair) -> bool:
    return bool(spec.names.parse(pair.module) or spec.names.experts_under(pair.module.removesuffix(INNER)))


def _fits(spec: ModelSpec, tensors: Tensors, pair: Pair) -> bool:
    """Fused experts have several layouts, so their shapes are left to their reader."""
    module = spec.names.parse(pair.module)
    if module is None or module.site.experts or not (None in pair.a and None in pair.b):
        return _is_named(spec, pair)
    a, b = (tensors.infos[keys[None]].shape for keys in (pair.a, pair.b))
    return (a, b) == module.site.factor_shapes(module.rows.rows, a[0] if a else 0)
