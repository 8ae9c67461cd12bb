"""The rules by which Megatron-Bridge holds a model, from what its own import does with a base of numbered elements.

Every element of every matrix is its own number, so a matrix of Megatron's shows where each of its values came from. A
rule is kept only if it gives that matrix exactly, so a mapping that does more than move values never becomes one.
"""

import copy
import re
from unittest.mock import patch

import torch
from msgspec.structs import replace

from lora_bridge.architectures.derived import spec_of
from lora_bridge.architectures.site import EMBEDDINGS, Role
from lora_bridge.architectures.spec import name_in_mtp_layer
from lora_bridge.megatron import names
from lora_bridge.megatron.model_types import MatrixRule, MegatronModel, Split, kind_of
from tests.judges import bridge_lora, bridge_model, megatron_model, tiny_models
from tests.support import read_json
from tests.zoo import judging

# isort: split
from megatron.core import tensor_parallel
from megatron.core.transformer.moe.router import Router

IDS = torch.tensor(tiny_models.TOKENS)
_WEIGHT = re.compile(r"weight(\d*)|gate_weight")
_CUT_BY_PART = ("linear_fc1", "in_proj")


def build(config):
    torch.manual_seed(0)
    return tiny_models.build(config) if config["model_type"] == "nemotron_h" else judging.build(config)


def save_base(model, folder):
    with patch("torch.distributed.is_initialized", lambda: False):  # or else only the first rank saves
        return bridge_model.save_base(model, folder)


def probe(config, folder):
    """A row for this config, and whether it has experts. Kinds that it has, but that no rule fits, map to None."""
    model = build(config)
    spec = spec_of(read_json(save_base(model, folder / "base") / "config.json"))
    numbered = copy.deepcopy(model)
    parts = _number(numbered, spec)
    recipe = bridge_model.Recipe(folder / "base")
    (chunk,) = recipe.build()
    recipe.load_weights([chunk], save_base(numbered, folder / "numbered"))
    settings = megatron_model.language_model(chunk).config
    is_hybrid = settings.num_layers == 2 * spec.layers
    keys = _keys_on_disk(chunk)
    found, places = {}, {}
    for name, weight in chunk.named_parameters():
        if weight.ndim == 2 and (site := _site_of(weight, parts)):
            found.setdefault(site, []).append(_rule(chunk, name, spec, site, parts[site], is_hybrid, keys))
            places.setdefault(kind_of(site), []).append(name.rpartition(".")[0])
    matrices = {}
    for site in (site for site in spec.sites if site in parts):
        rules = found.get(site, []) if len(found.get(site, [])) == site.batch else [None]
        matrices = united(matrices, *({kind_of(site): rule} for rule in rules))
    recipe.load_weights([chunk], folder / "base")
    adaptable = {kind: places[kind] for kind, rule in matrices.items() if rule and not rule.fault}
    for kind in _not_added_to_the_weight(chunk, adaptable):
        matrices[kind] = replace(matrices[kind], fault="seen")
    inner = [key for key in keys.values() if "decoder.layers." in key and names.VISION not in key]
    prefix = inner[0].partition("decoder.layers.")[0]
    row = MegatronModel(
        prefix=prefix,
        stacks_layers=not any(re.search(r"layers\.\d", key) for key in inner),
        may_be_hybrid=is_hybrid,
        has_expert_bias=any(key.endswith(names.EXPERT_BIAS) for key in keys.values()),
        overlaps_shared_experts=recipe.overlaps_shared_experts,
        has_mtp=_has_mtp(recipe, spec, prefix),
        unknown=tuple(
            sorted({kind_of(site) for site in spec.sites if site.layer is not None and not matrices.get(kind_of(site))})
        ),
        matrices=matrices,
    )
    return row, bool(spec.experts)


