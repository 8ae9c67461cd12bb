"""Full fine-tunes, as adapters. PEFT loads and merges each result, and torch's full SVD judges the pairs."""

import copy
import json
import warnings

import pytest
import torch
import torch.distributed as dist
from peft import PeftModel

import lora_bridge
from lora_bridge import LoraBridgeError
from lora_bridge.algebra.svd import leading_directions, squares_by_row
from lora_bridge.tools.table import formats
from tests.checkpoints import load_checkpoint, published_tensors, save_checkpoint
from tests.judges import peft_loader, ranks, tiny_models
from tests.judges.compressed import Compressed
from tests.judges.tiny_models import CONFIGS, seeded
from tests.support import DEVICES, case, edit_json, files, release_for
from tests.zoo import judging
from tests.zoo.shrinking import tiny_config

MOE = ("qwen3_moe", "mixtral", "gpt_oss", "deepseek_v3", "qwen3_next", "granitemoe", "minimax_m2", "nemotron_h")
ZOO = (*MOE, "llama4_text", "olmoe", "glm4_moe", "gpt2", "phi3", "gemma3n_text", "mistral3", "kimi_k25", "bloom")
WIDE = CONFIGS["llama"] | {"hidden_size": 128, "intermediate_size": 256, "head_dim": 64, "num_hidden_layers": 1}


def tune(model, folder, is_trained=lambda name: True, size=0.02):
    """An imitation of full fine-tuning: noise of full rank. Returns the two folders, and the tuned model."""
    model.save_pretrained(folder / "base")
    tuned = copy.deepcopy(model)
    with torch.no_grad():
        for name, parameter in tuned.named_parameters():
            if is_trained(name):
                parameter.add_(size * seeded(f"step {name}", parameter.shape))
    tuned.save_pretrained(folder / "tuned")
    return folder / "tuned", folder / "base", tuned


def in_layers(name):
    return name.endswith(("_proj.weight", "_proj"))


def relative_gap(found, expected, before):
    gaps = [
        float((found[name] - value).norm() / (value - before[name]).norm())
        for name, value in expected.items()
        if not value.equal(before[name])
    ]
    assert all(found[name].equal(value) for name, value in expected.items() if value.equal(before[name]))
    return max(gaps)


def merged_by_peft(model, adapter):
    with warnings.catch_warnings(action="ignore"):
        return PeftModel.from_pretrained(copy.deepcopy(model), adapter).merge_and_unload().state_dict()


@pytest.mark.sweep("qwen3_moe")
@pytest.mark.parametrize("model_type", ZOO)
def test_pefts_own_merge_gives_its_update_back(model_type, tmp_path):
    with warnings.catch_warnings(action="ignore"):
        run = judging.train(tiny_config(model_type), tmp_path, lora_alpha=1)
        tuned = copy.deepcopy(run.model)
        tuned.load_state_dict(run.merged)
        tuned.save_pretrained(tmp_path / "tuned")
    done = lora_bridge.extract(tmp_path / "tuned", tmp_path / "out", model=run.base, to="peft", rank=4)
    assert done.error < 1e-3 and done.share_kept > 0.9999
    assert relative_gap(merged_by_peft(run.model, done.path), run.merged, run.model.state_dict()) < 1e-3


@pytest.mark.sweep
@pytest.mark.parametrize("family", ["llama", "qwen2", "gpt_oss", "qwen3_next", "deepseek_v3", "qwen3_vl_moe", "tied"])
def test_all_that_is_no_pair_is_carried(family, tmp_path):
    model = tiny_models.build(CONFIGS["llama"] | {"tie_word_embeddings": True} if family == "tied" else family)
    tuned, base, expected = tune(model, tmp_path)
    done = lora_bridge.extract(tuned, tmp_path / "out", model=base, to="peft", rank=128)
    assert any(module.rank is None and module.share_kept == 1 for module in done.modules)
    assert relative_gap(merged_by_peft(model, done.path), expected.state_dict(), model.state_dict()) < 1e-3
    merged = lora_bridge.merge(done.path, tmp_path / "merged").path
    assert relative_gap(*map(load_checkpoint, (merged, tuned, base))) < 1e-3


def test_peft_keeps_the_norms_of_an_extracted_adapter_to_itself(tmp_path):
    model = tiny_models.build("llama")
    tuned, base, _ = tune(model, tmp_path)
    adapted = peft_loader.load(model, lora_bridge.extract(tuned, tmp_path / "out", model=base, to="peft").path)
    with adapted.disable_adapter():
        assert tiny_models.logits(adapted).equal(tiny_models.logits(model))


def test_new_tokens(tmp_path):
    model = tiny_models.build("llama")
    tuned, base, expected = tune(model, tmp_path)
    expected.resize_token_embeddings(model.config.vocab_size + 3, mean_resizing=False)
    expected.save_pretrained(tuned)
    done = lora_bridge.extract(tuned, tmp_path / "out", model=base, to="peft", rank=128)
    merged = load_checkpoint(lora_bridge.merge(done.path, tmp_path / "merged").path)
    torch.testing.assert_close(merged, load_checkpoint(tuned), atol=1e-5, rtol=0)
    with pytest.raises(LoraBridgeError, match="other tokens"):
        lora_bridge.extract(tuned, tmp_path / "served", model=base, to="vllm", lossy=True)


