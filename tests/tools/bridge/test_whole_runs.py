"""What a run of Bridge holds besides the language model's pairs: MTP layers, a tower, routers' biases and its base."""

import re

import pytest
import torch
from safetensors.torch import load_file

import lora_bridge
from lora_bridge import LoraBridgeError
from tests.fixtures import make_bridge
from tests.judges import bridge_lora, bridge_model, megatron_model, mtp_weights, peft_loader, ranks, tiny_models
from tests.support import assert_identical, without
from tests.tools.bridge.test_families import IDS, adapted, base_of, build, resume

# isort: split
from megatron.core.distributed.finalize_model_grads import _update_router_expert_bias, reset_model_temporary_tensors

pytestmark = pytest.mark.suite("bridge")


def with_bare_lora(base, **layout):
    chunks = bridge_lora.apply(bridge_model.Recipe(base, **layout).build(), dim=4, alpha=8)
    make_bridge.fill(chunks)
    return chunks


def frozen_weights(chunks):
    return {key: value.detach().clone() for key, value in chunks[0].named_parameters()}


@pytest.mark.parametrize(
    ("name", "layout"), [("glm4_moe", {"ep": 2}), ("qwen3_5_moe_vl", {"tp": 2}), ("qwen3_vl_moe", {}), ("qwen3_vl", {})]
)
def test_the_default_lora_goes_from_bridge_to_bridge_whole_and_merges_as_it_folds(name, layout, tmp_path):
    adapted(name, tmp_path)
    base = tmp_path / "base" if "qwen3_vl" in name else mtp_weights.add_to(tmp_path / "base")
    world = megatron_model.world_size(**layout)

    def train():
        chunks = with_bare_lora(base, **layout)
        bridge_lora.save(chunks, tmp_path / "trained")
        held = {
            key: value for key, value in chunks[0].state_dict().items() if re.search("adapter.*weight|expert_bias", key)
        }
        (tmp_path / "ranks").mkdir(exist_ok=True)  # an imitation of miles's files
        torch.save(held, tmp_path / "ranks" / f"adapter_megatron_rank{torch.distributed.get_rank()}.pt")
        gathered = lora_bridge.from_megatron(chunks, model=base)
        return gathered and lora_bridge.diff(gathered, tmp_path / "trained").same

    assert ranks.launch(train, world)[0]
    stated = {"model": base, "source_alpha": 8, "expert_fc2": "as-stored"}
    assert lora_bridge.diff(tmp_path / "ranks", tmp_path / "trained", **stated).same
    names = {module["name"] for module in lora_bridge.open_adapter(tmp_path / "trained").describe()["modules"]}
    assert any("visual" in name for name in names) == ("vl" in name)
    assert any(name.startswith(("mtp.", "model.layers.")) for name in names) == ("qwen3_vl" not in name)
    done = lora_bridge.convert(
        tmp_path / "trained", tmp_path / "start", to="megatron-bridge", **layout | {"tp": layout.get("tp", 1)}
    )
    merged = lora_bridge.merge(tmp_path / "trained", tmp_path / "merged").path

    def start_again():
        chunks, checkpoint = build(tmp_path, done.next_step, layout)
        resume(chunks, checkpoint)
        resumed = lora_bridge.from_megatron(chunks, model=base)
        make_bridge.fill(chunks)
        assert lora_bridge.load_into_megatron(chunks, tmp_path / "trained").unfilled == ()
        for gathered in filter(None, (resumed, lora_bridge.from_megatron(chunks))):
            assert lora_bridge.diff(gathered, tmp_path / "trained").compared == expected
            assert lora_bridge.diff(gathered, tmp_path / "trained").same
        plain = bridge_model.Recipe(base, **layout).build()
        lora_bridge.load_into_megatron(plain, tmp_path / "trained", fold=True)
        # Bridge's own mappings take the merged checkpoint's names and rows back to Megatron's.
        assert_identical(frozen_weights(plain), frozen_weights(bridge_model.Recipe(merged, **layout).build()))

    expected = lora_bridge.diff(tmp_path / "trained", tmp_path / "trained").compared
    ranks.launch(start_again, world)
    exported = lora_bridge.convert(tmp_path / "trained", tmp_path / "exported", to="peft")
    assert exported.kept != "lossy" and lora_bridge.diff(exported.path, tmp_path / "trained").same
    assert lora_bridge.check(tmp_path / "trained").ok


def test_mtp_is_left_out_where_the_base_or_the_model_has_none(tmp_path):
    adapted("glm4_moe", tmp_path)
    plain_base = tiny_models.build(tmp_path / "base")
    bridge_model.save_base(plain_base, tmp_path / "without")

    def run():
        chunks = with_bare_lora(mtp_weights.add_to(tmp_path / "base"))
        bridge_lora.save(chunks, tmp_path / "trained")
        plain = with_bare_lora(tmp_path / "without")
        assert any("MTP" in note for note in lora_bridge.load_into_megatron(plain, tmp_path / "trained").notes)
        return megatron_model.logits(plain, IDS).detach()

    (trained,) = ranks.launch(run, 1)
    merged = lora_bridge.merge(tmp_path / "trained", tmp_path / "merged", model=tmp_path / "without")
    assert (logits_of(merged.path, plain_base) - trained).abs().max() < 1e-4


def logits_of(folder, like):
    return tiny_models.logits(type(like).from_pretrained(folder, experts_implementation="eager"))


