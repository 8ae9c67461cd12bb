"""Rules that make sites of the weights under one parent module. A matrix that no rule knows is a site of one part."""

from __future__ import annotations

import re
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from ...algebra.layout import Layout
from ..site import Role, Site
from .inventory import Shape, Weight

_LATENT = {
    "q_proj": Role.LATENT_Q,
    "q_a_proj": Role.LATENT_Q_DOWN,
    "q_b_proj": Role.LATENT_Q_UP,
    "kv_a_proj_with_mqa": Role.LATENT_KV_DOWN,
    "kv_b_proj": Role.LATENT_KV_UP,
    "o_proj": Role.ATTENTION_OUT,
}
_INDEXER = {"wq_b": Role.INDEXER_Q, "wk": Role.INDEXER_K, "weights_proj": Role.INDEXER_WEIGHTS}
_AROUND_EXPERTS = {"fc1_latent_proj": Role.EXPERTS_LATENT_DOWN, "fc2_latent_proj": Role.EXPERTS_LATENT_UP}
_USUALLY_JOINED = ({"q_proj", "k_proj", "v_proj"}, {"gate_proj", "up_proj"})
_ROUTER = re.compile(r"(gate|router)(\.\w+)?")


@dataclass(frozen=True)
class Parent:
    """A module, and the weights right under it that no rule has taken yet.

    Attributes:
        name: Its full name.
        weights: By their last segment.
        heads: The model's attention heads, or 0.
        halved: The weights whose two halves a checkpoint holds apart.
        joined: The weights that a checkpoint holds in one tensor, by the first of them.
        blocks: For each module of the model that has experts under it, how many.
        shapes: Of every tensor of the model, by its full name.
    """

    name: str
    weights: dict[str, Weight]
    heads: int
    halved: Collection[str]
    joined: Mapping[str, Sequence[str]]
    blocks: Mapping[str, int]
    shapes: Mapping[str, Shape]

    def linears(self, *leaves: str) -> dict[str, Weight]:
        """Those of these names that are linear modules."""
        return {leaf: w for leaf in leaves if (w := self.weights.get(leaf)) and w.kind == "linear" and not w.transposed}


def sites_of(parent: Parent) -> Iterator[Site]:
    """Each site's path is the parent's full name."""
    for rule in _RULES:
        for site in list(rule(parent)):
            for leaf in site.modules:
                del parent.weights[leaf]
            yield site


def _alone(role: Role, weight: Weight, rows: Layout | None = None) -> Site:
    rows = rows or Layout.of(**{weight.leaf: weight.outputs})
    return Site(
        role,
        weight.parent,
        weight.inputs,
        rows.concatenated(),
        {weight.leaf: rows},
        experts=weight.experts,
        transposed=weight.transposed,
        kernel=weight.kernel,
    )


def _together(role: Role, weights: Mapping[str, Weight]) -> Site:
    """Modules that read one input. Each is a part, whose name is the module's without `_proj`."""
    sizes = {leaf.removesuffix("_proj"): weight.outputs for leaf, weight in weights.items()}
    modules = {leaf: Layout.of(**{part: size}) for leaf, (part, size) in zip(weights, sizes.items(), strict=True)}
    first = next(iter(weights.values()))
    return Site(role, first.parent, first.inputs, Layout.of(**sizes), modules)


def _read_one_input(weights: Mapping[str, Weight]) -> bool:
    return len({weight.inputs for weight in weights.values()}) == 1


def _experts(parent: Parent) -> Iterator[Site]:
    """Tinker calls the two matrices of experts that have no gate `w1` and `w2`."""
    weights = [weight for weight in parent.weights.values() if weight.experts]
    is_ungated = any(weight.gate == "none" for weight in weights)
    for weight in weights:
        if weight.gate is None:
            site = _alone(Role.EXPERTS_OUT, weight, Layout.of(down=weight.outputs))
            yield replace(site, aliases={"w2": site.outputs}) if is_ungated else site
        elif weight.gate == "none":
            site = _alone(Role.EXPERTS_IN, weight, Layout.of(up=weight.outputs))
            yield replace(site, aliases={"w1": site.outputs})
        else:
            width = weight.outputs // 2
            rows = Layout.of(gate=width, up=width).interleaved(width if weight.gate == "alternating" else 1)
            site = _alone(Role.EXPERTS_IN, weight, rows)
            yield replace(site, aliases=site.separate)


def _router(parent: Parent) -> Iterator[Site]:
    """It is beside the experts, or one module further down, and has a row for each."""
    for weight in (weight for weight in parent.weights.values() if weight.kind in ("linear", "parameter")):
        for block in (parent.name, parent.name.rpartition(".")[0]):
            has_a_row_each = 0 < parent.blocks.get(block, 0) <= weight.outputs
            if has_a_row_each and _ROUTER.fullmatch(weight.name.removeprefix(f"{block}.")):
                yield _alone(Role.ROUTER, weight, Layout.of(out=weight.outputs))


