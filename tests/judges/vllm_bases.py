"""Tiny base models that both transformers and vLLM run, and what it takes for the two to agree."""

import copy
import functools
import tempfile
from pathlib import Path

import peft
import torch
from safetensors.torch import save_file

from tests.checkpoints import published_tensors
from tests.judges import tiny_models
from tests.judges.vllm_engine import Engine, Refused, lora_flags
from tests.support import case, edit_json, files, read_json

PROMPT = tiny_models.TOKENS[0]

_SCRATCH = tempfile.TemporaryDirectory(prefix="vllm-bases-")


class Base:
    """A name in `tiny_models.CONFIGS`, as transformers' `model` and as a `checkpoint`. `fields` change its config."""

    def __init__(self, name, **fields):
        fixture = case(f"{name}-all")
        self.model = tiny_models.build(read_json(fixture.base / "config.json") | fields)
        self.checkpoint = Path(tempfile.mkdtemp(prefix=f"{name}-", dir=_SCRATCH.name))
        self._scores = {}
        self.model.save_pretrained(self.checkpoint)
        # Where transformers saves something else than what is published, vLLM goes by the latter.
        if name == "qwen3_vl_moe":
            save_file(published_tensors(fixture), self.checkpoint / "model.safetensors", {"format": "pt"})
        if name == "deepseek_v3":
            edit_json(self.checkpoint / "config.json", topk_method="noaux_tc", scoring_func="sigmoid")

    def engine(self, line="--enable-lora", **flags):
        """With the LoRA flags of a `vllm serve` line."""
        return Engine(self.checkpoint, **lora_flags(line), **flags)

    def plus(self, update):
        """transformers' model, with what a merge adds to each parameter."""
        model = copy.deepcopy(self.model)
        with torch.no_grad():
            for name, delta in update.items():
                model.get_parameter(name).add_(delta)
        return model

    def adapt(self, folder, **lora):
        """PEFT's model with a seeded adapter, which PEFT also saves to the folder. `lora` is for its `LoraConfig`."""
        config = peft.LoraConfig(**{"r": 3, "lora_alpha": 5, "task_type": "CAUSAL_LM", "target_modules": []} | lora)
        adapted = peft.get_peft_model(copy.deepcopy(self.model), config).eval()
        with torch.no_grad():
            for name, parameter in adapted.named_parameters():
                if "lora_" in name:
                    parameter.copy_(0.3 * tiny_models.seeded(name, parameter.shape))
        adapted.save_pretrained(folder, save_embedding_layers=False)
        edit_json(folder / "adapter_config.json", base_model_name_or_path=str(self.checkpoint))
        return adapted

    @functools.cached_property
    def gap(self):
        """How far apart vLLM and transformers are with no adapter. It starts an engine, so no other may be running."""
        with self.engine() as engine:
            return engine.score(PROMPT).distance(self.model)

    @property
    def tolerance(self):
        return 3 * self.gap + 1e-5

    def agrees(self, scores, expected):
        """Whether vLLM's scores are those of an adapted model, whose adapter must be far too strong to overlook."""
        effect = float((scores.of(expected) - scores.of(self.model)).abs().max())
        error = scores.distance(expected)
        print(f"error {error:.1e}, bare gap {self.gap:.1e}, effect {effect:.1e}")
        assert effect > 30 * self.tolerance, f"an effect of {effect:.1e} proves nothing within {self.tolerance:.1e}"
        return error <= self.tolerance

    def outcome(self, folder, expected, line="--enable-lora", partial=(), prompt=PROMPT):
        """What vLLM does with an adapter that means the `expected` model, in the words of `check`.

        It has dropped something if it computes the bare model, or one of the `partial` ones.
        """
        # Many sources export to the same bytes, and a forward pass is slow.
        run = (frozenset(files(folder).items()), *lora_flags(line).values(), *prompt)
        if run not in self._scores:
            with self.engine(line) as engine:
                try:
                    adapter = engine.load(folder)
                except Refused as refusal:
                    print(refusal)
                    return "refused"
                self._scores[run] = engine.score(prompt, adapter)
        scores = self._scores[run]
        if self.agrees(scores, expected):
            return "applied"
        dropped = any(scores.distance(model) <= self.tolerance for model in (self.model, *partial))
        return "dropped" if dropped else "misread"


base_of = functools.cache(Base)
