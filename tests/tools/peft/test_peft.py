"""Adapters that real PEFT saved, judged by the update that their writer computed and by the installed PEFT."""

import re

import pytest
import torch
from safetensors.torch import load_file

import lora_bridge
from tests.fixtures.real_configs import REAL_SIZES
from tests.judges import peft_loader, tiny_models
from tests.support import (
    CONFIG,
    LATEST,
    WEIGHTS,
    assert_identical,
    assert_same_update,
    case,
    cases,
    read_json,
    renamed,
    save_adapter,
    without,
)

SHARD = "adapter_model-01-of-01.safetensors"


def in_transformers_order(name, delta, config):
    """Megatron's row orders, undone here without the library."""
    if name.endswith("self_attn.q_proj") and "linear_num_key_heads" in config:
        return (
            delta.unflatten(0, (config["num_key_value_heads"], 2, -1, config["head_dim"])).transpose(1, 2).flatten(0, 3)
        )
    if name.endswith(("in_proj_qkvz", "in_proj_ba")):
        heads, value_heads = config["linear_num_key_heads"], config["linear_num_value_heads"]
        keys, values = heads * config["linear_key_head_dim"], value_heads * config["linear_value_head_dim"]
        parts = delta.split([keys, keys, values, values] if name.endswith("z") else value_heads)
        return torch.cat([part.unflatten(0, (heads, -1)) for part in parts], 1).flatten(0, 1)
    return delta.T if name == "embed_tokens" else delta


def updates_of_pairs(folder, found):
    """From a single shard, by the names of `found.update` less their prefix."""
    tensors, settings = load_file(folder / SHARD), read_json(folder / CONFIG)
    config = read_json(found.base / "config.json")
    deltas = {}
    for key, a in tensors.items():
        if key.endswith(".lora_A.weight"):
            assert len(a) == settings["r"]
            name = re.sub(r"^base_model\.model\.(model\.)?|\.lora_A\.weight$", "", key)
            delta = settings["lora_alpha"] / settings["r"] * tensors[key.replace("_A", "_B")].float() @ a.float()
            deltas[name] = in_transformers_order(name, delta, config.get("text_config", config))
    updates = {f"{name}.weight": delta for name, delta in deltas.items() if ".experts." not in name}
    for parent, part in {
        match.groups() for name in deltas if (match := re.match(r"(.*experts)\.0\.(gate|down)", name))
    }:
        gate, up, down = (
            torch.stack([deltas[f"{parent}.{e}.{leaf}_proj"] for e in range(4)])
            if f"{parent}.0.{leaf}_proj" in deltas
            else None
            for leaf in ("gate", "up", "down")
        )
        if part == "gate":
            gate = torch.stack([gate, up], 2 if found.about["model"] == "gpt_oss" else 1).flatten(1, 2)
        fused = gate if part == "gate" else down
        turned = found.about["model"].startswith(("gpt_oss", "llama4"))
        updates[f"{parent}.{'gate_up' if part == 'gate' else 'down'}_proj"] = fused.mT if turned else fused
    return updates


@pytest.mark.sweep
@pytest.mark.parametrize("found", cases(), ids=str)
def test_there_and_back(found, tmp_path):
    lora_bridge.convert(found, tmp_path / "megatron", to="megatron", **found.hints)
    expected = renamed(found.update, r"^(model\.|language_model\.)+", "")
    assert_same_update(updates_of_pairs(tmp_path / "megatron", found), expected)
    dtypes = {tensor.dtype for tensor in load_file(tmp_path / "megatron" / SHARD).values()}
    assert dtypes == {tensor.dtype for tensor in found.tensors.values()}

    lora_bridge.convert(tmp_path / "megatron", tmp_path / "back", to="peft", model=found.base)
    base = tiny_models.build(found.base)
    logits = tiny_models.logits(peft_loader.load(base, tmp_path / "back"))
    torch.testing.assert_close(logits, peft_loader.logits_with(found.base, found.update), atol=1e-4, rtol=0)
    assert (logits - tiny_models.logits(base)).abs().max() > 1e-2
    assert lora_bridge.check(found, **found.hints).ok


@pytest.mark.parametrize("found", [*cases(f"*-all-{LATEST}"), *cases("*-?[fp]16-*")], ids=str)
def test_a_standard_adapter_comes_back_bit_for_bit(found, tmp_path):
    there = lora_bridge.convert(found, tmp_path / "megatron", to="megatron", model=found.base)
    back = lora_bridge.convert(tmp_path / "megatron", tmp_path / "back", to="peft", model=found.base)
    assert_identical(load_file(tmp_path / "back" / WEIGHTS), found.tensors)
    assert (there.kept, back.kept) == ("bit-exact", "bit-exact")
    assert [back.config[field] for field in ("r", "lora_alpha")] == [found.config["r"], found.config["lora_alpha"]]


@pytest.mark.parametrize("found", [c for c in cases() if c.about["variant"] != "some_experts"], ids=str)
def test_writing_for_a_release_gives_what_that_release_wrote(found):
    versions = {"peft_version": found.about["peft"], "transformers_version": int(found.about["transformers"][0])}
    written = lora_bridge.convert(found, to="peft", **versions, **found.hints)
    assert_identical(written.tensors, without(found.tensors, r"base_layer\.weight"))


