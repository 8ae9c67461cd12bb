"""Checkpoints that real Megatron-Bridge saved, judged by the logits that Megatron computed with them."""

import os
import pickle
import subprocess
import sys

import peft
import pytest
import torch
import torch.distributed.checkpoint as dcp
import yaml
from safetensors.torch import load_file

import lora_bridge
from lora_bridge import LoraBridgeError
from tests.checkpoints import save_checkpoint
from tests.judges import peft_loader, tiny_models
from tests.support import FIXTURES, assert_identical, case, copy_tree, read_json, without

RUNS = FIXTURES / "bridge"
ODD = ("sequential_etp2", "shared_etp2", "per_expert_etp2", "shared_expert_overlap_tp2")


def config_of(name):
    about = read_json(RUNS / name / "about.json")
    return tiny_models.CONFIGS[about["model"]] | about["config"]


def error_of(name, source, folder, **hints):
    lora_bridge.convert(source, folder, to="peft", model=config_of(name), **hints)
    logits = tiny_models.logits(peft_loader.load(config_of(name), folder))
    return (logits - load_file(RUNS / name / "logits.safetensors")["logits"]).abs().max()


def iteration_copy(name, folder):
    return copy_tree(RUNS / name / "iter_0000001", folder)


def read_whole(iteration):
    """With torch's own reader."""
    entries = dcp.FileSystemReader(iteration).read_metadata().state_dict_metadata
    tensors = {k: torch.empty(e.size, dtype=e.properties.dtype) for k, e in entries.items() if hasattr(e, "size")}
    dcp.load(tensors, checkpoint_id=iteration, no_dist=True)
    return tensors


def resaved(name, folder, change=lambda tensors: tensors):
    dcp.save(change(read_whole(RUNS / name / "iter_0000001")), checkpoint_id=folder, no_dist=True)
    (folder / "run_config.yaml").write_bytes((RUNS / name / "iter_0000001" / "run_config.yaml").read_bytes())
    return folder


@pytest.mark.sweep
@pytest.mark.parametrize("name", sorted(path.name for path in RUNS.iterdir()))
def test_peft_gives_megatrons_logits(name, tmp_path):
    hints = {"expert_fc2": "as-trained"} if name in ODD else {}
    assert error_of(name, RUNS / name, tmp_path / "out", **hints) < 1e-4
    base = tiny_models.logits(tiny_models.build(config_of(name)))
    assert (base - load_file(RUNS / name / "logits.safetensors")["logits"]).abs().max() > 0.1


@pytest.mark.parametrize("name", ODD)
def test_the_user_must_choose_where_the_checkpoint_cannot_tell(name, tmp_path):
    with pytest.raises(LoraBridgeError, match='expert_fc2="as-trained"'):
        lora_bridge.open_adapter(RUNS / name, model=config_of(name))
    assert error_of(name, RUNS / name, tmp_path / "out", expert_fc2="as-stored") > 1e-2


@pytest.mark.parametrize("name", ["qwen3_5_tp2_ep2", "canonical_sequential_tp2", "normalized"])
def test_with_no_run_config_alpha_needs_a_flag_and_the_chunks_show_the_tp(name, tmp_path):
    (iteration_copy(name, tmp_path / "source") / "run_config.yaml").unlink()
    with pytest.raises(LoraBridgeError, match="source_alpha"):
        lora_bridge.open_adapter(tmp_path / "source", model=config_of(name))
    assert error_of(name, tmp_path / "source", tmp_path / "out", source_alpha=12, expert_fc2="as-stored") < 1e-4


def test_the_numbering_is_proved_by_the_run_config_or_by_the_keys(tmp_path):
    name = "hybrid_tp2_ep2"

    def numbering(source, **hints):
        return lora_bridge.open_adapter(source, model=config_of(name), **hints).describe()["layout"]["layer numbering"]

    assert numbering(RUNS / name) == {"value": "hybrid", "evidence": "stated by run_config.yaml"}
    (iteration_copy(name, tmp_path / "bare") / "run_config.yaml").unlink()
    stated = {"source_alpha": 12, "expert_fc2": "as-stored"}
    assert numbering(tmp_path / "bare", **stated) == {"value": "hybrid", "evidence": "proved by the keys"}
    assert error_of(name, tmp_path / "bare", tmp_path / "out", **stated) < 1e-4


