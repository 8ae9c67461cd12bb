"""vLLM's own model classes and LoRA manager as the judge. No kernel runs: updates are read back from its buffers."""

import re
import shlex

import pytest
import torch
from vllm.config import LoRAConfig

import lora_bridge
from lora_bridge import refit
from tests.checkpoints import published_tensors, save_checkpoint
from tests.judges import peft_loader, tiny_models, vllm_loader
from tests.serving.bent import BY_EXPERT, bend, drop, export, outcome, rename
from tests.support import LATEST, assert_same_update, case, cases, without

EVERY_FAMILY = cases(f"*-all-{LATEST}")


def server_for(server, found):
    flags = {"enable_embedding_modules": True} if "embeddings" in str(found) else {}
    return server(case(f"{found.about['model']}-all").base, **flags)


@pytest.mark.parametrize("found", cases(), ids=str)
def test_vllm_holds_exactly_the_sources_update(found, server, tmp_path):
    if found.about["variant"] == "router" and found.about["model"] == "deepseek_v3" and len(found.update) == 1:
        with pytest.raises(lora_bridge.LoraBridgeError, match=r"mlp\.gate"):
            lora_bridge.convert(found, to="vllm", **found.hints)
        return
    done, expected = export(found, "vllm", tmp_path / "out")
    assert_same_update(server_for(server, found).updates(done.path), expected)
    assert lora_bridge.check(done.path, consumer="vllm", model=found.base).verdict == "applied"
    assert not {"rank_pattern", "alpha_pattern", "use_rslora"} & done.config.keys()  # vLLM 0.19 would ignore them


@pytest.mark.parametrize("rank", [3, 9, 200])
def test_the_printed_rank_is_one_that_vllm_takes(rank, tmp_path):
    found = case("qwen3_moe-embeddings")
    done = lora_bridge.convert(found, tmp_path / "my adapter", to="vllm", model=found.base, rank=rank)
    words = shlex.split(done.next_step)
    assert LoRAConfig(max_lora_rank=int(words[words.index("--max-lora-rank") + 1])).max_lora_rank >= rank
    assert "--enable-lora-embedding-modules" in words
    assert words[-1] == f"adapter={tmp_path}/my adapter"


@pytest.mark.parametrize("found", cases(), ids=str)
def test_the_verdict_on_real_peft_files_is_what_vllm_does(found, server):
    report = lora_bridge.check(found, consumer="vllm", shapes_only=True, **found.hints)
    assert report.verdict == outcome(lambda: server_for(server, found).updates(found.folder), found.update)


BENT = {
    "language_model on a text model": (
        "qwen3_moe-all",
        "vllm",
        rename(r"\.layers", ".language_model.layers"),
        {},
        "dropped",
    ),
    "no model prefix": ("qwen3-all", None, rename(r"model\.layers", "layers"), {}, "dropped"),
    "a text path on a multimodal model": ("qwen3_5_vl-all", None, rename(r"language_model\.", ""), {}, "applied"),
    "no PEFT prefix": ("llama-all", None, rename(r"base_model\.model\.", ""), {}, "applied"),
    "Mixtral's experts under mlp": ("mixtral-all", "vllm", rename("block_sparse_moe", "mlp"), {}, "dropped"),
    "B packed by expert": ("qwen3_5_moe_vl-all", None, *BY_EXPERT, "misread"),
    "an r that is not the tensors'": ("qwen3-all", None, dict, {"r": 8}, "misread"),
    "a fused r that is not the tensors'": ("gpt_oss-all", None, dict, {"r": 8}, "misread"),
    "a layer past the end": ("qwen3-all", None, rename(r"layers\.1", "layers.7"), {}, "dropped"),
    "an MTP layer": ("qwen3-all", None, rename(r"model\.layers\.1", "mtp.layers.0"), {}, "dropped"),
    "only the inner wrapper": ("gpt_oss-all", None, drop(r"experts\.lora"), {}, "dropped"),
    "a missing expert": ("qwen3_moe-all", "vllm", drop(r"experts\.2\."), {}, "refused"),
    "no down_proj": ("qwen3_moe-all", "vllm", drop("down_proj"), {}, "refused"),
    "the adapter's name": ("llama-all", None, rename(r"\.weight", ".default.weight"), {}, "refused"),
    "a bias setting with no biases": ("llama-all", None, dict, {"bias": "all"}, "refused"),
    "PiSSA": ("llama-all", None, dict, {"init_lora_weights": "pissa"}, "refused"),
    "DoRA": ("llama-all", None, dict, {"use_dora": True}, "refused"),
}


@pytest.mark.parametrize("name", BENT)
def test_the_verdict_on_bent_files_is_what_vllm_does(name, server, tmp_path):
    found, folder = bend(*BENT[name][:4], tmp_path / "bent")
    report = lora_bridge.check(folder, consumer="vllm")
    assert report.verdict == outcome(lambda: server_for(server, found).updates(folder), found.update) == BENT[name][-1]
    assert report.ok == (report.verdict == "applied")


@pytest.mark.parametrize("name", ["mixtral-all", "qwen3_moe-all_linear", "llama4-all", "deepseek_v3-all"])
def test_the_printed_command_mends_it(name, server, cli, tmp_path):
    found = case(name)
    report = lora_bridge.check(found.copy(tmp_path / "as it is"), consumer="vllm")
    assert cli(*shlex.split(report.command)[1:]).status == 0
    expected = without(found.update, r"mlp\.gate\.|kv_b_proj")
    assert_same_update(server_for(server, found).updates(tmp_path / "as it is-vllm"), expected)


def test_shards_and_sglang_exports_are_refused(server, tmp_path):
    found = case("qwen3_5_vl-all")
    for to in ("megatron", "sglang"):
        folder = export(found, to, tmp_path / to)[0].path
        verdict = lora_bridge.check(folder, consumer="vllm", model=found.base).verdict
        assert verdict == outcome(lambda: server_for(server, found).updates(folder), {}) == "refused"  # noqa: B023


@pytest.mark.parametrize("lora", [False, True], ids=["plain", "LoRA enabled"])
@pytest.mark.parametrize("found", EVERY_FAMILY, ids=str)
def test_load_weights_takes_the_stream_and_ends_with_pefts_merge(found, lora, tmp_path):
    model = tiny_models.build(found.base)
    towers = "visual|vision|multi_modal"  # the judge builds the language model alone
    in_memory = without(model.state_dict(), towers)
    on_disk = save_checkpoint(tmp_path / "base", without(published_tensors(found), towers), found.base)
    expected = peft_loader.load(model, found.folder, strict=False).merge_and_unload().state_dict()
    for base, keep_stacked in ((in_memory, False), (on_disk, True)):
        options = {"model": found.base, "lora_enabled": lora, "bucket_bytes": 9000}
        try:
            stream = refit.WeightStream(base, found, keep_stacked=keep_stacked, **options)
        except lora_bridge.LoraBridgeError as error:
            assert re.search("mixtral|deepseek|llama4", str(error))
            stream = refit.WeightStream(base, found, **options)
        engine = vllm_loader.Server(str(found.base), lora=lora)
        for bucket in stream.buckets():
            engine.load_weights(bucket)
        assert [name for name in engine.never_loaded() if not re.search(towers, name)] == []
        held = engine.weights()
        assert held.keys() >= found.update.keys()
        torch.testing.assert_close(held, {name: expected[name] for name in held}, atol=1e-6, rtol=1e-5)
