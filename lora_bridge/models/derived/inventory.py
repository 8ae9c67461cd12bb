"""What a model has, as plain data: the names and shapes of its matrices, and how its checkpoints hold them."""

from __future__ import annotations

from typing import Literal

import msgspec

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