def test_keys_that_fit_both_numberings_are_never_guessed(tmp_path):
    name, source = "hybrid_first_mlp", tmp_path / "bare"
    (iteration_copy(name, source) / "run_config.yaml").unlink()
    with pytest.raises(LoraBridgeError, match='layer_numbering="hybrid"'):
        lora_bridge.open_adapter(source, model=config_of(name), source_alpha=12)
    assert error_of(name, source, tmp_path / "right", source_alpha=12, layer_numbering="hybrid") < 1e-4
    assert error_of(name, source, tmp_path / "wrong", source_alpha=12, layer_numbering="hf") > 1e-2


def test_a_builders_run_config_names_the_base(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    copy_tree(case("qwen3_5_moe_vl-all").base, tmp_path / "base")
    assert lora_bridge.open_adapter(RUNS / "hybrid_tp2_ep2").describe()["base_model"] == str(tmp_path / "base")


def test_joined_chunks_take_the_tp_from_the_run_config_or_the_flag(tmp_path):
    name = "qwen3_5_tp2_ep2"
    assert error_of(name, resaved(name, tmp_path / "source"), tmp_path / "right") < 1e-4
    assert error_of(name, tmp_path / "source", tmp_path / "wrong", source_tp=1) > 1e-2
    with pytest.raises(LoraBridgeError, match="saved by 2 ranks"):
        lora_bridge.open_adapter(RUNS / name, model=config_of(name), source_tp=1)


def test_older_shared_adapters_with_no_expert_axis(tmp_path):
    """An imitation, made from a checkpoint of the current release."""
    name = "shared_tp2_ep2"
    source = resaved(name, tmp_path / "old", lambda ts: {k: t[:, 0] if ".experts." in k else t for k, t in ts.items()})
    assert error_of(name, source, tmp_path / "out") < 1e-4


def test_state_that_an_adapter_cannot_carry_is_reported(tmp_path):
    more = {"decoder.final_layernorm.weight": torch.ones(24)}
    more |= {f"mtp.layers.0.linear_qkv.adapter.linear_{end}.weight": torch.ones(4, 4) for end in ("in", "out")}
    source = resaved("sequential", tmp_path / "source", lambda tensors: tensors | more)
    with pytest.raises(
        LoraBridgeError, match=r"(?s)final_layernorm.weight is trained state.*probably from Megatron-Bridge"
    ):
        lora_bridge.open_adapter(source, model=config_of("sequential"))
    assert error_of("sequential", source, tmp_path / "out", exclude=["mtp", "final_layernorm"]) < 1e-4


@pytest.mark.stress
def test_reading_needs_no_megatron():
    script = "import sys, lora_bridge, json; lora_bridge.convert(sys.argv[1], to='peft', model=sys.argv[2]);"
    script += "sys.exit(any(name.startswith(('megatron', 'transformers')) for name in sys.modules))"
    assert (
        subprocess.run([sys.executable, "-c", script, RUNS / "sequential", case("qwen3_moe-all").base]).returncode == 0
    )


@pytest.mark.parametrize(
    "name", ["qwen3_moe-all", "qwen3_5_moe_vl-all", "qwen3_next-all", "deepseek_v3-all", "gpt_oss-all"]
)
def test_our_checkpoint_comes_back_at_the_original_ranks(name, tmp_path):
    found = case(name)
    done = lora_bridge.convert(
        found, tmp_path / "out", to="megatron-bridge", model=found.base, tp=2, bridge_version="0.8"
    )
    assert (done.kept, done.error, done.config["peft"]["dim"] % 2) == ("same update", 0, 0)
    assert "share_expert_adapters=False" in done.next_step
    assert len(read_whole(tmp_path / "out" / "iter_0000001")) > 4
    back = lora_bridge.convert(tmp_path / "out", to="peft").tensors
    assert_identical(without(back, "lora_B"), without(found.tensors, "lora_B"))  # a B may have been rescaled
    assert lora_bridge.diff(found, tmp_path / "out", model=found.base).same


@pytest.mark.parametrize("release", ["0.5.2", "0.6.2", "0.8.0"])
@pytest.mark.parametrize("name", ["qwen3_moe-all", "qwen3_5_moe_vl-all"])
def test_a_checkpoint_for_any_release_comes_back_the_same(name, release, tmp_path):
    found = case(name)
    lora_bridge.convert(found, tmp_path / "out", to="megatron-bridge", model=found.base, tp=1, bridge_version=release)
    assert lora_bridge.diff(found, tmp_path / "out", model=found.base).same
    assert lora_bridge.check(tmp_path / "out", consumer="megatron-bridge", bridge_version=release).verdict == "applied"


def test_what_training_will_cost_is_said_before_it(tmp_path):
    found = case("qwen3_moe-all")
    source = tmp_path / "source"
    config = peft.LoraConfig(
        r=8,
        target_modules=["q_proj", "k_proj", "v_proj"],
        target_parameters=["mlp.gate.weight", "experts.gate_up_proj"],
        init_lora_weights=False,
    )
    peft.get_peft_model(tiny_models.build(found.base), config).save_pretrained(source)
    done = lora_bridge.convert(source, tmp_path / "out", to="megatron-bridge", model=found.base, bridge_version="0.8")
    assert done.config["peft"]["dim"] == 8
    assert any("vLLM cannot apply an adapter on mlp.gate" in note for note in done.notes)
    report = lora_bridge.check(source, consumer="megatron-bridge", model=found.base)
    assert report.verdict == "refused" and "--to megatron-bridge" in report.command
    assert any("vLLM cannot apply an adapter on mlp.gate" in note for note in report.notes)


def test_a_release_whose_loader_is_not_known_is_refused(tmp_path):
    found = case("qwen3-all")
    with pytest.raises(LoraBridgeError, match=r"one of 0\.5, 0\.6, 0\.8"):
        lora_bridge.convert(found, tmp_path / "out", to="megatron-bridge", model=found.base, bridge_version="0.4.1")


def test_what_bridge_cannot_compute_is_not_written(tmp_path):
    for name, options, message in (
        ("qwen3_moe-all", {"etp": 2, "bridge_version": "0.8"}, "etp=1"),
        ("qwen3_moe-embeddings", {}, r'exclude=\["embed_tokens"\]'),
        ("gemma4-all", {"bridge_version": "0.8"}, "after a norm"),
    ):
        with pytest.raises(LoraBridgeError, match=message):
            lora_bridge.convert(case(name), tmp_path / "out", to="megatron-bridge", model=case(name).base, **options)


class MakesAFolder:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


def test_a_checkpoint_is_data(tmp_path):
    model, witness = config_of("sequential"), tmp_path / "witness"
    source = iteration_copy("sequential", tmp_path / "source")
    run_config = yaml.safe_load((source / "run_config.yaml").read_text())
    (source / "run_config.yaml").write_text(
        yaml.safe_dump(run_config) + f"x: !!python/object/apply:os.mkdir [{witness}]"
    )
    assert lora_bridge.open_adapter(source, model=model).format == "megatron-bridge"

    metadata = dcp.FileSystemReader(source).read_metadata()
    (source / ".metadata").write_bytes(pickle.dumps(MakesAFolder(witness)))
    with pytest.raises(LoraBridgeError, match=r"asks to unpickle posix\.mkdir"):
        lora_bridge.open_adapter(source, model=model)
    assert not witness.exists()

    outside = (source / "__0_0.distcp").rename(tmp_path / "outside.distcp")
    (source / "link.distcp").symlink_to(outside)
    for path in ("../outside.distcp", str(outside), "link.distcp"):
        for place in metadata.storage_data.values():
            place.relative_path = path
        (source / ".metadata").write_bytes(pickle.dumps(metadata))
        with pytest.raises(LoraBridgeError, match="outside the checkpoint's folder"):
            lora_bridge.open_adapter(source, model=model)


@pytest.mark.parametrize(
    ("damage", "message"),
    [("lose", "lacks __1_0.distcp"), ("cut", "truncated"), ("gap", "no rank's file has the slice")],
)
def test_a_damaged_checkpoint(damage, message, tmp_path):
    source = iteration_copy("shared_tp2_ep2", tmp_path / "source")
    if damage == "lose":
        (source / "__1_0.distcp").unlink()
    elif damage == "cut":
        os.truncate(source / "__1_0.distcp", 9000)
    else:
        metadata = dcp.FileSystemReader(source).read_metadata()
        next(entry for key, entry in metadata.state_dict_metadata.items() if "linear_fc1" in key).chunks.pop()
        (source / ".metadata").write_bytes(pickle.dumps(metadata))
    with pytest.raises(LoraBridgeError, match=message):
        lora_bridge.open_adapter(source, model=config_of("shared_tp2_ep2"))


def test_with_no_bridge_installed_it_is_the_newest_unless_another_would_misread_it(tmp_path):
    dense, sparse = case("qwen3-all"), case("qwen3_moe-all")
    done = lora_bridge.convert(dense, tmp_path / "dense", to="megatron-bridge", model=dense.base)
    named = lora_bridge.convert(dense, tmp_path / "named", to="megatron-bridge", model=dense.base, bridge_version="0.8")
    assert "startswith('0.8.')" in done.next_step and done.config == named.config
    with pytest.raises(LoraBridgeError, match=r"(?s)another order.*bridge_version.*0\.5.*0\.6, 0\.8"):
        lora_bridge.convert(sparse, tmp_path / "sparse", to="megatron-bridge", model=sparse.base)
    done = lora_bridge.convert(sparse, tmp_path / "sparse", to="verl", model=sparse.base)
    asked = [("verl", None), *(("megatron-bridge", release) for release in (None, "0.5", "0.8"))]
    verdicts = [lora_bridge.check(done.path, consumer=tool, bridge_version=release).verdict for tool, release in asked]
    assert verdicts == ["applied", "unproved", "applied", "misread"]
    assert lora_bridge.check(named.path, consumer="megatron-bridge", bridge_version="0.9").verdict == "unproved"


def test_rows_that_depend_on_tp_need_it_stated(tmp_path):
    found = case("qwen3_5-all")
    with pytest.raises(LoraBridgeError, match="Pass `tp`"):
        lora_bridge.convert(found, tmp_path / "out", to="megatron-bridge", model=found.base)
    done = lora_bridge.convert(found, tmp_path / "out", to="megatron-bridge", model=found.base, tp=2)
    assert "assert cfg.model.tensor_model_parallel_size == 2" in done.next_step
    base = save_checkpoint(tmp_path / "base", tiny_models.build(found.base).state_dict(), found.base)
    done = lora_bridge.convert(found, tmp_path / "any", to="megatron-bridge", model=base, merge_rest=tmp_path / "new")
    merged = type(tiny_models.build(found.base)).from_pretrained(lora_bridge.merge(done.path, tmp_path / "both").path)
    assert "in_proj" not in done.next_step
    assert (tiny_models.logits(merged) - peft_loader.logits_with(found.base, found.update)).abs().max() < 1e-4


def test_an_fsdp_dtensor_checkpoint_has_each_ranks_gate_and_up_together(tmp_path):
    """An imitation, by Bridge 0.8's source: the plain state dict's tensors, with the ranks' slices joined."""
    found, name = case("llama-all"), "base_model.model.model.layers.0.mlp.{}_proj.lora_{}.weight"
    a, gate, up = (found.tensors[name.format(*part)] for part in (("gate", "A"), ("gate", "B"), ("up", "B")))
    b = torch.cat([half for pair in zip(gate.chunk(2), up.chunk(2), strict=True) for half in pair])
    factors = {
        f"module.decoder.layers.0.mlp.linear_fc1.adapter.linear_{end}.weight": value
        for end, value in (("in", a), ("out", b))
    }
    dcp.save({"model": factors}, checkpoint_id=tmp_path, no_dist=True)
    with pytest.raises(LoraBridgeError, match="source_tp"):
        lora_bridge.open_adapter(tmp_path, model=found.base, source_alpha=3)
    settings = {"model": {"tensor_model_parallel_size": 2}, "checkpoint": {"ckpt_format": "fsdp_dtensor"}}
    (tmp_path / "run_config.yaml").write_text(yaml.safe_dump(settings | {"peft": {"alpha": 3}}))
    tensors = lora_bridge.convert(tmp_path, to="peft", model=found.base).tensors
    assert tensors[name.format("gate", "B")].equal(gate) and tensors[name.format("up", "B")].equal(up)


@pytest.mark.parametrize(
    ("key", "writer"),
    [
        ("decoder.layers.0.self_attention.linear_qkv.adapter.linear_in.weight", "Megatron-Bridge"),
        ("decoder.layers.0.self_attention.linear_qkv.lora_A.weight", "ms-swift"),
        ("lora_te_layers_0_self_attn_q_proj.lora_down.weight", "kohya"),
    ],
)
def test_a_name_that_is_not_known_is_reported_as_that(key, writer):
    found = case("llama-all")
    tensors = {own: torch.ones(3, 3) for own in (key, key.replace("lora_A", "lora_B"))}
    with pytest.raises(LoraBridgeError, match=f"does not know. It is probably from {writer}") as refusal:
        lora_bridge.open_adapter(found.tensors | tensors, found.config, model=found.base)
    assert "`model`" not in str(refusal.value)
