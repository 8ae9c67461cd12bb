"""The inventory of a model whose code we do not run, from the names and shapes of its checkpoint's tensors."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from typing import Any

from ..names import EXPERTS, HEAD, split_expert
from .inventory import CheckpointTensor, Inventory, RowRun, Shape, Weight

_EMBEDDING = re.compile(r"embed|^wte$|^wpe$")
# An expert's gate, up and down, as every model that transformers has names them.
_EXPERT_LEAVES = (("gate_proj", "up_proj", "down_proj"), ("w1", "w3", "w2"), (None, "up_proj", "down_proj"))


def inventory_of(shapes: Mapping[str, Shape], document: Mapping[str, Any]) -> Inventory:
    """Each matrix is taken for the weight of a linear module of that name, unless it is named as an embedding."""
    weights, checkpoint = list[Weight](), list[CheckpointTensor]()
    by_expert: dict[str, dict[str, dict[int, Shape]]] = {}
    unsettled = [key for key, shape in shapes.items() if len(shape) == 3 and min(shape) > 1]
    for key in sorted(shapes, key=lambda key: re.sub(r"\d+", lambda digits: digits[0].zfill(9), key)):
        name, expert = split_expert(key.removesuffix(".weight"))
        if len(shapes[key]) != 2 or not key.endswith(".weight") or not min(shapes[key]):
            continue
        (first, second), (parent, _, leaf) = shapes[key], name.rpartition(".")
        if expert is not None:
            by_expert.setdefault(parent, {}).setdefault(leaf, {})[expert] = shapes[key]
            continue
        embeds = bool(_EMBEDDING.search(leaf))
        weight = Weight(name, "embedding", first, second, True) if embeds else Weight(name, "linear", second, first)
        weights.append(weight)
        checkpoint.append(CheckpointTensor(name, (RowRun(name, 0, weight.outputs),), transposed=embeds))
    for parent, leaves in by_expert.items():
        found = list(_experts(parent, leaves)) if parent.endswith(f".{EXPERTS}") else []
        weights += dict.fromkeys(weight for weight, _ in found)
        checkpoint += [tensor for _, tensor in found]
        unsettled += [] if found else [f"{parent}.{leaf}" for leaf in leaves]
    embedding = max((w for w in weights if w.kind == "embedding"), key=lambda w: w.inputs, default=None)
    head = next((weight.name for weight in weights if weight.leaf == HEAD), None)
    if embedding and (document.get("tie_word_embeddings") or head is None):  # a tied head is not saved
        weights = [_shared(weight) if weight.name in (embedding.name, head) else weight for weight in weights]
    heads = document.get("num_attention_heads")
    return Inventory(
        weights=tuple(weights),
        checkpoint=tuple(checkpoint),
        shapes=dict(shapes),
        unsettled=tuple(unsettled),
        embedding=embedding.name if embedding else None,
        head=head,
        heads=heads if type(heads) is int and heads > 0 else 0,
        fused_experts=False,
    )


def _shared(weight: Weight) -> Weight:
    return Weight(weight.name, weight.kind, weight.inputs, weight.outputs, weight.transposed, shared=True)


def _experts(parent: str, leaves: Mapping[str, Mapping[int, Shape]]) -> Iterator[tuple[Weight, CheckpointTensor]]:
    """Nothing, unless they are a usual MLP, of one size in every expert."""
    gate, up, down = next((own for own in _EXPERT_LEAVES if set(own) - {None} == leaves.keys()), (None, "", ""))
    if not up:
        return
    count, (width, hidden) = len(leaves[up]), next(iter(leaves[up].values()))
    sizes = {leaf: (hidden, width) if leaf == down else (width, hidden) for leaf in leaves}
    if any(leaves[leaf] != dict.fromkeys(range(count), size) for leaf, size in sizes.items()):
        return
    if gate:
        first = Weight(f"{parent}.gate_up_proj", "experts", hidden, 2 * width, experts=count, gate="first half")
    else:
        first = Weight(f"{parent}.up_proj", "experts", hidden, width, experts=count, gate="none")
    for number, leaf in enumerate(filter(None, (gate, up))):
        run = RowRun(first.name, number * width, (number + 1) * width)
        yield first, CheckpointTensor(f"{parent}.{leaf}", (run,), per_expert=True)
    second = Weight(f"{parent}.down_proj", "experts", width, hidden, experts=count)
    yield second, CheckpointTensor(f"{parent}.{down}", (RowRun(second.name, 0, hidden),), per_expert=True)
