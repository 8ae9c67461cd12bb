"""A spec from an inventory: which sites are the language model's, in which layer, and how checkpoints hold each."""

from __future__ import annotations

import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from ...algebra.layout import Layout
from .. import towers
from ..config import Config
from ..names import Prefixes
from ..site import Role, Site, Stored
from ..spec import ExpertStorage, ModelSpec, SpecSource
from .inventory import CheckpointTensor, Inventory, RowRun, Weight
from .rules import Parent, sites_of

_IN_A_STACK = re.compile(r"(.*?)(?<![^.])(\d{1,9})\.")
_KEPT_IN_TOWERS = (Role.OTHER_EMBEDDING, Role.EXPERTS_IN, Role.EXPERTS_OUT, Role.ROUTER)  # PEFT's keys depend on these
_GATE_BESIDE_QUERIES = ("beam", "muse_glimmer", "muse_spark", "muse_spark_text")
CUT_MODULES = {"glm4": "mlp.gate_up_proj"}  # by model type
# In its remote code. Their rows are in the plain order, which a checkpoint does not show.
CHATGLM_MODULES = ("self_attention.query_key_value", "self_attention.dense", "mlp.dense_h_to_4h", "mlp.dense_4h_to_h")


def assemble(inventory: Inventory, document: Mapping[str, Any], source: SpecSource) -> ModelSpec:
    """`document` is the model's config."""
    body, stack = _language_model(inventory)
    weights, tensors = {weight.name: weight for weight in inventory.weights}, defaultdict(list)
    for tensor in inventory.checkpoint:
        tensors[tensor.runs[0].weight].append(tensor)
    sites = []
    for site in _in_model_order(inventory):
        names = [site.name(leaf) for leaf in site.modules]
        stored = dict(_stored(site, [tensor for name in names for tensor in tensors[name]]))
        site = replace(site, stored=stored, shares_weights=any(weights[name].shared for name in names))
        sites.append(_placed(site, inventory, body, stack))
    if document["model_type"] in _GATE_BESIDE_QUERIES:
        sites = _with_gates_joined(sites)
    if document["model_type"] in ("qwen3_vl", "qwen4_exp"):
        sites = _with_details(sites, towers.qwen(Config(document), deepstack=True))
    sites = [with_parts(site, document) for site in sites]
    experts = [weight for weight in inventory.weights if weight.experts]
    stacks = [tensor for weight in experts for tensor in tensors[weight.name]]
    transposed = any(weight.transposed for weight in experts)
    return ModelSpec(
        family=document["model_type"],
        sites=tuple(sites),
        layers=1 + max((site.layer for site in sites if site.layer is not None), default=0),
        heads=inventory.heads,
        tied=any(site.shares_weights for site in sites if site.role is Role.HEAD),
        multimodal=any(site.tower for site in sites) and "text_config" in document,
        prefixes=Prefixes(body, base=inventory.base_prefix),
        storage=ExpertStorage(
            transposed=transposed,
            flagged=transposed,
            hub_transposed=any(tensor.transposed for tensor in stacks),
            separate_in_v4=any(tensor.per_expert for tensor in stacks),
            fused=inventory.fused_experts,
        ),
        config=document,
        source=source,
        shapes=inventory.shapes,
        stored_names=inventory.stored_names,
        unsettled=inventory.unsettled,
        generates=inventory.generates,
        is_encoder_decoder=inventory.is_encoder_decoder,
    )


def _with_gates_joined(sites: Sequence[Site]) -> list[Site]:
    """Attention's output gate as one more part of its queries' site, since it has their input and their heads."""
    attention = {site.path: site for site in sites if site.role is Role.QKV}
    gates = {site.path: site for site in sites if site.path in attention and site.leaf == "gate_proj"}

    def joined(site: Site, gate: Site) -> Site:
        rows, sizes = Layout.of(q_gate=gate.outputs.rows), dict(site.outputs.runs)
        return replace(
            site,
            outputs=Layout.of(q=sizes.pop("q"), q_gate=rows.rows, **sizes),
            modules={**site.modules, gate.leaf: rows},
            stored={**site.stored, **{name: held._replace(rows=rows) for name, held in gate.stored.items()}},
        )

    kept = (site for site in sites if site is not gates.get(site.path))
    return [joined(site, gates[site.path]) if site.role is Role.QKV and site.path in gates else site for site in kept]


def _with_details(sites: Sequence[Site], described: Sequence[Site]) -> list[Site]:
    """With what a hand-written tower knows of the same matrices, and their shapes do not show: its layers and heads."""
    known = {(site.name(site.leaf), site.inputs, site.outputs.rows): site for site in described}

    def detailed(site: Site) -> Site:
        described = known.get((site.name(site.leaf), site.inputs, site.outputs.rows))
        if described is None or described.tower_layer is None:
            return site
        return replace(
            described, stored={name: held._replace(rows=described.outputs) for name, held in site.stored.items()}
        )

    return list(map(detailed, sites))


