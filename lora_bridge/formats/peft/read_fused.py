"""Reading fused experts. Their keys name neither the parameter nor the layout, so both are settled from evidence."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from ...adapter import Piece
from ...adapter.adapter import Evidence, ExpertPacking, Orientation
from ...algebra.layout import Layout
from ...algebra.lora import Lora
from ...common.spelling import option
from ...common.versions import parse_version
from ...conversion.reading import Reading, finite
from ...errors import FindingKind, wrong_model
from ...models.site import Role, Site
from ...storage.tensors import Tensors, factors
from .fused_evidence import settle_orientation, settle_packing
from .fused_layout import orient, orientation_of, unpack_a, unpack_b
from .names import INNER, Pair, in_model
from .settings import PeftSettings

# From the row order that transformers gives a module to the one that its B has in this source.
StoredRows = Callable[[Site, Layout, Pair], Layout]


@dataclass(frozen=True)
class _FusedPair:
    """A pair whose shapes fit one of the experts' parameters, in these `orientations`.

    With `three_axes`, it is Bridge's `stack_3d_moe` export: PEFT's two matrices before they are flattened.
    """

    a: str
    b: str
    module: str
    site: Site
    rank: int
    scale: float
    orientations: list[Orientation]
    three_axes: bool


def read_fused(
    reading: Reading,
    tensors: Tensors,
    settings: PeftSettings,
    stored_rows: StoredRows,
    marker: Mapping[str, Any],
    pairs: Sequence[tuple[Pair, Sequence[Site]]],
) -> None:
    """Add the pairs of fused experts to the reading. Each comes with the expert sites of its layer."""
    fused = [found for pair, sites in pairs if (found := _identify(reading, tensors, settings, pair, sites))]
    if not fused:
        return
    _check_nesting(reading, fused)
    orientation = settle_orientation(reading, settings, marker, {pair.a: pair.orientations for pair in fused})
    if orientation and any(len(pair.site.outputs.parts) == 1 for pair in fused if pair.site.role is Role.EXPERTS_IN):
        _require_as_stamped(reading, settings, marker, orientation, fused[0].a)
    packing = settle_packing(reading, settings, marker, {pair.b: pair.rank for pair in fused})
    for pair in fused:
        dtype = reading.dtype_of({key: tensors.infos[key].dtype for key in (pair.a, pair.b)})
        rows = pair.site.modules[pair.site.leaf]
        if pair.three_axes:  # PEFT did not write it, so its rows may still be in Megatron's order
            reading.stored.expert_keys = "fused in 3-D"
            rows = stored_rows(pair.site, rows, Pair(pair.module, {None: pair.a}, {None: pair.b}))
        if orientation and packing and dtype:
            reading.add(pair.site, _piece(tensors, pair, rows, orientation, packing, dtype))


def _require_as_stamped(
    reading: Reading, settings: PeftSettings, marker: Mapping[str, Any], orientation: Orientation, key: str
) -> None:
    """Experts with no gate, nested the other way round as Axolotl does, have the shapes of the other orientation."""
    version = parse_version(settings.fields.get("peft_version"))
    is_stated = reading.options.get("orientation") or marker.get("orientation")
    if not is_stated and orientation != (version and orientation_of(version, reading.spec.storage)):
        reading.findings.add(
            FindingKind.ORIENTATION,
            f"nothing settles {key}: it is {orientation}, or else the wrappers are not nested as PEFT nests them",
            f"If PEFT saved it, pass {option('orientation', orientation)}.",
        )


def _piece(
    tensors: Tensors, pair: _FusedPair, rows: Layout, orientation: Orientation, packing: ExpertPacking, dtype: str
) -> Piece:
    rank = pair.rank
    per_expert, packing = (1, "rank-major") if pair.three_axes else (rank, packing)

    def load(experts: range) -> Lora:
        a = finite(factors(tensors, [pair.a], range(experts.start * per_expert, experts.stop * per_expert)), [pair.a])
        b = factors(tensors, [pair.b])[0]  # experts are interleaved in it, so none can be read alone
        a, b = a.reshape(-1, a.shape[-1]), b.reshape(len(b), -1)
        own = unpack_b(b, rank, packing)[experts.start : experts.stop]
        finite(b if len(experts) > 1 else own, [pair.b])
        return Lora(*orient(unpack_a(a, rank), own, orientation), pair.scale).cast(dtype)

    return Piece(pair.module, rows, rank, pair.scale, dtype, load, "fused", pair.a)


def _identify(
    reading: Reading, tensors: Tensors, settings: PeftSettings, pair: Pair, sites: Sequence[Site]
) -> _FusedPair | None:
    """Find the parameter by its shapes. With a gate, none fits both of a layer's parameters, in either orientation."""
    a_key, b_key = pair.a[None], pair.b[None]
    a, b = tensors.infos[a_key].shape, tensors.infos[b_key].shape
    found = f"{a_key} has shape {list(a)} and its B {list(b)}"
    if three_axes := len(a) == len(b) == 3 and a[0] == b[2] == sites[0].experts:
        a, b = (a[0] * a[1], a[2]), (b[0], b[1] * b[2])
    parent, expectations = in_model(pair.module).removesuffix(INNER), []
    if len(sites) == 2 and (sites[0].inputs, sites[0].outputs.rows) == (sites[1].outputs.rows, sites[1].inputs):
        sites = _by_nesting(reading, settings, pair, sites)
        if not sites:
            return None
    for site in sites:
        rank, scale = settings.rank_and_scale(f"{parent}.{site.leaf}")
        packed, ends = site.experts * rank, (site.inputs, site.outputs.rows)
        spans: dict[Orientation, tuple[int, int]] = {"standard": ends, "transposed": ends[::-1]}
        if three_axes:
            del spans["transposed"]
        fitting = [name for name, span in spans.items() if len(a) == len(b) == 2 and (a[1], b[0]) == span]
        if fitting and a[0] == b[1] == packed:
            listed = {name.rpartition(".")[2] for name in settings.parameters}
            if site.leaf not in listed and any(other.leaf in listed for other in sites):
                problem = f"{a_key} has the shape of {site.leaf}, which target_parameters does not name"
                reading.findings.add(FindingKind.UNLISTED, problem, wrong_model())
            return _FusedPair(a_key, b_key, pair.module, site, rank, scale, fitting, three_axes)
        if fitting:
            reading.findings.add(
                FindingKind.FUSED_RANK,
                f"{found}, but the config's rank {rank} and the model's {site.experts} experts need {packed} rows in "
                "A and columns in B",
                "Check r and rank_pattern in adapter_config.json.",
                wrong_model(),
            )
            return None
        shapes = " or ".join(f"{[packed, n]} and {[m, packed]} ({name})" for name, (n, m) in spans.items())
        expectations.append(f"expected for {site.leaf} at rank {rank}: {shapes}")
    reading.findings.add(
        FindingKind.FUSED_SHAPE,
        f"{found}, which fit neither orientation of this model",
        *expectations,
        f"The model has {sites[0].experts} experts, hidden size {sites[0].inputs}, expert width {sites[-1].inputs}.",
        wrong_model(),
    )
    return None