def united(*tables):
    """Rules by kind. A kind has one only where all that have the kind agree."""
    matrices = {}
    for kind, rule in (item for table in tables for item in table.items()):
        other = matrices.get(kind, rule)
        agree = rule and other and replace(rule, stacks={}) == replace(other, stacks={})
        agree = agree and rule.stacks | other.stacks == other.stacks | rule.stacks
        matrices[kind] = replace(rule, stacks=rule.stacks | other.stacks) if agree else None
    return matrices


@torch.no_grad()
def _number(model, spec):
    """Number the matrices of transformers' model. Returns each site's numbers by part, as `[experts, rows, inputs]`."""
    weights, parts, start = dict(model.named_parameters()), {}, 1
    for weight in weights.values():
        weight.zero_()
    for site in (site for site in spec.sites if not site.kernel):
        for leaf, rows in site.modules.items():
            name = spec.names.name(site, leaf)
            if (weight := weights.get(f"{name}.weight", weights.get(name))) is None:  # it is tied to another
                continue
            numbers = torch.arange(start, start + weight.numel()).float().view(site.batch, rows.rows, site.inputs)
            weight.copy_((numbers.mT if site.transposed else numbers).reshape(weight.shape))
            parts.setdefault(site, {}).update({part: rows.view(numbers, part).flatten(1, 2) for part in rows.parts})
            start += weight.numel()
    assert start < 2**24, "float32 has too few whole numbers"
    return parts


def _site_of(weight, parts):
    first = weight.flatten()[0]
    return next((site for site, held in parts.items() if any((part == first).any() for part in held.values())), None)


def _rule(chunk, name, spec, site, parts, is_hybrid, keys):
    """The one that gives this weight of Megatron's, or None."""
    parent, _, attribute = name.rpartition(".")
    module, place, weight = chunk.get_submodule(parent), names.parse_live(parent), chunk.get_parameter(name).data
    attribute, split = _WEIGHT.fullmatch(attribute), _split(module, place.module, site)
    key = keys.get(name, site.experts and name)  # the stand-ins for grouped experts save no weights
    if not (attribute and split and key and _is_in_place(chunk, place, site, is_hybrid)):
        return None
    expert = int(attribute[1] or place.local_expert or 0)
    on_disk, weight = _on_disk(key), weight.T if site.is_embedding else weight
    firsts = {part: (weight[:, 0] == numbers[expert, 0, 0]).nonzero() for part, numbers in parts.items()}
    if not all(map(len, firsts.values())):
        return None
    order = sorted(firsts, key=lambda part: int(firsts[part][0]))
    order += [part for part in "kv" if site.role is Role.QKV and part not in order]
    rule = MatrixRule(
        module=place.module,
        split=split,
        parts=tuple(order) if len(order) > 1 else (),
        fault="norm" if any("norm" in child for child, _ in module.named_children()) else None,
        stacks={names.layer_type(spec, site): on_disk}
        if site.role is Role.QKV or site.role is Role.ATTENTION_OUT
        else {},
    )
    rule = rule if on_disk != place.module else replace(rule, stacks={})
    for candidate in (replace(rule, by_group=split is Split.ROWS and len(order) > 1), rule):
        layout = names.layout_by(candidate, spec, site)
        held = (
            weight[None, : layout.rows, : site.inputs] if site.role in EMBEDDINGS else weight[None]
        )  # it may be padded
        fits = held.shape[1:] == (layout.rows, site.inputs)
        if fits and all(layout.view(held, part).flatten(1, 2)[0].equal(parts[part][expert]) for part in parts):
            return candidate
    return None


def _keys_on_disk(chunk):
    """By each tensor's name in the model. Some modules list theirs under another, so they are found by their memory."""
    saved = {
        name: one for name, one in chunk.sharded_state_dict().items() if torch.is_tensor(getattr(one, "data", None))
    }
    live = {tensor.data_ptr(): name for name, tensor in chunk.named_parameters()}
    return {live.get(one.data.data_ptr(), name): one.key for name, one in saved.items()}


