"""Reading fused experts. Their keys name neither the parameter nor the layout, so both are settled from evidence."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from ...adapter import Piece
from ...algebra.lora import Lora
from ...base import dtypes
from ...spec import Site
from ...storage.tensors import Tensors
from ..options import CHOICES, flag
from ..reading import WRONG_MODEL, Reading, finite
from .keys import Pair, in_model
from .packing import orient, orientation_of, unpack_a, unpack_b
from .settings import Settings, parse_version

_UNSLOTH_PACKINGS = {"rank_major": "rank-major", "grouped_by_expert": "by-expert"}


@dataclass(frozen=True)
class _Match:
    a: str
    b: str
    module: str
    site: Site
    rank: int
    scale: float
    orientations: frozenset[str]  # those that the shapes allow


def read_fused(
    reading: Reading,
    tensors: Tensors,
    settings: Settings,
    marker: Mapping[str, Any],
    pairs: Sequence[tuple[Pair, Sequence[Site]]],
) -> None:
    """`pairs` come with the expert sites of their layer."""
    matches = [match for pair, sites in pairs if (match := _match(reading, tensors, settings, pair, sites))]
    if not matches:
        return
    _check_nesting(reading, matches)
    orientation = _settle_orientation(reading, settings, marker, matches)
    packing = _settle_packing(reading, settings, marker, matches)
    for match in matches:
        dtype = reading.dtype_of({key: tensors.infos[key].dtype for key in (match.a, match.b)})
        if orientation and packing and dtype:
            reading.add(match.site, _piece(tensors, match, orientation, packing == "by-expert", dtype))


def _piece(tensors: Tensors, match: _Match, orientation: str, by_expert: bool, dtype: str) -> Piece:
    rank = match.rank

    def load(experts: range) -> Lora:
        a = finite(tensors.read(match.a, range(experts.start * rank, experts.stop * rank)), [match.a])
        b = tensors.read(match.b)  # experts are interleaved in it, so none can be read alone
        own = unpack_b(b, rank, by_expert)[experts.start : experts.stop]
        finite(b if len(experts) > 1 else own, [match.b])
        return Lora(*orient(unpack_a(a, rank), own, orientation), match.scale).to(dtypes.to_torch(dtype))

    (layout,) = match.site.modules.values()
    return Piece(match.module, layout, rank, match.scale, dtype, load, "fused", match.a)


def _match(reading: Reading, tensors: Tensors, settings: Settings, pair: Pair, sites: Sequence[Site]) -> _Match | None:
    """Find the parameter by its shapes: no shape fits both gate_up_proj and down_proj, in either orientation."""
    a_key, b_key = pair.a[None], pair.b[None]
    a, b = tensors.infos[a_key].shape, tensors.infos[b_key].shape
    parent = in_model(pair.module).removesuffix(".base_layer")
    options = []
    for site in sites:
        (leaf,) = site.modules
        rank, scale = settings.rank_and_scale(f"{parent}.{leaf}")
        packed, ends = site.experts * rank, (site.inputs, site.fused.rows)
        expected = {"standard": ends, "transposed": ends[::-1]}
        fitting = frozenset(name for name, sizes in expected.items() if a[1:] + b[:1] == sizes and len(b) == 2)
        if fitting and a[0] == b[1] == packed:
            listed = {name.rpartition(".")[2] for name in settings.parameters}
            if leaf not in listed and any(name in listed for other in sites for name in other.modules):
                problem = f"{a_key} has the shape of {leaf}, which target_parameters does not name"
                reading.findings.add("unlisted", problem, WRONG_MODEL)
            return _Match(a_key, b_key, pair.module, site, rank, scale, fitting)
        if fitting:
            reading.findings.add(
                "fused rank",
                f"{a_key} has shape {list(a)} and its B {list(b)}, but the config's rank {rank} and the model's "
                f"{site.experts} experts need {packed} rows in A and columns in B",
                "Check r and rank_pattern in adapter_config.json, and --model.",
            )
            return None
        options.append(
            f"{leaf} at rank {rank}: "
            + " or ".join(f"{[packed, n]} and {[m, packed]} ({name})" for name, (n, m) in expected.items())
        )
    reading.findings.add(
        "fused shape",
        f"{a_key} has shape {list(a)} and its B {list(b)}, which fit neither orientation of this model",
        *(f"expected for {option}" for option in options),
        f"The model has {sites[0].experts} experts, hidden size {sites[0].inputs}, expert width {sites[1].inputs}.",
        WRONG_MODEL,
    )
    return None


def _check_nesting(reading: Reading, matches: Sequence[_Match]) -> None:
    modules = {match.module for match in matches}
    for match in matches:
        if match.module.endswith(".base_layer"):
            reading.evidence["nesting"] = (f"base_layer is {next(iter(match.site.modules))}", "proved by the shapes")
            outer = match.module.removesuffix(".base_layer")
            if outer not in modules and not reading.findings.all():
                advice = "PEFT writes base_layer only beneath another wrapper, so tensors are missing. Save it again."
                reading.findings.add("nesting", f"{match.a} is there, but {outer}.lora_A is not", advice)


def _stated(reading: Reading, keyword: str, marked: Any, marker_name: str) -> tuple[str, str] | None:
    answer = reading.stated(keyword, marked, marker_name)
    if answer and answer[0] not in CHOICES[keyword]:
        problem = f"{marker_name} gives the unknown {keyword} {marked!r}"
        reading.findings.add(keyword, problem, f"State it with {flag(keyword)}.")
    return (str(answer[0]), answer[1]) if answer else None


def _settle_orientation(
    reading: Reading, settings: Settings, marker: Mapping[str, Any], matches: Sequence[_Match]
) -> str | None:
    proofs = {next(iter(match.orientations)): match.a for match in matches[::-1] if len(match.orientations) == 1}
    stamp = settings.fields.get("peft_version")
    version = parse_version(stamp)
    stamped = orientation_of(version, reading.spec.storage) if version else None
    stated = _stated(reading, "orientation", marker.get("orientation"), "the lora_bridge marker")
    if len(proofs) > 1:
        problem = f"the file mixes orientations: {proofs['standard']} is standard, {proofs['transposed']} transposed"
        reading.findings.add("orientation", problem, "A tool transposed only some tensors. Go back to its input.")
        return None
    proved, witness = next(iter(proofs.items()), (None, None))
    if stated and proved and stated[0] != proved:
        problem = f"the orientation {stated[0]} is {stated[1]}, but the shape of {witness} proves {proved}"
        reading.findings.add("orientation", problem, "Drop the flag, or check --model.")
        return None
    if stated:
        answer = stated
    elif proved:
        against = f", against the stamp {stamp}" if stamped not in (None, proved) else ""
        answer = proved, f"proved by the shape of {witness}{against}"
    elif stamped:
        answer = stamped, f"taken from the stamp {stamp} on transformers 5: every shape is square"
        reading.notes.append(f"the orientation {stamped} is {answer[1]}. If that is not so, pass --orientation")
    else:
        reading.findings.add(
            "orientation",
            f"nothing settles the orientation of {matches[0].a}: it is square, and the config has no peft_version",
            f"Pass --orientation. PEFT 0.17 wrote no version, and on this family wrote "
            f"{orientation_of((0, 17, 0), reading.spec.storage, transformers=4)}.",
        )
        return None
    reading.evidence["orientation"] = answer
    return answer[0]


def _settle_packing(
    reading: Reading, settings: Settings, marker: Mapping[str, Any], matches: Sequence[_Match]
) -> str | None:
    def table(holder: Mapping[str, Any], key: str) -> Mapping[str, Any]:
        value = holder.get(key)
        return value if isinstance(value, dict) else {}

    auto_mapping = table(settings.fields, "auto_mapping")
    places = [settings.fields, auto_mapping]
    places += [table(place, "unsloth_fused_expert_lora") for place in places]
    said = sorted({str(place["lora_B_layout"]) for place in places if place.get("lora_B_layout") is not None})
    if "packing" in marker or not said:
        answer = _stated(reading, "packing", marker.get("packing"), "the lora_bridge marker")
    else:
        answer = _stated(reading, "packing", _UNSLOTH_PACKINGS.get(" and ".join(said), said), "Unsloth's lora_B_layout")
    if not answer and auto_mapping.get("unsloth_fixed") and any(match.rank > 1 for match in matches):
        reading.findings.add(
            "packing",
            f"nothing settles how {matches[0].b} is packed: Unsloth saved it with no lora_B_layout",
            "Pass --packing by-expert if Unsloth's own expert kernels trained it (February 2026 to unsloth_zoo "
            "2026.9.5), or --packing rank-major if PEFT's did. The shapes are the same.",
        )
        return None
    reading.evidence["packing"] = answer or ("rank-major", "PEFT's own, and no other writer left a mark")
    return reading.evidence["packing"][0]
