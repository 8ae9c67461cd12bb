from types import SimpleNamespace

import pytest
import torch

from tests.judges import bridge_lora, megatron_model, peft_loader, ranks, tiny_models
from tests.snippets import blocks, examples, furnish, run_example
from tests.support import ROOT, assert_same_update


def test_each_snippet_fills_the_model(tmp_path, monkeypatch):
    found = furnish(tmp_path)
    monkeypatch.chdir(tmp_path)
    base, expected = tiny_models.build(found.base), peft_loader.logits_with(found.base, found.update)

    def run():
        provider = bridge_lora.GPTModelProvider(num_layers=1, hidden_size=8, num_attention_heads=1)
        names = {"cfg": SimpleNamespace(model=provider), "optimizer": SimpleNamespace(reload_model_params=list)}
        chunks = bridge_lora.apply(megatron_model.build(base, tp=2), dim=10, alpha=20, share_expert_adapters=False)
        for code in blocks(ROOT / "docs" / "megatron.md", "python"):
            for parameter in (parameter for parameter in chunks[0].parameters() if parameter.requires_grad):
                parameter.data.zero_()
            names["model"] = chunks
            exec(code, names)
            if "register_post_wrap_hook" in code:
                provider.post_wrap_hook(chunks)
            assert (megatron_model.logits(chunks, torch.tensor(tiny_models.TOKENS)) - expected).abs().max() < 1e-4

    ranks.launch(run, 2)
    assert_same_update(peft_loader.updates(found.base, tmp_path / "trained", strict=False), found.update)


@pytest.mark.parametrize("name", [name for name in examples() if ".live." in name])
def test_a_docstrings_example(name, tmp_path, monkeypatch):
    base = tiny_models.build(furnish(tmp_path).base)
    monkeypatch.chdir(tmp_path)

    def run():
        chunks = bridge_lora.apply(megatron_model.build(base), dim=10, alpha=20, share_expert_adapters=False)
        run_example(examples()[name], chunks=chunks)

    ranks.launch(run, 1)