def _joined(parent: Parent) -> Iterator[Site]:
    """What is one tensor in a checkpoint must be one site. The rules below see to that for the usual ones."""
    for weight in parent.weights.values():
        together = parent.linears(*(name.rpartition(".")[2] for name in parent.joined.get(weight.name, ())))
        if len(together) > 1 and not any(together.keys() <= usual for usual in _USUALLY_JOINED):
            yield _together(Role.OTHER, together)


def _latent_attention(parent: Parent) -> Iterator[Site]:
    if len(parent.linears("kv_a_proj_with_mqa", "kv_b_proj")) == 2:
        for leaf, weight in parent.linears(*_LATENT).items():
            yield _alone(_LATENT[leaf], weight, Layout.of(out=weight.outputs))


def _named_sets(parent: Parent) -> Iterator[Site]:
    """Modules whose names, if all are there, leave no doubt of what they do."""
    for roles in (_INDEXER, _AROUND_EXPERTS):
        if len(weights := parent.linears(*roles)) == len(roles):
            yield from (_alone(roles[leaf], weight) for leaf, weight in weights.items())


def _mamba(parent: Parent) -> Iterator[Site]:
    """Mamba-2 projects to a gate z, to the x, B and C that it convolves, and to a time step for each head."""
    linears = parent.linears("in_proj", "out_proj")
    convolution, heads = (parent.shapes.get(f"{parent.name}.{name}", ()) for name in ("conv1d.weight", "A_log"))
    if len(linears) < 2 or not convolution or len(heads) != 1:
        return
    first, out = linears.values()
    state = (convolution[0] - out.inputs) // 2
    rows = Layout.of(z=out.inputs, x=out.inputs, B=state, C=state, dt=heads[0])
    if state > 0 and rows.rows == first.outputs:
        as_in_tinker = {"gate_proj": rows.only(["z"]), "x_proj": rows.only(["x"])}
        yield replace(_alone(Role.MAMBA_IN, first, rows), aliases=as_in_tinker)
        yield _alone(Role.MAMBA_OUT, out)


def _attention(parent: Parent) -> Iterator[Site]:
    """Where the sizes show anything but plain heads, such as a gate among the queries, the role is not known."""
    qkv, out = parent.linears("q_proj", "k_proj", "v_proj"), parent.linears("o_proj").get("o_proj")
    if "q_proj" not in qkv or not _read_one_input(qkv):
        return
    queries, *others = (weight.outputs for weight in qkv.values())
    size = queries // parent.heads if parent.heads and not queries % parent.heads else 0
    groups = others[0] // size if others and size else 1
    plain = size and groups and not parent.heads % groups and all(rows == groups * size for rows in others)
    if not (plain and out and out.inputs == queries):
        yield _together(Role.OTHER, qkv)
        return
    yield replace(_together(Role.QKV, qkv), groups=groups)
    yield _alone(Role.ATTENTION_OUT, out, Layout.of(out=out.outputs))


def _mlp(parent: Parent) -> Iterator[Site]:
    shared = parent.name.rpartition(".")[0] in parent.blocks
    roles = (Role.SHARED_EXPERT_IN, Role.SHARED_EXPERT_OUT) if shared else (Role.MLP_IN, Role.MLP_OUT)
    first, fused = parent.linears("gate_proj", "up_proj"), parent.linears("gate_up_proj").get("gate_up_proj")
    down = parent.linears("down_proj").get("down_proj")
    if down is None:
        return
    if "up_proj" in first and _read_one_input(first) and all(w.outputs == down.inputs for w in first.values()):
        yield _together(roles[0], first)
    elif fused and fused.outputs == 2 * down.inputs and fused.name in parent.halved:
        yield _alone(roles[0], fused, Layout.of(gate=down.inputs, up=down.inputs))
    elif not fused:
        return
    yield _alone(roles[1], down, Layout.of(down=down.outputs))


def _the_rest(parent: Parent) -> Iterator[Site]:
    for weight in parent.weights.values():
        if weight.kind != "parameter":  # nothing says which way round that is
            yield _alone(Role.OTHER_EMBEDDING if weight.kind == "embedding" else Role.OTHER, weight)


_RULES: tuple[Callable[[Parent], Iterator[Site]], ...] = (
    _experts,
    _router,
    _joined,
    _latent_attention,
    _named_sets,
    _mamba,
    _attention,
    _mlp,
    _the_rest,
)