@pytest.mark.parametrize("to", list(formats()))
def test_every_target_gets_the_rank_and_the_report_is_true(to, tmp_path):
    tuned, base, _ = tune(tiny_models.build("qwen3_moe"), tmp_path, in_layers)
    done = lora_bridge.extract(tuned, tmp_path / "out", model=base, to=to, rank=4, **release_for(to))
    assert done.kept == "lossy" and done.share_kept < done.share_kept_at_twice < 1
    if to == "gguf":  # it is not read
        return
    assert {module["rank"] for module in lora_bridge.open_adapter(done.path).describe()["modules"]} == {4}
    merged, after, before = map(load_checkpoint, (lora_bridge.merge(done.path, tmp_path / "merged").path, tuned, base))
    lost, total = (sum(float((side[key] - after[key]).square().sum()) for key in after) for side in (merged, before))
    assert done.share_kept == pytest.approx((1 - lost / total) ** 0.5, abs=1e-4)


def test_what_a_server_cannot_hold_is_refused_and_each_way_out_works(tmp_path):
    tuned, base, _ = tune(tiny_models.build("qwen3_moe"), tmp_path)
    options = {"model": base, "to": "vllm", "rank": 64}
    with pytest.raises(LoraBridgeError, match=r"(?s)norm.*merge_rest.*lossy=True"):
        lora_bridge.extract(tuned, tmp_path / "out", **options)
    without = lora_bridge.extract(tuned, tmp_path / "without", lossy=True, **options)
    assert without.left_out > 0 and without.share_kept == pytest.approx((1 - without.left_out**2) ** 0.5, abs=1e-4)
    assert lora_bridge.check(without.path, consumer="vllm").verdict == "applied"
    whole = lora_bridge.extract(tuned, tmp_path / "whole", merge_rest=tmp_path / "new", **options)
    assert lora_bridge.check(whole.path, consumer="vllm").verdict == "applied"
    merged = lora_bridge.merge(whole.path, tmp_path / "merged").path
    assert relative_gap(*map(load_checkpoint, (merged, tuned, base))) < 1e-3


@pytest.mark.parametrize("held", [2**26, 1])
def test_a_vocabulary_becomes_a_pair_for_a_server(held, tmp_path, monkeypatch):
    monkeypatch.setattr("lora_bridge.weights.low_rank.HELD_ELEMENTS", held)
    monkeypatch.setattr("lora_bridge.weights.update.TILE_ELEMENTS", 200)
    tuned, base, _ = tune(tiny_models.build("llama"), tmp_path, lambda name: "norm" not in name)
    done = lora_bridge.extract(tuned, tmp_path / "out", model=base, to="vllm", rank=64)
    assert relative_gap(*map(load_checkpoint, (lora_bridge.merge(done.path, tmp_path / "m").path, tuned, base))) < 1e-3


def test_only_what_changed_and_is_wanted_gets_a_pair(tmp_path):
    tuned, base, _ = tune(tiny_models.build("llama"), tmp_path, lambda name: "q_proj" in name or "0.mlp" in name)
    done = lora_bridge.extract(tuned, model=base, to="peft", exclude=["up_proj"])
    names = {key.split(".layers.")[1].partition(".lora_")[0] for key in done.tensors}
    assert names == {"0.self_attn.q_proj", "1.self_attn.q_proj", "0.mlp.gate_proj", "0.mlp.down_proj"}
    assert done.modules[0].name.endswith("up_proj.weight") and done.modules[0].share_kept == 0 < done.left_out


def test_max_error_gives_each_module_its_own_rank(tmp_path):
    model, wanted = tiny_models.build(WIDE), {"q_proj": 3, "o_proj": 20, "up_proj": 40}
    tuned, base, changed = tune(model, tmp_path, lambda name: False)
    with torch.no_grad():
        for name, weight in changed.named_parameters():
            if rank := wanted.get(name.split(".")[-2]):
                b, a = (torch.linalg.qr(seeded(f"{name} {size}", (size, rank))).Q for size in weight.shape)
                weight.add_(0.1 * b @ a.T)
    changed.save_pretrained(tuned)
    done = lora_bridge.extract(tuned, tmp_path / "out", model=base, to="peft", max_error=1e-4)
    assert {module.name.rpartition(".")[2]: module.rank for module in done.modules} == wanted
    assert relative_gap(merged_by_peft(model, done.path), changed.state_dict(), model.state_dict()) < 1e-4
    padded = lora_bridge.convert(done.path, tmp_path / "mixed", to="peft", lossy=True, max_error=0.4)
    modules = lora_bridge.open_adapter(padded.path).describe()["modules"]
    assert sorted(module["rank"] for module in modules) == [3, 17, 34] and padded.error <= 0.4
    assert lora_bridge.diff(done.path, padded.path).error == pytest.approx(padded.error, rel=1e-3)


