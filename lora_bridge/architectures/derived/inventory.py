"""What a model has, as plain data: its matrices, and how its checkpoints hold them. Their headers may give that."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from typing import Any, Literal

import msgspec

from ..names import EXPERTS, HEAD, split_expert

Shape = tuple[int, ...]
# Where experts' gate rows are among those of their first matrix.
Gate = Literal["none", "first half", "alternating"]


class Weight(msgspec.Struct, frozen=True):
    """A matrix, or one for each expert.

    Attributes:
        name: Its module's full name, or that of the experts' parameter.
        kind: What holds it. A "parameter" is the weight of a module that is none of the others.
        inputs, outputs: Its sizes. A convolution's inputs include its kernel.
        transposed: It is held as `[in, out]`.
        experts: How many there are, or 0.
        gate: Of experts' first matrix, and None for any other.
        kernel: A convolution's.
        shared: Another module has the same weight.
    """

    name: str
    kind: Literal["linear", "embedding", "convolution", "parameter", "experts"]
    inputs: int
    outputs: int
    transposed: bool = False
    experts: int = 0
    gate: Gate | None = None
    kernel: Shape = ()
    shared: bool = False

    @property
    def parent(self) -> str:
        """The full name of the module above it."""
        return self.name.rpartition(".")[0]

    @property
    def leaf(self) -> str:
        """The last segment of its name."""
        return self.name.rpartition(".")[2]


class RowRun(msgspec.Struct, frozen=True):
    """Consecutive rows of the weight of this name."""

    weight: str
    start: int
    stop: int


class CheckpointTensor(msgspec.Struct, frozen=True):
    """A matrix of a checkpoint, which may join weights or be a share of one.

    Attributes:
        name: Without `.weight` and without an expert's number.
        runs: Its rows, in order.
        alternating: The rows of its first half and of its second take turns.
        order: If its rows are permuted in any other way: the place of each among those of the runs.
        transposed: It is held as `[in, out]`.
        per_expert: Each expert has a tensor of its own.
    """

    name: str
    runs: tuple[RowRun, ...]
    alternating: bool = False
    order: tuple[int, ...] = ()
    transposed: bool = False
    per_expert: bool = False


class Inventory(msgspec.Struct, frozen=True, kw_only=True):
    """All that the rules need in order to make a spec.

    Attributes:
        weights: In the model's order.
        checkpoint: Where a checkpoint has them. Rows that loading changes in any other way are absent.
        shapes: Of every tensor, matrix or not, by its full name.
        stored_names: The name in a checkpoint of each tensor that is no matrix, unless loading rearranges it.
        unsettled: Stacks of matrices whose orientation or order of rows nothing declares, by their full names.
        embedding, head: The names of those two weights, if the model has them.
        base_prefix: What a class with a head puts before the names of the headless model.
        heads: How many attention heads a layer has, or 0.
        generates: It can generate text.
        is_encoder_decoder: It does so from an encoder's output.
        fused_experts: The model holds a layer's experts in one module, and not in a module each.
    """

    weights: tuple[Weight, ...]
    checkpoint: tuple[CheckpointTensor, ...]
    shapes: dict[str, Shape]
    stored_names: dict[str, str] = {}
    unsettled: tuple[str, ...] = ()
    embedding: str | None = None
    head: str | None = None
    base_prefix: str = "model."
    heads: int = 0
    generates: bool = True
    is_encoder_decoder: bool = False
    fused_experts: bool = True


class Derived(msgspec.Struct):
    """What transformers makes of a config.

    Attributes:
        model_type: The type that it takes the config for, if it has one.
        inventory: Its model's, unless we have a family for that type.
        failure: Why it cannot build the model.
    """

    model_type: str | None = None
    inventory: Inventory | None = None
    failure: str | None = None


_EMBEDDING = re.compile(r"embed|^wte$|^wpe$")
# An expert's gate, up and down, as every model that transformers has names them.
_EXPERT_LEAVES = (("gate_proj", "up_proj", "down_proj"), ("w1", "w3", "w2"), (None, "up_proj", "down_proj"))


def inventory_of_headers(shapes: Mapping[str, Shape], document: Mapping[str, Any]) -> Inventory:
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
    gate, up, down = next(
        (leaf_set for leaf_set in _EXPERT_LEAVES if set(leaf_set) - {None} == leaves.keys()), (None, "", "")
    )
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
