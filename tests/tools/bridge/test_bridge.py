"""Megatron-Bridge's real LoRA modules, trainer checkpointing and forward pass, on gloo ranks."""

import re

import peft
import pytest
import torch

import lora_bridge
from lora_bridge import LoraBridgeError, refit
from tests.checkpoints import load_checkpoint, published_tensors, save_checkpoint
from tests.fixtures import make_bridge
from tests.judges import bridge_lora, bridge_model, megatron_model, peft_loader, ranks, tiny_models
from tests.support import assert_identical, assert_same_update, case, deepened, without

pytestmark = pytest.mark.suite("bridge")

IDS = torch.tensor(tiny_models.TOKENS)
QWEN = case("qwen3_moe-all")
LINEARS = ["linear_qkv", "linear_proj", "linear_fc1", "linear_fc2", "in_proj", "out_proj"]
LINEARS += [f"linear_{name}_proj" for name in ("q_down", "q_up", "kv_down", "kv_up")]
PER_EXPERT = {"dim": 12, "alpha": 32, "share_expert_adapters": False, "target_modules": LINEARS}


SEQUENTIAL = {"moe_grouped_gemm": False}


def on_ranks(work, base, layout, kind="LoRA", build=bridge_model.build, **settings):
    def run():
        return work(bridge_lora.apply(build(base, **layout), kind, **settings))

    return ranks.launch(run, megatron_model.world_size(**layout), timeout=120)


def assert_pefts_logits(results, base, folder):
    expected = tiny_models.logits(peft_loader.load(base, folder, strict=False))
    assert all((logits - expected).abs().max() < 1e-4 for logits in results)
    assert (tiny_models.logits(base) - expected).abs().max() > 0.05


@pytest.mark.parametrize(
    ("name", "layout", "kind", "settings"),
    [
        ("qwen3_moe-all", {"tp": 2} | SEQUENTIAL, "LoRA", {}),
        ("qwen3_moe-all", {"ep": 2}, "LoRA", {}),
        ("qwen3_moe-all", {"pp": 2}, "LoRA", {}),
        ("qwen3_moe-all", {"tp": 2, "ep": 2, "pp": 2}, "LoRA", {}),
        ("qwen3_moe-all", {"pp": 2, "vpp": 2}, "LoRA", {}),
        ("qwen3_moe-all", {"tp": 2, "etp": 2}, "LoRA", {"target_modules": LINEARS[:3]}),
        ("qwen3_moe-all", {"ep": 2}, "LoRA", {"normalize_moe_lora": True}),
        ("qwen3_moe-all", {"tp": 2, "ep": 2} | SEQUENTIAL, "CanonicalLoRA", {"dim": 4}),
        ("qwen3_moe-all_linear", {"tp": 2}, "LoRA", {"target_modules": [*LINEARS, "router"]}),
        ("qwen3_5_moe-all", {"tp": 2, "ep": 2}, "LoRA", {}),
        ("qwen3_5_moe-all", {"pp": 2}, "LoRA", {}),
    ],
    ids=str,
)
def test_load_then_gather(name, layout, kind, settings, tmp_path):
    found = case(name)
    # At expert TP 2, Bridge's linear_fc2 cannot compute B·A: see the refusal below.
    tensors = without(found.tensors, r"experts\.lora") if "etp" in layout else found.tensors
    fields = {"target_parameters": ["experts.gate_up_proj"]} if "etp" in layout else {}
    tensors = {key.replace("experts.base_layer", "experts") if fields else key: value for key, value in tensors.items()}
    source = (
        deepened(found, tmp_path / "source") if "vpp" in layout else found.copy(tmp_path / "source", tensors, **fields)
    )
    base = tiny_models.build(source / "base" if "vpp" in layout else found.base)
    settings = (PER_EXPERT if kind == "LoRA" else without(PER_EXPERT, "target")) | settings
    last = megatron_model.world_size(**layout) - 1

    def work(chunks):
        assert lora_bridge.load_into_megatron(chunks, source).unfilled == ()
        gathered = lora_bridge.from_megatron(chunks, dst=last)
        assert (gathered is not None) == (torch.distributed.get_rank() == last)
        if gathered:
            lora_bridge.convert(gathered, tmp_path / "back", to="peft")
        return megatron_model.logits(chunks, IDS).detach()

    results = on_ranks(work, base, layout, kind, **settings)
    assert_pefts_logits(results, base, source)
    assert_pefts_logits(results, base, tmp_path / "back")