def _language_model(inventory: Inventory) -> tuple[str, str]:
    """The prefixes of its body and of its layers: the largest stack of layers that is nearest to the embedding."""
    elements: Counter[str] = Counter()
    for weight in inventory.weights:
        if match := _IN_A_STACK.match(weight.name):
            elements[match[1]] += weight.inputs * weight.outputs * (weight.experts or 1)
    segments = (inventory.embedding or "").split(".")[:-1]
    for length in range(len(segments), -1, -1):
        body = "".join(f"{segment}." for segment in segments[:length])
        if stacks := [stack for stack, _ in elements.most_common() if stack.startswith(body)]:
            return body, stacks[0]
    return "", "."


def _in_model_order(inventory: Inventory) -> list[Site]:
    by_parent: dict[str, dict[str, Weight]] = {}
    for weight in inventory.weights:
        by_parent.setdefault(weight.parent, {})[weight.leaf] = weight
    blocks = {weight.parent.rpartition(".")[0]: weight.experts for weight in inventory.weights if weight.experts}
    halved = {tensor.runs[0].weight for tensor in inventory.checkpoint if tensor.runs[0].start}
    joined = {tensor.runs[0].weight: [run.weight for run in tensor.runs] for tensor in inventory.checkpoint}
    parents = (
        Parent(name, weights, inventory.heads, halved, joined, blocks, inventory.shapes)
        for name, weights in by_parent.items()
    )
    order = {weight.name: index for index, weight in enumerate(inventory.weights)}
    return sorted(
        (site for parent in parents for site in sites_of(parent)), key=lambda site: order[site.name(site.leaf)]
    )


def _placed(site: Site, inventory: Inventory, body: str, stack: str) -> Site:
    name = site.name(site.leaf)
    if name == inventory.head and site.role is Role.OTHER:
        return replace(site, role=Role.HEAD)
    if not name.startswith(body):
        tower = name.removeprefix(inventory.base_prefix).partition(".")[0]
        return replace(site, role=site.role if site.role in _KEPT_IN_TOWERS else Role.OTHER, tower=tower, groups=1)
    match = _IN_A_STACK.match(name)
    site = replace(site, path=f"{site.path}.".removeprefix(body).removesuffix("."))
    if match and match[1] == stack:
        return replace(site, layer=int(match[2]))
    if name == inventory.embedding and site.role is Role.OTHER_EMBEDDING:
        return replace(site, role=Role.EMBEDDING)
    return replace(site, role=site.role if site.role in _KEPT_IN_TOWERS else Role.OTHER, groups=1)


def _stored(site: Site, tensors: Sequence[CheckpointTensor]) -> Iterator[tuple[str, Stored]]:
    """Those of the tensors that are whole parts of this one site."""
    for tensor in tensors:
        layouts = [layout for run in tensor.runs if (layout := _rows(site, run))]
        if len(layouts) < len(tensor.runs) or (len(layouts) > 1 and any(layout.repeats > 1 for layout in layouts)):
            continue
        rows = Layout.of(layouts[0].repeats, **{part: size for layout in layouts for part, size in layout.runs})
        if not tensor.alternating:
            yield tensor.name, Stored(rows, tensor.transposed, tensor.order)
        elif rows.repeats == 1 and rows.sizes == (rows.rows // 2,) * 2:
            yield tensor.name, Stored(rows.interleaved(rows.rows // 2), tensor.transposed)


def _rows(site: Site, run: RowRun) -> Layout | None:
    rows = site.modules.get(run.weight.rpartition(".")[2])
    if rows is None or run.stop - run.start == rows.rows:
        return rows
    is_half = rows.repeats == 1 and rows.sizes == (run.stop - run.start,) * 2
    return rows.only([rows.parts[1 if run.start else 0]]) if is_half else None


def with_parts(site: Site, document: Mapping[str, Any]) -> Site:
    """The site, with a part and another name for each projection if it is such a module."""
    if site.layer is None or site.name_in_layer(site.leaf) != CUT_MODULES.get(document["model_type"]):
        return site
    layout = Layout.of(gate=site.outputs.rows // 2, up=site.outputs.rows // 2)
    return replace(
        site,
        outputs=layout,
        modules={site.leaf: layout},
        aliases={f"{part}_proj": layout.only([part]) for part in layout.parts},
        stored={name: held._replace(rows=layout) for name, held in site.stored.items()},
    )
