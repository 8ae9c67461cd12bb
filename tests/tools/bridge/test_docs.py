"""The lines of docs/megatron.md, run on the models that Bridge's recipes build."""

import re
from types import SimpleNamespace

import pytest
import torch

from tests.judges import bridge_job, bridge_lora, bridge_model, megatron_model, peft_loader, ranks, tiny_models
from tests.snippets import blocks, examples, furnish, run_example
from tests.support import ROOT, assert_same_update, case

pytestmark = pytest.mark.suite("bridge")

SNIPPETS = blocks(ROOT / "docs" / "megatron.md", "python")
IDS = torch.tensor(tiny_models.TOKENS)


def add_lora(chunks):
    targets = ["linear_qkv", "linear_proj", "*.linear_fc*", "in_proj", "out_proj", "*.linear_*_proj"]
    return bridge_lora.apply(chunks, target_modules=targets, dim=12, alpha=20, share_expert_adapters=False)


@pytest.mark.parametrize("name", ["qwen3_5_moe", "deepseek_v3"], ids=["a builder", "a provider"])
def test_the_hook_fills_the_model(name, tmp_path, monkeypatch):
    found = case(f"{name}-all")
    monkeypatch.chdir(tmp_path)
    base = bridge_model.save_base(tiny_models.build(found.base), tmp_path / "base")
    found.copy(tmp_path / "adapter")
    (hook,) = (code for code in SNIPPETS if "def load_adapter" in code)

    def run():
        recipe = bridge_model.Recipe(base, tp=2)
        recipe.before_wrapping(add_lora)
        exec(hook, {"cfg": recipe})
        return megatron_model.logits(recipe.build(), IDS).detach()

    assert (ranks.launch(run, 2)[0] - peft_loader.logits_with(found.base, found.update)).abs().max() < 1e-4


def test_the_snippets_for_a_live_model(tmp_path, monkeypatch):
    found = furnish(tmp_path)
    monkeypatch.chdir(tmp_path)
    base, expected = tiny_models.build(found.base), peft_loader.logits_with(found.base, found.update)

    def run():
        for code in (code for code in SNIPPETS if "cfg" not in code):
            chunks = add_lora(bridge_model.build(base, tp=2))
            names = {"model": chunks, "optimizer": SimpleNamespace(reload_model_params=list)}
            exec(f"import lora_bridge\n{code}", names)
            assert (megatron_model.logits(chunks, IDS) - expected).abs().max() < 1e-4

    ranks.launch(run, 2)
    assert_same_update(peft_loader.updates(found.base, tmp_path / "trained", strict=False), found.update)


@pytest.mark.parametrize("name", [name for name in examples() if re.search(r"\.(load_into|from)_megatron\.", name)])
def test_a_docstrings_example(name, tmp_path, monkeypatch):
    base = tiny_models.build(furnish(tmp_path).base)
    monkeypatch.chdir(tmp_path)
    bridge_model.save_base(tiny_models.build("qwen3_5_moe_vl"), tmp_path / "vl")

    def run():
        chunks = bridge_lora.apply(bridge_model.build(base), dim=10, alpha=20, share_expert_adapters=False)
        cfg = bridge_job.stock_recipe(tmp_path / "vl", tmp_path / "new") if "set_up_recipe" in name else None
        run_example(examples()[name], chunks=chunks, cfg=cfg)

    ranks.launch(run, 1)