def _by_nesting(reading: Reading, settings: PeftSettings, pair: Pair, sites: Sequence[Site]) -> list[Site]:
    """Without a gate, one parameter's factors fit the other transposed. So the config must tell which is which."""
    parent = in_model(pair.module).removesuffix(INNER)
    targeted = [site for site in sites if settings.targets_parameter(f"{parent}.{site.leaf}")]
    if len(targeted) == 2:
        return targeted[:1] if pair.module.endswith(INNER) else targeted[1:]
    if not targeted:
        problem = f"nothing settles which of the experts' parameters {pair.a[None]} adapts"
        reading.findings.add(FindingKind.ORIENTATION, problem, "Restore target_parameters in adapter_config.json.")
    return targeted


def _check_nesting(reading: Reading, fused: Sequence[_FusedPair]) -> None:
    modules = {pair.module for pair in fused}
    for pair in (pair for pair in fused if pair.module.endswith(INNER)):
        reading.stored.nesting_reversed |= pair.site.role is Role.EXPERTS_OUT
        reading.evidence["nesting"] = Evidence(f"base_layer is {pair.site.leaf}", "proved by the shapes")
        outer = pair.module.removesuffix(INNER)
        if outer not in modules and not reading.findings.all():
            advice = "PEFT writes base_layer only beneath another wrapper, so tensors are missing. Save it again."
            reading.findings.add(FindingKind.NESTING, f"{pair.a} is there, but {outer}.lora_A is not", advice)