@pytest.mark.parametrize(("name", "layout"), [("deepseek_v3", {"pp": 2}), ("minimax_m2", {}), ("nemotron_h", {})])
def test_routers_biases_that_training_moved_come_out_and_go_back_in(name, layout, tmp_path):
    adapted(name, tmp_path)
    base, run, world = base_of(name, tmp_path), tmp_path / "trained", megatron_model.world_size(**layout)
    lines = "cfg.peft = LoRA(target_modules=['linear_proj'], dim=2, alpha=5)"

    def train():
        chunks, _ = build(tmp_path, lines, layout | {"moe_router_bias_update_rate": 0.3})
        make_bridge.fill(chunks)
        before = megatron_model.logits(chunks, IDS).detach()
        bridge_lora.save(chunks, tmp_path / "unmoved")
        for router in (module for module in chunks[0].modules() if getattr(module, "expert_bias", None) is not None):
            router.local_tokens_per_expert += torch.arange(len(router.expert_bias))
        _update_router_expert_bias([chunk.train() for chunk in chunks], chunks[0].config)
        reset_model_temporary_tensors(chunks[0].config, [chunk.eval() for chunk in chunks])
        bridge_lora.save(chunks, run)
        if gathered := lora_bridge.from_megatron(chunks, model=tmp_path / "base"):
            assert lora_bridge.diff(gathered, run).same and not lora_bridge.diff(gathered, tmp_path / "unmoved").same
        return before, megatron_model.logits(chunks, IDS).detach()

    before, trained = ranks.launch(train, world)[0]
    assert (before - trained).abs().max() > 0.01
    assert lora_bridge.convert(tmp_path / "unmoved", tmp_path / "plain", to="megatron").kept == "bit-exact"
    with pytest.raises(LoraBridgeError, match="expert_bias"):
        lora_bridge.convert(run, tmp_path / "refused", to="megatron")
    exported = lora_bridge.convert(run, tmp_path / "exported", to="peft").path
    found = [
        logits_of(lora_bridge.merge(run, tmp_path / "merged").path, base),
        tiny_models.logits(peft_loader.load(base, exported, strict=False)),
    ]
    done = lora_bridge.convert(run, tmp_path / "start", to="megatron-bridge")
    for_older = lora_bridge.convert(
        run, tmp_path / "older", to="verl", bridge_version="0.5", merge_rest=tmp_path / "new"
    )
    assert "moe_router_bias_update_rate=0.0" in for_older.next_step
    found.append(logits_of(lora_bridge.merge(for_older.path, tmp_path / "both").path, base))

    def go_back_in():
        chunks, checkpoint = build(tmp_path, done.next_step, layout)
        resume(chunks, checkpoint)
        live, _ = build(tmp_path, lines, layout)
        lora_bridge.load_into_megatron(live, run)
        return [megatron_model.logits(own, IDS).detach() for own in (chunks, live)]

    assert all((logits - trained).abs().max() < 1e-4 for logits in found + ranks.launch(go_back_in, world)[0])


def test_a_run_on_a_fine_tuned_checkpoint_is_not_merged_into_the_published_model(tmp_path):
    adapted("qwen3", tmp_path)

    def save(chunks, run, step, **settings):
        state = bridge_lora._trainer_state(
            chunks, save=str(tmp_path / run), save_optim=False, save_rng=False, **settings
        )
        state.train_state.step = step
        bridge_lora.checkpointing.save_checkpoint(state, chunks, None, None, 0, pg_collection=bridge_lora._groups())

    def run():
        chunks = bridge_model.Recipe(tmp_path / "base").build()
        chunks[0].peft = None
        save(chunks, "imported", 0)
        save(chunks, "tuned", 500)
        chunks = bridge_lora.apply(chunks, dim=2, alpha=5)
        make_bridge.fill(chunks)
        for start in ("imported", "tuned", "gone"):
            save(chunks, f"from-{start}", 10, pretrained_checkpoint=str(tmp_path / start))

    ranks.launch(run, 1)
    expected = load_file(lora_bridge.merge(tmp_path / "from-imported", tmp_path / "merged").path / "model.safetensors")
    assert lora_bridge.convert(tmp_path / "from-gone", tmp_path / "served", to="vllm").next_step.startswith(
        "vllm serve MODEL"
    )
    for start, message in (("tuned", "began from step 500"), ("gone", "needs the base")):
        with pytest.raises(LoraBridgeError, match=f"(?s){message}.*`model`"):
            lora_bridge.merge(tmp_path / f"from-{start}", tmp_path / "refused")
        named = lora_bridge.merge(tmp_path / f"from-{start}", tmp_path / f"named-{start}", model=tmp_path / "base")
        assert_identical(load_file(named.path / "model.safetensors"), expected)


def test_for_verl_on_a_bridge_that_needs_them_the_checkpoint_has_the_bases_biases(tmp_path):
    expected = adapted("deepseek_v3", tmp_path)
    done = lora_bridge.convert(tmp_path / "adapter", tmp_path / "start", to="verl")

    def run():
        chunks = bridge_model.Recipe(tmp_path / "base").build()
        chunks = bridge_lora.apply(chunks, **without(done.config["peft"], "_target_"))
        bridge_lora.load(chunks, done.path / "iter_0000001")
        return megatron_model.logits(chunks, IDS).detach()

    assert (ranks.launch(run, 1)[0] - expected).abs().max() < 1e-4