@pytest.mark.parametrize("variant", ["patterns", "rslora", "target_modules", "uneven_layers", "all_linear"])
def test_peft_output_keeps_each_modules_rank_and_scale(variant, tmp_path):
    found = case(f"qwen3_moe-{variant}")
    assert lora_bridge.convert(found, tmp_path / "out", to="peft", model=found.base).kept == "bit-exact"
    assert_same_update(peft_loader.updates(found.base, tmp_path / "out"), found.update)


def test_gate_and_up_with_their_own_a_fuse_at_twice_the_rank(tmp_path):
    found = case("qwen3_moe-per_expert-peft0.18.1-tf4.57.6")
    done = lora_bridge.convert(found, tmp_path / "out", to="peft", model=found.base, transformers_version=5)
    rank = found.config["r"]
    shapes = {key.split("layers.0.")[-1]: len(value) for key, value in load_file(tmp_path / "out" / WEIGHTS).items()}
    assert shapes["mlp.experts.base_layer.lora_A.weight"] == 4 * 2 * rank
    assert shapes["mlp.experts.lora_A.weight"] == 4 * rank
    assert (done.kept, done.changes, done.error) == ("same update", ("fused",), 0)
    assert_same_update(peft_loader.updates(found.base, tmp_path / "out"), found.update)
    again = lora_bridge.convert(tmp_path / "out", to="peft", transformers_version=4, model=found.base)
    assert_identical(again.tensors, found.tensors)


def test_as_that_are_equal_for_the_first_expert_alone_are_not_united(tmp_path):
    found = case("qwen3_moe-per_expert-peft0.18.1-tf4.57.6")
    tensors = found.tensors
    for key in tensors:
        if ".experts.0.up_proj.lora_A" in key:
            tensors[key] = tensors[key.replace("up_proj", "gate_proj")]
    source = found.copy(tmp_path / "source", tensors)
    lora_bridge.convert(source, tmp_path / "out", to="peft")
    assert_same_update(
        peft_loader.updates(found.base, tmp_path / "out"), peft_loader.updates(found.base, source, False)
    )


def test_experts_with_ranks_and_alphas_of_their_own(tmp_path):
    found = case("qwen3_moe-per_expert-peft0.18.1-tf4.57.6")
    tensors, expected, rank = found.tensors, found.update, found.config["r"]
    for layer in range(2):
        key = f"base_model.model.model.layers.{layer}.mlp.experts.2.down_proj.lora_"
        a, b = tensors[key + "A.weight"][: rank - 1], tensors[key + "B.weight"][:, : rank - 1]
        tensors |= {key + "A.weight": a, key + "B.weight": b}
        expected[f"model.layers.{layer}.mlp.experts.down_proj"][2] = 11 / (rank - 1) * b @ a
    patterns = {"rank_pattern": {"2.down_proj": rank - 1}, "alpha_pattern": {"experts.2.down_proj": 11}}
    lora_bridge.convert(found.copy(tmp_path / "source", tensors, **patterns), tmp_path / "out", to="peft")
    assert_same_update(peft_loader.updates(found.base, tmp_path / "out"), expected)


@pytest.mark.parametrize("spans", [(2048, 1024, 512, 2048), (1024, 2048, 2048, 512)], ids=["standard", "transposed"])
def test_both_orientations_at_the_geometry_of_qwen3_5_35b(spans):
    rank, parent = 2, "base_model.model.model.language_model.layers.7.mlp.experts"
    keys = [f"{parent}{wrapper}.lora_{factor}.weight" for wrapper in (".base_layer", "") for factor in "AB"]
    shapes = [(256 * rank, span) if index % 2 == 0 else (span, 256 * rank) for index, span in enumerate(spans)]
    fused = {key: tiny_models.seeded(key, shape) for key, shape in zip(keys, shapes, strict=True)}
    pairs, _ = lora_bridge.peft_to_megatron(fused, {"r": rank, "lora_alpha": 4}, model=REAL_SIZES["qwen3_5_moe_vl"])
    last = renamed(pairs, r"^base_model\.model\.model\.layers\.7\.mlp\.experts\.255\.|\.weight$", "")
    assert len(pairs) == 256 * 6
    assert (last["gate_proj.lora_A"].shape, last["gate_proj.lora_B"].shape) == ((rank, 2048), (512, rank))
    assert (last["down_proj.lora_A"].shape, last["down_proj.lora_B"].shape) == ((rank, 512), (2048, rank))


def test_shapes_outrank_the_stamp_and_squares_fall_back_on_it(tmp_path, caplog):
    old = case("olmoe-experts-peft0.18.1-tf5.6.2")
    restamped = lora_bridge.open_adapter(old.copy(tmp_path / "a", peft_version="0.22.0"))
    orientation = restamped.describe()["layout"]["orientation"]
    assert orientation["value"] == "transposed"
    assert "against the stamp" in orientation["evidence"]
    assert not caplog.text
    square = case("olmoe-gate_up-peft0.18.1-tf5.6.2")
    assert (
        "PEFT 0.18.1"
        in lora_bridge.open_adapter(square, model=square.base).describe()["layout"]["orientation"]["evidence"]
    )