def _on_disk(key):
    """The module's name within its layer, as a checkpoint has it."""
    return names.parse_key(f"{key.rpartition('.')[0]}.adapter.{names.FACTOR_PARAMETERS[0]}").module


def _split(module, name, site):
    """By the module's class. None for one of torch's own, around which Bridge puts another kind of LoRA."""
    kind = type(module).__mro__
    if isinstance(module, tensor_parallel.VocabParallelEmbedding) or any("Row" in base.__name__ for base in kind):
        return Split.COLUMNS
    if any("Column" in base.__name__ for base in kind):
        return Split.PARTS if name.endswith(_CUT_BY_PART) and not site.tower else Split.ROWS
    is_whole = isinstance(module, Router) or any(base.__name__ == "TELinear" for base in kind)
    return Split.NONE if is_whole or site.role is Role.SHARED_EXPERT_GATE else None


def _is_in_place(chunk, place, site, is_hybrid):
    """Whether the package's rule for numbering layers finds the site where it is."""
    position = place.position
    if position is None and place.layer:
        position = chunk.get_submodule(place.layer).layer_number - 1
    if site.tower or place.module.startswith(names.VISION):
        is_numbered = re.search(r"\.\d+\.", place.module)
        return (
            bool(site.tower)
            and place.module.startswith(names.VISION)
            and position == site.tower_layer
            and not is_numbered
        )
    if site.layer is None:
        return site.role in EMBEDDINGS and position is None
    is_plain = not site.experts or place.module.startswith("mlp.experts.")
    return is_plain and position == (2 * site.layer + place.module.startswith("mlp.") if is_hybrid else site.layer)


@torch.no_grad()
def _not_added_to_the_weight(chunk, places):
    """The kinds on which Bridge's LoRA gives other logits than the same update does in the base's weights."""
    places = {kind: set(paths) for kind, paths in places.items() if not re.search("embedding|expert_gate|visual", kind)}
    targets = sorted(set().union(*places.values()))
    bridge_lora.apply([chunk], target_modules=targets, dim=2, alpha=2, share_expert_adapters=False)
    for kind, paths in places.items():
        wrappers = [chunk.get_submodule(path) for path in sorted(paths)]
        if not all(hasattr(wrapper, "to_wrap") for wrapper in wrappers):
            yield kind
            continue
        factors = [[wrapper.adapter.get_parameter(name) for name in names.FACTOR_PARAMETERS] for wrapper in wrappers]
        for number, factor in enumerate(factor for pair in factors for factor in pair):
            factor.copy_(0.2 * tiny_models.seeded(f"{kind} {number}", factor.shape))
        adapted, weights = megatron_model.logits([chunk], IDS), []
        for wrapper, (a, b) in zip(wrappers, factors, strict=True):
            for expert, update in enumerate((b @ a).reshape(-1, b.shape[-2], a.shape[-1])):
                weight = getattr(wrapper.to_wrap, f"weight{expert}" if a.ndim == 3 else "weight")
                weights.append((weight, weight.clone()))
                weight += update
            b.zero_()
        if (megatron_model.logits([chunk], IDS) - adapted).abs().max() > 1e-3:
            yield kind
        for weight, before in weights:
            weight.copy_(before)


def _has_mtp(recipe, spec, prefix):
    """Whether Bridge, asked for an MTP layer, looks for its weights where our spec says that they are."""
    like = next((site for site in spec.sites if site.role is Role.ATTENTION_OUT), None)
    layers = ("transformer_layer", "mtp_model_layer", "mtp_model_layer.layers.0")
    sources = recipe.sources_with_mtp(
        f"{prefix}mtp.layers.0.{layer}.self_attention.linear_proj.weight" for layer in layers
    )
    ours = like and name_in_mtp_layer(spec, like, 0, next(iter(like.stored), spec.names.name(like, like.leaf)))
    return f"{ours}.weight" in sources
