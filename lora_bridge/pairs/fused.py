"""Fused experts: how PEFT packs their factors into two matrices, and reading those.

Standard: the stored A spans the input. Transposed: it spans the output, so each expert's A is Bᵀ and its B is Aᵀ. The
keys name neither the parameter nor the layout, so both are settled from evidence, once for a whole file.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from einops import rearrange

from ..adapter.adapter import Evidence, ExpertPacking, Orientation
from ..adapter.piece import Piece
from ..algebra.layout import Layout
from ..algebra.lora import Lora
from ..architectures.site import Role, Site
from ..architectures.spec import ExpertStorage
from ..common import limits
from ..common.arrays import Array
from ..common.errors import FindingKind, wrong_model
from ..common.messages import option
from ..common.versions import Version, installed_transformers, parse_version
from ..conversion import marker as markers
from ..conversion.reading import Reading, finite
from ..storage.documents import read_bounded
from ..storage.tensors import Tensors, factors
from .names import INNER, Pair, in_model
from .settings import PeftSettings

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
        selected = unpack_b(b, rank, packing)[experts.start : experts.stop]
        finite(b if len(experts) > 1 else selected, [pair.b])
        return Lora(*orient(unpack_a(a, rank), selected, orientation), pair.scale).cast(dtype)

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


_SINCE_5 = ("gemma4", "qwen3_5")
_MODEL_CARD = "README.md"
_TRANSFORMERS_IN_A_CARD = re.compile(rb"^- Transformers:? ([45])\.\d", re.MULTILINE)  # as Trainer and TRL list it
_UNSLOTH_PACKINGS = {"rank_major": "rank-major", "grouped_by_expert": "by-expert"}


def settle_orientation(
    reading: Reading, settings: PeftSettings, marker: Mapping[str, Any], allowed: Mapping[str, Sequence[Orientation]]
) -> Orientation | None:
    """The file's orientation, or None and a finding. `allowed` has those that the shape of each A fits."""
    witnesses: dict[Orientation, str] = {}
    for key, orientations in allowed.items():
        if len(orientations) == 1:
            witnesses.setdefault(orientations[0], key)
    stamp = settings.fields.get("peft_version")
    version = parse_version(stamp)
    stamped = orientation_of(version, reading.spec.storage) if version else None
    stated = reading.stated_choice(FindingKind.ORIENTATION, "orientation", marker.get("orientation"), markers.NAME)
    if len(witnesses) > 1:
        reading.findings.add(
            FindingKind.ORIENTATION,
            f"the file mixes orientations: {witnesses['standard']} is standard, {witnesses['transposed']} transposed",
            "A tool transposed only some tensors. Go back to its input.",
        )
        return None
    proved = next(iter(witnesses), None)
    if stated and proved and stated.value != proved:
        problem = f"the orientation {stated.value} is {stated}, but the shape of {witnesses[proved]} proves {proved}"
        reading.findings.add(FindingKind.ORIENTATION, problem, f"Do not state it, or check {option('model')}.")
        return None
    orientation: Orientation
    if stated:
        orientation, why = stated.value, stated.evidence
    elif proved:
        against = "" if stamped in (None, proved) else f", against the stamp {stamp}"
        orientation, why = proved, f"proved by the shape of {witnesses[proved]}{against}"
    elif version:
        found = _by_writer(reading, version)
        if found is None:
            choices = (
                f"{option('orientation', orientation_of(version, reading.spec.storage, major))} if it was trained on "
                f"transformers {major}"
                for major in (5, 4)
            )
            reading.findings.add(
                FindingKind.ORIENTATION,
                f"nothing settles the orientation of {next(iter(allowed))}: it is square, and PEFT {stamp} turns it "
                "another way on each release of transformers",
                f"Pass {', or '.join(choices)}.",
            )
            return None
        orientation, why = found[0], f"every shape is square, and PEFT {stamp} writes that {found[1]}"
    else:
        oldest = orientation_of((0, 17, 0), reading.spec.storage, transformers=4)
        reading.findings.add(
            FindingKind.ORIENTATION,
            f"nothing settles the orientation of {next(iter(allowed))}: it is square, and the config has no "
            "peft_version",
            f"Pass {option('orientation')}. PEFT 0.17 wrote no version, and on this family wrote {oldest}.",
        )
        return None
    reading.stored.orientation, reading.evidence["orientation"] = orientation, Evidence(str(orientation), why)
    return orientation


def _by_writer(reading: Reading, peft: Version) -> tuple[Orientation, str] | None:
    """What this PEFT wrote, if that is the same on each transformers that it may have run on, and which those are."""
    storage, folder = reading.spec.storage, reading.origin.folder
    majors, why = [4, 5], "on transformers 4 and 5 alike"
    if reading.origin.live_config is not None:
        majors, why = [installed_transformers()], "on the installed transformers"
    elif storage.separate_in_v4 or reading.spec.source != "family" or reading.spec.family.startswith(_SINCE_5):
        majors, why = [5], "on transformers 5, the first to fuse these experts"
    elif folder and (folder / _MODEL_CARD).is_file():
        card = read_bounded(folder / _MODEL_CARD, limits.CONFIG_BYTES)
        if named := {int(major) for major in _TRANSFORMERS_IN_A_CARD.findall(card)}:
            majors, why = sorted(named), f"on transformers {min(named)}, which {_MODEL_CARD} names"
    found = {orientation_of(peft, storage, major) for major in majors}
    return (found.pop(), why) if len(found) == 1 else None


def settle_packing(
    reading: Reading, settings: PeftSettings, marker: Mapping[str, Any], ranks: Mapping[str, int]
) -> ExpertPacking | None:
    """The file's packing, which no shape tells, or None and a finding. `ranks` has the rank of each B."""
    auto_mapping = _table(settings.fields, "auto_mapping")
    places = [settings.fields, auto_mapping]
    places += [_table(place, "unsloth_fused_expert_lora") for place in places]
    said = sorted({str(place["lora_B_layout"]) for place in places if place.get("lora_B_layout") is not None})
    if "packing" in marker or not said:
        recorded, where = marker.get("packing"), markers.NAME
    else:
        recorded, where = _UNSLOTH_PACKINGS.get(said[0], said) if len(said) == 1 else said, "Unsloth's lora_B_layout"
    packing: ExpertPacking
    if stated := reading.stated_choice(FindingKind.PACKING, "packing", recorded, where):
        packing, why = stated.value, stated.evidence
    elif auto_mapping.get("unsloth_fixed") and max(ranks.values()) > 1:
        reading.findings.add(
            FindingKind.PACKING,
            f"nothing settles how {next(iter(ranks))} is packed: Unsloth saved it with no lora_B_layout",
            f"Pass {option('packing', 'by-expert')} if Unsloth's own expert kernels trained it (February 2026 to "
            f"unsloth_zoo 2026.9.5), or {option('packing', 'rank-major')} if PEFT's did. The shapes are the same.",
        )
        return None
    else:
        packing, why = "rank-major", "PEFT's own, and no other writer left a mark"
    reading.stored.packing, reading.evidence["packing"] = packing, Evidence(str(packing), why)
    return packing


def _table(holder: Mapping[str, Any], key: str) -> Mapping[str, Any]:
    value = holder.get(key)
    return value if isinstance(value, dict) else {}
