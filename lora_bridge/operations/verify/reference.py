"""Prompts, and the log-probabilities that a server should give them."""

from __future__ import annotations

import math
import os
import random
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import msgspec

from ...adapter.adapter import Adapter
from ...architectures.config import Config
from ...architectures.spec import ModelSpec
from ...common.errors import AdapterError, BaseModelError, FileError, UsageError
from ...common.lazy import torch
from ...common.messages import option
from ...conversion.base_model import naming_here
from ...storage.documents import read_table
from ..convert import convert

_PROMPTS, _PROMPT_LENGTH = 4, 64

Table = Sequence[Sequence[float | None]]


@dataclass(frozen=True)
class Reference:
    """For each token of each prompt but its first, a log-probability, or None if that token does not count.

    Attributes:
        title: Whose they are.
        prompts: Token ids.
        adapted: With the adapter.
        bare: Without it, if those are known.
    """

    title: str
    prompts: Sequence[Sequence[int]]
    adapted: Table
    bare: Table | None


def counted(table: Table, mask: Table) -> list[float]:
    """In one list, the table's values wherever the mask is not None. NaN where it has none."""
    pairs = (pair for rows in zip(table, mask, strict=True) for pair in zip(*rows, strict=True))
    return [math.nan if value is None else value for value, counts in pairs if counts is not None]


def prompts_for(spec: ModelSpec, context: float) -> list[list[int]]:
    """Those of a test that has no reference with prompts of its own."""
    return random_prompts(_vocabulary(spec), _PROMPTS, int(min(_PROMPT_LENGTH, context - 8)))


def random_prompts(vocabulary: int, count: int, length: int) -> list[list[int]]:
    """The same each time. They need no tokenizer, and reach more experts than a text of their length would."""
    ordinary, chooser = range(vocabulary // 16, vocabulary // 2 + 1), random.Random(0)  # special tokens are at the ends
    return [chooser.choices(ordinary, k=length) for _ in range(count)]


def _vocabulary(spec: ModelSpec) -> int:
    return Config(spec.config).integer("vocab_size")


class PeftReference:
    """The base, run here by transformers, on the CPU and in its own dtype."""

    def __init__(self, adapter: Adapter, prompts: Sequence[Sequence[int]]) -> None:
        self._model, self._prompts = _load_base(adapter), prompts
        self._bare = _log_probabilities(self._model, prompts)

    def with_adapter(self, adapter: Adapter) -> Reference:
        """What PEFT computes with this one."""
        import peft

        with tempfile.TemporaryDirectory() as scratch:
            folder = convert(adapter, Path(scratch, "adapter"), to="peft").path
            try:
                model = peft.PeftModel.from_pretrained(self._model, str(folder), torch_device="cpu")
            except Exception as error:
                raise AdapterError(f"PEFT did not load the adapter: {error}", "Upgrade PEFT.") from error
        adapted = _log_probabilities(model, self._prompts)
        self._model = model.unload()
        return Reference("PEFT", self._prompts, adapted, self._bare)


def _load_base(adapter: Adapter) -> Any:
    try:
        import peft  # noqa: F401  before the base is loaded in vain
        import transformers
    except ImportError:
        advice = f"Run pip install 'lora-bridge[peft]', or give {option('against')} a file that the trainer saved."
        raise UsageError("the reference needs PEFT and transformers", advice) from None
    (base, revision), advice = naming_here(adapter).values(), f"Pass {option('model')}: a folder or a hub id."
    if not base:
        raise BaseModelError("the reference needs the base's weights, and the adapter does not name them", advice)
    architecture = next(iter(adapter.spec.config.get("architectures") or ()), "")
    model_class = getattr(transformers, str(architecture), transformers.AutoModelForCausalLM)
    settings = {"experts_implementation": "eager"} if adapter.spec.experts else {}  # the one that takes any size
    try:
        return model_class.from_pretrained(base, revision=revision, dtype="auto", trust_remote_code=False, **settings)
    except Exception as error:  # its errors have no common base
        raise BaseModelError(f"transformers did not load {base}: {error}", advice) from error


def _log_probabilities(model: Any, prompts: Sequence[Sequence[int]]) -> Table:
    ids = torch.tensor(prompts)
    with torch.no_grad():
        logits = model.eval()(input_ids=ids, use_cache=False).logits[:, :-1]
    table: Table = logits.float().log_softmax(-1).gather(-1, ids[:, 1:, None])[..., 0].tolist()
    return table


class _Saved(msgspec.Struct, forbid_unknown_fields=True):
    input_ids: Annotated[list[list[int]], msgspec.Meta(min_length=1)]
    logprobs: list[list[float | None]]
    base_logprobs: list[list[float | None]] | None = None


def from_trainer(saved: str | os.PathLike[str] | Mapping[str, Any], spec: ModelSpec) -> Reference:
    """A JSON file, or the same fields in memory as lists or tensors."""
    advice = "It needs input_ids, logprobs and base_logprobs: see docs/verifying.md."
    if isinstance(saved, Mapping):
        title, fields = "the reference", {key: _as_lists(value) for key, value in saved.items()}
    elif isinstance(saved, str | os.PathLike) and os.path.exists(os.path.expanduser(saved)):
        title, fields = os.fspath(saved), read_table(Path(os.path.expanduser(saved)))
    else:
        raise UsageError(f"{option('against')} takes peft or a JSON file, and {saved} is neither", advice)
    try:
        parsed = msgspec.convert(fields, _Saved)
    except msgspec.ValidationError as error:
        raise FileError(f"{title} is no table of log-probabilities: {error}", advice) from None
    reference = Reference(title, parsed.input_ids, parsed.logprobs, parsed.base_logprobs)
    _require_sound(reference, _vocabulary(spec))
    return reference


def _as_lists(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return list(map(_as_lists, value))
    return value.tolist() if hasattr(value, "tolist") else value


def _require_sound(reference: Reference, vocabulary: int) -> None:
    title, lengths = reference.title, [len(prompt) - 1 for prompt in reference.prompts]
    if not all(0 <= token < vocabulary for prompt in reference.prompts for token in prompt):
        problem = f"{title} has a token id outside the model's vocabulary of {vocabulary:,}"
        raise FileError(problem, "Save the input's ids, without padding, and not its labels.")
    for field, table in (("logprobs", reference.adapted), ("base_logprobs", reference.bare)):
        if table is None:
            continue
        if list(map(len, table)) != lengths:
            raise FileError(
                f"{field} in {title} does not have the lengths that go with input_ids",
                "A sequence of n tokens has n - 1: one for each token but the first. Use null for one to leave out.",
            )
        values = counted(table, reference.adapted)
        if not values or not all(-math.inf < value <= 0 for value in values):
            raise FileError(
                f"{field} in {title} must be finite and at most 0 wherever logprobs is not null, and not be empty",
                "Save the log-softmax of the logits at temperature 1, and not a loss.",
            )
