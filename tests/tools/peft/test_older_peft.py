"""What we write for PEFT 0.18 on transformers 4.57, judged by those releases."""

import peft
import pytest
import torch
import transformers

import lora_bridge
from tests.judges import peft_loader, tiny_models
from tests.support import case, cases

pytestmark = pytest.mark.suite("older-peft")


@pytest.mark.parametrize("found", cases("*-peft0.18.1-tf4.57.6"), ids=str)
def test_an_adapter_comes_back_from_todays_form(found, tmp_path):
    assert (peft.__version__, transformers.__version__) == ("0.18.1", "4.57.6")
    lora_bridge.convert(found, tmp_path / "today", to="peft", model=found.base, transformers_version=5)
    lora_bridge.convert(tmp_path / "today", tmp_path / "old", to="peft", transformers_version=4)
    expected = tiny_models.logits(peft_loader.load(found.base, found.folder, strict=False))
    torch.testing.assert_close(tiny_models.logits(peft_loader.load(found.base, tmp_path / "old")), expected)


@pytest.mark.parametrize("variant", ["patterns", "rslora", "uneven_layers", "all_linear"])
def test_todays_fused_adapters_load_onto_modules(variant, tmp_path):
    found = case(f"qwen3_moe-{variant}")
    lora_bridge.convert(found, tmp_path / "old", to="peft", transformers_version=4, model=found.base)
    updates = peft_loader.updates("qwen3_moe", tmp_path / "old")
    for name, delta in found.update.items():
        parent, leaf = name.rsplit(".", 1)
        leaves = ["gate_proj", "up_proj"] if leaf == "gate_up_proj" else [leaf]
        if delta.ndim == 3:
            held = torch.stack(
                [torch.cat([updates.pop(f"{parent}.{e}.{part}.weight") for part in leaves]) for e in range(4)]
            )
        torch.testing.assert_close(held if delta.ndim == 3 else updates.pop(name), delta)
    assert not updates


@pytest.mark.parametrize(
    "found", [*cases("*-peft0.18.1-tf4.57.6"), case("qwen3_moe-all"), case("gpt_oss-all")], ids=str
)
def test_by_default_it_is_written_for_the_installed_releases(found, tmp_path):
    stated = lora_bridge.convert(found, tmp_path / "stated", to="peft", model=found.base, transformers_version=4)
    shards = lora_bridge.convert(found, tmp_path / "shards", to="megatron", model=found.base).path
    expected = tiny_models.logits(peft_loader.load(found.about["model"], stated.path))
    for name, source in (("direct", found), ("through shards", shards)):
        done = lora_bridge.convert(source, tmp_path / name, to="peft", model=found.base)
        torch.testing.assert_close(tiny_models.logits(peft_loader.load(found.about["model"], done.path)), expected)
