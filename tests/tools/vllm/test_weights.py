"""Weight streams into vLLM's engine: after its reload, its log-probabilities must be those of PEFT's merge."""

import re

import pytest

import lora_bridge
from lora_bridge import refit
from tests.checkpoints import published_tensors, save_checkpoint
from tests.judges import peft_loader
from tests.judges.vllm_bases import PROMPT, base_of
from tests.support import LATEST, cases, without

pytestmark = pytest.mark.suite("vllm")

TOWERS = "visual|vision|multi_modal"  # the engine holds the language model alone


@pytest.mark.parametrize("lora", [False, True], ids=["plain", "LoRA enabled"])
@pytest.mark.parametrize("found", cases(f"*-all-{LATEST}"), ids=str)
@pytest.mark.sweep
def test_load_weights_takes_the_stream_and_ends_with_pefts_merge(found, lora, monkeypatch, tmp_path):
    monkeypatch.setenv("VLLM_RELOAD_MODE", "layerwise" if lora else "direct")  # as its weight transfer chooses
    base = base_of(found.about["model"])
    in_memory = without(base.model.state_dict(), TOWERS)
    on_disk = save_checkpoint(tmp_path / "base", without(published_tensors(found), TOWERS), found.base)
    expected = peft_loader.load(base.model, found.folder, strict=False).merge_and_unload()
    for weights, keep_stacked in ((in_memory, False), (on_disk, True)):
        options = {"model": found.base, "lora_enabled": lora, "bucket_bytes": 9000}
        try:
            stream = refit.WeightStream(weights, found, keep_stacked=keep_stacked, **options)
        except lora_bridge.LoraBridgeError as error:
            assert re.search("mixtral|deepseek|llama4|gpt_oss", str(error))
            stream = refit.WeightStream(weights, found, **options)
        # It starts with random weights, so a tensor that does not arrive shows.
        with base.engine("--enable-lora" if lora else "", load_format="dummy") as engine:
            engine.reload(stream.buckets())
            scores = engine.score(PROMPT)
        assert base.agrees(scores, expected)


@pytest.mark.parametrize(
    ("family", "target"),
    [
        ("qwen2", "q_proj"),  # whose bias is in the fused layer too
        ("qwen2", "up_proj"),
        ("gemma4", "q_proj"),
        ("gpt_oss", "o_proj"),
        ("qwen2_moe", "shared_expert.gate_proj"),
        ("qwen3_moe", "experts.down_proj"),
        ("gpt_oss", "experts.down_proj"),
        ("qwen3_vl_moe", "experts.gate_up_proj"),
        ("qwen3_5", "in_proj_qkv"),
        ("qwen3_5", "in_proj_b"),
        ("deepseek_v3", "q_a_proj"),
        ("deepseek_v3", "kv_b_proj"),
    ],
)
@pytest.mark.sweep
def test_only_changed_leaves_the_rest_of_a_fused_layer_as_it_was(family, target, tmp_path):
    base = base_of(family)
    kind = "target_parameters" if target.startswith("experts.") else "target_modules"
    expected = base.adapt(tmp_path, **{kind: [target]}).merge_and_unload()
    adapter = lora_bridge.open_adapter(tmp_path, orientation="standard")  # gpt-oss's down_proj is square
    stream = refit.WeightStream(base.checkpoint, adapter, only_changed=True, lora_enabled=True)
    assert len(stream.metadata) < len(refit.WeightStream(base.checkpoint, lora_enabled=True).metadata)
    with base.engine() as engine:
        engine.reload(stream.buckets())
        scores = engine.score(PROMPT)
    assert base.agrees(scores, expected)
