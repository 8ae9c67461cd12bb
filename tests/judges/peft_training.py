"""Adapters that real PEFT makes and saves with any settings. Noise on all that it would train stands for training."""

import warnings
from dataclasses import dataclass
from pathlib import Path

import peft
import torch
import transformers

from tests.judges import tiny_models

CLASSES = {
    "SEQ_CLS": transformers.AutoModelForSequenceClassification,
    "TOKEN_CLS": transformers.AutoModelForTokenClassification,
}


@dataclass
class Run:
    """`logits` are those of the model that PEFT trained."""

    base: Path
    adapter: Path
    logits: torch.Tensor
    tokens: int | None
    task: str | None
    labels: int

    def load(self, folder, **options):
        kind = CLASSES.get(self.task) or getattr(transformers, _architecture(self.base))
        model, report = kind.from_pretrained(
            folder, output_loading_info=True, experts_implementation="eager", **options
        )
        return model, report

    def base_as_trained(self):
        torch.manual_seed(0)
        model, _ = self.load(self.base, **({"num_labels": self.labels} if self.task else {}))
        if self.tokens:
            model.resize_token_embeddings(self.tokens, mean_resizing=False)
        return model

    def logits_of(self, model):
        last = model.get_input_embeddings().weight.shape[0] - 1
        ids = torch.tensor([[*row, 5, last] for row in tiny_models.TOKENS])
        with torch.no_grad():
            return model.eval()(input_ids=ids, use_cache=False).logits

    def assert_merged(self, folder):
        model, report = self.load(folder)
        assert not any(report.values()), report
        assert type(model).__name__ == _architecture(folder)
        torch.testing.assert_close(self.logits_of(model), self.logits, atol=1e-4, rtol=0)

    def assert_adapter(self, folder):
        with warnings.catch_warnings(action="ignore"):
            model = peft.PeftModel.from_pretrained(self.base_as_trained(), folder)
        torch.testing.assert_close(self.logits_of(model), self.logits, atol=1e-4, rtol=0)


def _architecture(folder):
    return transformers.AutoConfig.from_pretrained(folder).architectures[0]


def train(config, folder, *, tokens=None, labels=3, save_embedding_layers="auto", frozen=(), **settings):
    """`tokens` resizes the vocabulary. What has one of `frozen` in its name is left as PEFT initialises it."""
    tiny_models.build(config).save_pretrained(folder / "base", max_shard_size="30KB")
    run = Run(folder / "base", folder / "adapter", None, tokens, settings.get("task_type"), labels)
    fields = {"r": 3, "lora_alpha": 5, "target_modules": ["q_proj", "v_proj", "o_proj"]} | settings
    with warnings.catch_warnings(action="ignore"):
        model = peft.get_peft_model(run.base_as_trained(), peft.LoraConfig(**fields))
        bare = run.logits_of(model)
        for name, parameter in model.named_parameters():
            if parameter.requires_grad and not any(word in name for word in frozen):
                parameter.data += 0.1 * tiny_models.seeded(name, parameter.shape)
        model.save_pretrained(run.adapter, save_embedding_layers=save_embedding_layers)
    run.logits = run.logits_of(model)
    assert (run.logits - bare).abs().max() > 1e-2
    return run