@pytest.mark.parametrize(
    "name", ["shared_tp2_ep2", "shared_outer", "per_expert_etp2", "router_output_tp2", "shared_expert_overlap_tp2"]
)
def test_gathering_noise_gives_megatrons_logits(name, tmp_path):
    """The adapters are filled with no knowledge of layouts, so a mistake that loading shares cannot cancel."""
    about = make_bridge.CASES[name]
    base = tiny_models.build(about.model)

    def work(chunks):
        with torch.no_grad():
            make_bridge.fill(chunks)
        if gathered := lora_bridge.from_megatron(chunks, model=base.config, expert_fc2="as-trained"):
            lora_bridge.convert(gathered, tmp_path / "out", to="peft")
        logits = megatron_model.logits(chunks, IDS).detach()
        torch.distributed.barrier()
        if "etp" not in name:  # and back in, shared factors included
            lora_bridge.load_into_megatron(chunks, tmp_path / "out", model=base.config, expert_fc2="as-trained")
            torch.testing.assert_close(megatron_model.logits(chunks, IDS), logits)
        return logits

    results = on_ranks(work, base, about.layout, build=megatron_model.build, **{"dim": 4, "alpha": 12} | about.settings)
    assert_pefts_logits(results, base, tmp_path / "out")


@pytest.mark.parametrize(
    ("layout", "settings", "options", "message"),
    [
        ({"ep": 2}, {"share_expert_adapters": True}, {}, "share_expert_adapters=False"),
        ({"tp": 2}, {"dim": 4}, {}, "needs 9 there"),
        ({"pp": 2}, {"target_modules": LINEARS[1:]}, {}, "linear_qkv has no place"),
        ({"tp": 2, "etp": 2}, {}, {}, "blockdiag"),
        ({"tp": 2, "etp": 2}, {}, {"expert_fc2": "as-trained"}, "expert TP 1"),
        ({"tp": 2}, {}, {"fold": True}, "Drop fold"),
    ],
    ids=str,
)
def test_refusals_leave_every_rank_untouched(layout, settings, options, message):
    def work(chunks):
        before = [parameter.clone() for parameter in chunks[0].parameters()]
        with pytest.raises(LoraBridgeError, match=message):
            lora_bridge.load_into_megatron(chunks, QWEN, model=QWEN.base, **options)
        return all(map(torch.equal, before, chunks[0].parameters()))

    assert on_ranks(work, tiny_models.build(QWEN.base), layout, **PER_EXPERT | settings) == [True, True]


def test_unfilled_modules_are_reported_do_nothing_and_can_still_learn():
    found, base = case("qwen3_moe-down"), tiny_models.build(QWEN.base)

    def work(chunks):
        with torch.no_grad():
            make_bridge.fill(chunks)
        unfilled = lora_bridge.load_into_megatron(chunks, found, model=found.base).unfilled
        assert "layers.1.self_attn.o_proj" in unfilled
        assert len(unfilled) == 6
        assert all(value.all() for name, value in chunks[0].named_parameters() if "linear_in" in name)
        return megatron_model.logits(chunks, IDS).detach()

    assert_pefts_logits(on_ranks(work, base, {"pp": 2}, **PER_EXPERT), base, found.folder)


def test_replicas_that_drifted_apart_are_not_gathered():
    def work(chunks):
        with torch.no_grad():
            make_bridge.fill(chunks)
            chunks[0].decoder.layers[1].mlp.experts.linear_fc1.adapter.linear_in.weight += torch.distributed.get_rank()
        with pytest.raises(LoraBridgeError, match=r"replicas of decoder\.layers\.1\.mlp\.experts\.linear_fc1"):
            lora_bridge.from_megatron(chunks, model=QWEN.base)
        return True

    assert all(on_ranks(work, tiny_models.build(QWEN.base), {"ep": 2}, dim=4))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_weights_merged_from_live_shards_are_those_merged_offline(dtype, tmp_path):
    weights, base = published_tensors(QWEN, dtype), tiny_models.build(QWEN.base)
    folder = save_checkpoint(tmp_path / "base", weights, QWEN.base)

    def work(chunks):
        with torch.no_grad():
            make_bridge.fill(chunks)
        if not (gathered := lora_bridge.from_megatron(chunks, model=folder)):
            return None
        lora_bridge.convert(gathered, tmp_path / "export", to="vllm")
        return dict(refit.WeightStream(weights, gathered, keep_stacked=True))

    live = on_ranks(work, base, {"tp": 2, "ep": 2, "pp": 2}, **PER_EXPERT)[0]
    offline = load_checkpoint(lora_bridge.merge(tmp_path / "export", tmp_path / "merged", model=folder).path)
    assert_identical(live, offline)
    log_probabilities = []
    for merged in (live, offline, weights):
        base.load_state_dict(merged)
        log_probabilities.append(tiny_models.logits(base).log_softmax(-1))
    k3 = [(gap.exp() - 1 - gap).mean() for gap in (other - log_probabilities[0] for other in log_probabilities[1:])]
    assert k3[0] == 0 < k3[1]
    if dtype == torch.float32:
        update = {name: offline[name] - weights[name] for name in QWEN.update}
        assert_same_update(update, peft_loader.updates(QWEN.base, tmp_path / "export", strict=False))


