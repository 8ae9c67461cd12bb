"""ms-swift's real LoRA layers in a running Megatron model, on gloo ranks."""

import pytest
import torch
from peft.utils import ModulesToSaveWrapper

import lora_bridge
from lora_bridge import LoraBridgeError
from tests.fixtures.make_megatron_runs import LATENT, LINEARS, fill
from tests.judges import megatron_model, peft_loader, ranks, swift_lora, tiny_models
from tests.support import assert_identical, assert_same_update, case

pytestmark = pytest.mark.suite("bridge")


def on_ranks(work, base, layout, targets=LINEARS + LATENT, **settings):
    def run():
        chunks = megatron_model.build(base, **layout)
        return work(swift_lora.apply(chunks, targets, r=12, lora_alpha=20, **settings))

    return ranks.launch(run, megatron_model.world_size(**layout), timeout=120)


@pytest.mark.parametrize(
    ("name", "layout", "settings"),
    [
        ("qwen3_moe-all", {"tp": 2, "ep": 2, "pp": 2, "grouped": True}, {}),
        ("mixtral-all", {"tp": 2, "ep": 2, "grouped": True}, {}),
        ("llama4-all", {"tp": 2, "ep": 2, "grouped": True}, {}),
        ("deepseek_v3-all", {"tp": 2, "grouped": True}, {"use_rslora": True}),
    ],
    ids=str,
)
def test_load_then_gather(name, layout, settings, tmp_path):
    found = case(name)
    base = tiny_models.build(found.base)

    def work(chunks):
        assert lora_bridge.load_into_megatron(chunks, found, model=found.base).unfilled == ()
        if gathered := lora_bridge.from_megatron(chunks):
            lora_bridge.convert(gathered, tmp_path / "back", to="peft")
        with torch.no_grad():
            return megatron_model.logits(chunks, torch.tensor(tiny_models.TOKENS))

    expected = tiny_models.logits(peft_loader.load(base, found.folder, strict=False))
    assert all((logits - expected).abs().max() < 1e-4 for logits in on_ranks(work, base, layout, **settings))
    assert (tiny_models.logits(base) - expected).abs().max() > 0.05
    assert_same_update(peft_loader.updates(found.base, tmp_path / "back"), found.update)


def test_gated_attention_and_delta_net_have_the_rows_of_swifts_own_export():
    config = tiny_models.CONFIGS["qwen3_5"]

    def work(chunks):
        fill(chunks)
        exported = swift_lora.exported_inputs(chunks[0])
        if gathered := lora_bridge.from_megatron(chunks, model=config):
            assert_identical(lora_bridge.convert(gathered, to="peft").tensors, exported)
        doubled = {key: 2 * value for key, value in exported.items()}
        settings = {"peft_type": "LORA", "r": 12, "lora_alpha": 20}
        lora_bridge.load_into_megatron(chunks, lora_bridge.open_adapter(doubled, config=settings, model=config))
        assert_identical(swift_lora.exported_inputs(chunks[0]), doubled)

    on_ranks(work, tiny_models.build(config), {"tp": 2}, ("linear_qkv", "in_proj"))


def test_what_is_no_plain_lora_is_not_passed_over():
    config = tiny_models.CONFIGS["qwen3"]

    def work(chunks):
        decoder = chunks[0].decoder
        decoder.final_layernorm = ModulesToSaveWrapper(decoder.final_layernorm, "default")
        with pytest.raises(LoraBridgeError, match="final_layernorm"):
            lora_bridge.from_megatron(chunks, model=config)
        assert lora_bridge.from_megatron(chunks, model=config, exclude=["final_layernorm"])
        decoder.layers[0].mlp.linear_fc1.merged_adapters.append("default")
        with pytest.raises(LoraBridgeError, match="merged into the base"):
            lora_bridge.from_megatron(chunks, model=config, exclude=["final_layernorm"])

    on_ranks(work, tiny_models.build(config), {})