def test_our_marker_settles_squares_whatever_the_stamp_says(tmp_path, caplog):
    square = case("olmoe-gate_up")
    lora_bridge.convert(square, tmp_path / "old", to="peft", peft_version="0.18.1", model=square.base)
    (tmp_path / "old" / CONFIG).write_text((square.folder / CONFIG).read_text())
    assert lora_bridge.diff(square, tmp_path / "old", model=square.base).same


@pytest.mark.parametrize("found", cases("refused/*"), ids=str)
def test_peft_output_carries_what_other_formats_cannot(found, tmp_path):
    lora_bridge.convert(found, tmp_path / "out", to="peft", model=found.base)
    assert_identical(load_file(tmp_path / "out" / WEIGHTS), found.tensors)
    theirs, ours = (peft_loader.load(found.base, folder, strict=False) for folder in (found.folder, tmp_path / "out"))
    assert_identical(ours.state_dict(), theirs.state_dict())
    assert torch.equal(tiny_models.logits(ours), tiny_models.logits(theirs))


def test_an_untrained_adapter_keeps_its_a_and_gets_a_note(tmp_path):
    found = case("qwen3_moe-all")
    tensors = {key: value * ("lora_A" in key) for key, value in found.tensors.items()}
    source = found.copy(tmp_path / "source", tensors)
    assert "all zeros" in lora_bridge.convert(source, tmp_path / "megatron", to="megatron").notes[0]
    back = lora_bridge.convert(tmp_path / "megatron", to="peft").tensors
    assert back.keys() == tensors.keys()
    assert all(torch.equal(back[key], tensors[key]) for key in tensors)
    report = lora_bridge.check(source)
    assert report.ok
    assert "all zeros" in report.notes[0]


@pytest.mark.parametrize(
    ("wishes", "kept", "tolerance"),
    [
        ({"rank": 8}, "same update", 1e-6),
        ({"alpha": 32}, "same update", 1e-6),
        ({"dtype": "bf16"}, "lossy", 1e-2),
        ({"dtype": torch.float64}, "same update", 1e-6),
    ],
)
def test_rank_alpha_and_dtype_on_request(wishes, kept, tolerance, tmp_path):
    found = case("qwen3_moe-all")
    done = lora_bridge.convert(found, tmp_path / "out", to="megatron", model=found.base, **wishes)
    assert_same_update(updates_of_pairs(tmp_path / "out", found), renamed(found.update, "^model.", ""), tolerance)
    assert (done.kept, done.config["r"]) == (kept, wishes.get("rank", found.config["r"]))
    assert done.config["lora_alpha"] == wishes.get("alpha", done.config["lora_alpha"])


def test_lowering_the_rank_needs_consent_and_reports_its_true_error(tmp_path):
    found = case("llama-all")
    with pytest.raises(lora_bridge.LoraBridgeError, match="lossy=True"):
        lora_bridge.convert(found, tmp_path / "out", to="peft", model=found.base, rank=2)
    done = lora_bridge.convert(found, tmp_path / "out", to="peft", model=found.base, rank=2, lossy=True)
    lowered = peft_loader.updates(found.base, tmp_path / "out")
    errors = [float((lowered[name] - delta).norm() / delta.norm()) for name, delta in found.update.items()]
    best = [float(torch.linalg.svdvals(delta)[2:].norm() / delta.norm()) for delta in found.update.values()]
    assert (done.kept, done.error) == ("lossy", pytest.approx(max(errors), rel=1e-4))
    assert errors == pytest.approx(best, rel=1e-4)


@pytest.mark.sweep
@pytest.mark.parametrize("found", [c for c in cases() if "with_base" not in str(c)], ids=str)
def test_the_verdict_for_peft_is_what_peft_does(found):
    verdict = lora_bridge.check(found, consumer="peft", shapes_only=True, **found.hints).verdict
    try:
        updates = peft_loader.updates(found.base, found.folder, strict=False)
    except (RuntimeError, ValueError):
        assert verdict == "refused"
        return
    wrong = [name for name, delta in updates.items() if not torch.allclose(delta, found.update[name], atol=1e-5)]
    assert verdict == ("misread" if wrong else "applied" if updates.keys() == found.update.keys() else "dropped")


def test_diff_finds_one_changed_expert(tmp_path):
    found = case("qwen3_moe-all")
    tensors = found.tensors
    tensors["base_model.model.model.layers.1.mlp.experts.lora_B.weight"][:, 2::4] *= 1.01
    changed = save_adapter(tmp_path / "changed", without(tensors, r"layers\.0.*o_proj"), found.config)
    result = lora_bridge.diff(found, changed, model=found.base, allow=["missing-layers"])
    assert not result.same
    assert [(m.module, m.expert, m.only_in, round(m.error, 4)) for m in result.modules] == [
        ("layers.0.self_attn.o_proj", None, "first", 1),
        ("layers.1.mlp.experts.down_proj", 2, None, 0.0099),
    ]