@pytest.mark.parametrize("given", ["one chunk", "one stage"])
def test_part_of_a_pipeline_is_not_gathered(given, tmp_path):
    folder = deepened(QWEN, tmp_path)

    def work(chunks):
        alone = [torch.distributed.new_group([rank]) for rank in range(2)][torch.distributed.get_rank()]
        part = {"chunks": chunks[0]}
        if given == "one stage":
            part = {"chunks": chunks, "group": alone, "dst": torch.distributed.get_rank()}
        with pytest.raises(LoraBridgeError, match="only part of the model: no rank has layer"):
            lora_bridge.from_megatron(**part, model=folder / "base")
        return True

    assert all(on_ranks(work, tiny_models.build(folder / "base"), {"pp": 2, "vpp": 2}, **PER_EXPERT))


@pytest.mark.parametrize("layout", [{}, SEQUENTIAL, {"ep": 2}, {"ep": 4}], ids=str)
def test_experts_that_the_adapter_lacks_are_reported_and_can_still_learn(layout):
    found = case("qwen3_moe-some_experts-peft0.18.1-tf4.57.6")
    present = {re.search(r"layers\.(\d)\.mlp\.experts\.(\d)", key).groups() for key in found.tensors if "down" in key}
    absent = {(str(layer), str(expert)) for layer in range(2) for expert in range(4)} - present

    def work(chunks):
        unfilled = lora_bridge.load_into_megatron(chunks, found, model=found.base).unfilled
        assert set(re.findall(r"layers\.(\d)\.mlp\.experts\.down_proj of expert (\d)", " ".join(unfilled))) == absent
        assert all(value.all() for name, value in chunks[0].named_parameters() if "linear_in" in name)
        return megatron_model.logits(chunks, IDS).detach()

    expected = peft_loader.logits_with(found.base, found.update)
    results = on_ranks(work, tiny_models.build(found.base), layout, **PER_EXPERT)
    assert absent and all((logits - expected).abs().max() < 1e-4 for logits in results)


@pytest.mark.parametrize("kind", ["CanonicalLoRA", "LoRA"])
def test_fewer_key_value_heads_than_ranks(kind, tmp_path):
    config = tiny_models.CONFIGS["qwen3"] | {"num_key_value_heads": 1}
    base = tiny_models.build(config)

    def work(chunks):
        with torch.no_grad():
            make_bridge.fill(chunks)
        bridge_lora.save(chunks, tmp_path / "saved")
        if kind == "CanonicalLoRA":
            with pytest.raises(LoraBridgeError, match="fewer key-value heads"):
                lora_bridge.from_megatron(chunks, model=config)
            with pytest.raises(LoraBridgeError, match="fewer key-value heads"):
                lora_bridge.load_into_megatron(chunks, tmp_path / "source", model=config)
        return megatron_model.logits(chunks, IDS).detach()

    peft.get_peft_model(tiny_models.build(config), peft.LoraConfig(r=4)).save_pretrained(tmp_path / "source")
    results = on_ranks(work, base, {"tp": 2}, kind, dim=4)
    if kind == "CanonicalLoRA":
        with pytest.raises(LoraBridgeError, match="fewer key-value heads"):
            lora_bridge.open_adapter(tmp_path / "saved", model=config)
    else:
        lora_bridge.convert(tmp_path / "saved", tmp_path / "out", to="peft", model=config)
        assert_pefts_logits(results, base, tmp_path / "out")