def test_the_two_may_hold_their_experts_differently(tmp_path):
    found = case("qwen3_moe-all")
    base = save_checkpoint(tmp_path / "base", published_tensors(found, stacked=False), found.base)
    stacked = save_checkpoint(tmp_path / "stacked", published_tensors(found), found.base)
    tuned = lora_bridge.merge(found, tmp_path / "tuned", model=stacked).path
    done = lora_bridge.extract(tuned, tmp_path / "out", model=base, to="peft", rank=16)
    merged = lora_bridge.merge(done.path, tmp_path / "merged", model=stacked).path
    assert relative_gap(*map(load_checkpoint, (merged, tuned, stacked))) < 1e-3


@pytest.mark.parametrize("form", ["bfloat16", "FP8_BLOCK", "W4A16"])
def test_rounding_noise_is_told_apart_from_the_update(form, tmp_path):
    model = tiny_models.build(WIDE).bfloat16().float()
    _, base, exact = tune(model, tmp_path, in_layers, size={"bfloat16": 5e-4, "FP8_BLOCK": 5e-3, "W4A16": 2e-2}[form])
    exact, before = exact.state_dict(), model.state_dict()
    if form == "bfloat16":
        stored, fields = {key: value.bfloat16() for key, value in exact.items()}, {}
        decoded = stored
    else:
        stored, fields = Compressed(form).compress(exact), {"quantization_config": Compressed(form).config}
        decoded = Compressed(form).decompress(stored)
    noise, total = (sum(float((decoded[key] - side[key]).square().sum()) for key in exact) for side in (exact, before))
    tuned = save_checkpoint(tmp_path / "stored", stored, base, **fields)
    done = lora_bridge.extract(tuned, model=base, to="peft", rank=256, dtype="float32")
    assert 0.1 < done.noise == pytest.approx((noise / total) ** 0.5, rel=0.25) and done.share_kept > 0.999


def test_bad_pairs_of_checkpoints_are_refused_with_the_cause(tmp_path, cli):
    model = tiny_models.build("llama")
    tuned, base, changed = tune(model, tmp_path, in_layers)
    copy.deepcopy(model).bfloat16().save_pretrained(tmp_path / "cast")
    tiny_models.build("qwen3_moe").save_pretrained(tmp_path / "other")
    type(model)(model.config).save_pretrained(tmp_path / "unrelated")
    changed.model.layers[1].mlp.up_proj.weight.data[0, 0] = torch.nan
    changed.save_pretrained(tmp_path / "diverged")
    causes = {"base": "same weights", "cast": "same weights", "other": "different models", "unrelated": "unrelated"}
    for name, cause in (causes | {"diverged": "NaN", "absent": "does not exist"}).items():
        done = cli("extract", tmp_path / name, tmp_path / "out", "--model", base, "--to", "peft")
        assert done.status == 1 and cause in done.err and not (tmp_path / "out").exists(), name
    for flags, cause in ((["--rank", 4, "--max-error", 0.1], "not both"), (["--device", "cuda:99"], "no device")):
        assert cause in cli("extract", tuned, tmp_path / "out", "--model", base, "--to", "peft", *flags).err
    assert "overlaps" in cli("extract", tuned, base, "--model", base, "--to", "peft", "--force").err
    done = cli("extract", tuned, tmp_path / "out", "--model", base, "--to", "vllm", "--rank", 4, "--json")
    assert 0 < json.loads(done.out)["modules"][0]["share_kept"] < 1
    edit_json(tuned / "config.json", rms_norm_eps=0.5)
    assert "config.json" in cli("extract", tuned, tmp_path / "new", "--model", base, "--to", "vllm").err


def test_threads_and_ranks_give_the_same_bytes(tmp_path):
    tuned, base, _ = tune(tiny_models.build("qwen3_moe"), tmp_path)

    def extract(name, **options):
        return lora_bridge.extract(tuned, tmp_path / name, model=base, to="peft", rank=2, **options).share_kept

    alone = extract("alone", jobs=1)
    assert [extract("threads", jobs=3), *ranks.launch(lambda: extract("ranks", group=dist.group.WORLD), 3)] == [
        alone
    ] * 4
    assert files(tmp_path / "alone") == files(tmp_path / "threads") == files(tmp_path / "ranks")


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("decay", [0, 0.25, 1], ids=["noise", "slow", "fast"])
@pytest.mark.parametrize("rank", [4, 32])
def test_the_svd_keeps_99_percent_of_the_norm_that_the_full_one_keeps(rank, decay, device):
    matrix = (seeded("matrix", (2, 384, 768)) * torch.arange(1, 385)[:, None] ** -float(decay)).to(device)
    found = leading_directions(lambda: matrix.split(100, 1), squares_by_row(matrix), 768, rank, seed=0)
    best = torch.linalg.svdvals(matrix)[:, :rank].norm(dim=1)
    lost = (matrix - found.b[..., :rank] @ found.a[:, :rank]).square().sum((1, 2))
    assert ((matrix.square().sum((1, 2)) - lost).sqrt() > 0.99 * best).all()
