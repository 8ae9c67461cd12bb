"""Runs as the trainers on Megatron leave them, judged by the logits that Megatron computed. See each about.json."""

import functools
import json
import os
import re
import shutil

import pytest
import torch
import torch.distributed.checkpoint as dcp
import yaml
from safetensors.torch import load_file

import lora_bridge
from lora_bridge import LoraBridgeError
from tests.judges import peft_loader, tiny_models
from tests.support import FIXTURES, assert_identical, copy_tree, edit_json, read_json

RUNS = FIXTURES / "runs"
NAMES = sorted(
    path.parent.name for path in RUNS.glob("*/logits.safetensors") if "layout" in read_json(path.parent / "about.json")
)
FAULTY = ("verl_overlap_tp2", "skyrl_etp2", "skyrl_deepseek_tp2", "miles_etp2")
ACTOR, POLICY, ADAPTER = "global_step_3/actor", "global_step_3/policy", "iter_0000003/adapter"


def config_of(name):
    about = read_json(RUNS / name / "about.json")
    return tiny_models.CONFIGS[about["model"]] | about["config"]


@functools.cache
def base_of(name):
    return tiny_models.build(config_of(name))


def needed(name):
    """The options for what this trainer records nowhere."""
    options = {"model": config_of(name)} if name.startswith("miles") else {}
    if name.startswith("verl0.7") or not read_json(RUNS / name / "about.json")["exports"]:
        options["source_alpha"] = 12
    return options | ({"expert_fc2": "as-trained"} if name in FAULTY else {})


class Run:
    """A copy of a run, with its base where the run says, unless it has that config itself."""

    def __init__(self, name, folder):
        self.name, self.root = name, copy_tree(RUNS / name / "run", folder / "run")
        if name.startswith(("swift", "nemo")):
            (folder / "tiny/base").mkdir(parents=True)
            (folder / "tiny/base/config.json").write_text(json.dumps(config_of(name)))

    def __truediv__(self, part):
        return self.root / part

    def open(self, part="", **options):
        return lora_bridge.open_adapter(self / part, **needed(self.name) | options)

    def error(self, part="", **options):
        folder = self.root.parent / "out"
        lora_bridge.convert(self.open(part, **options), folder, to="peft", force=True)
        logits = tiny_models.logits(peft_loader.load(base_of(self.name), folder))
        return (logits - load_file(RUNS / self.name / "logits.safetensors")["logits"]).abs().max()

    def refuses(self, message, part="", **options):
        with pytest.raises(LoraBridgeError, match=f"(?s){message}"):
            lora_bridge.convert(self.open(part, **options), to="peft")


@pytest.fixture
def run_of(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return lambda name: Run(name, tmp_path)


def resave(path, change):
    torch.save(change(torch.load(path, weights_only=True)), path)


@pytest.mark.parametrize("name", NAMES)
def test_a_runs_root_gives_megatrons_logits(name, run_of):
    assert run_of(name).error() < 1e-4
    expected = load_file(RUNS / name / "logits.safetensors")["logits"]
    assert (tiny_models.logits(base_of(name)) - expected).abs().max() > 0.05


@pytest.mark.parametrize(
    "name",
    [
        "verl_tp2_ep2",
        "verl0.7_ep2",
        "skyrl_canonical_tp2",
        "miles_tp2_ep2_pp2",
        "swift_qwen3_5",
        "nemo_megatron_core0.15",
    ],
)
def test_any_folder_or_rank_file_of_a_step_means_that_step(name, run_of):
    run = run_of(name)
    whole = run.open()
    for path in (
        path for path in run.root.rglob("*") if path.is_dir() or re.search(r"(adapter.*\.pt|distcp)$", path.name)
    ):
        assert lora_bridge.diff(run.open(path), whole).same, path


@pytest.mark.parametrize("name", ["verl_tp2_ep2", "skyrl_canonical_tp2"])
def test_the_base_keeps_the_name_that_serves_it(name, run_of):
    assert lora_bridge.convert(run_of(name).open(), to="vllm").config["base_model_name_or_path"] == "tiny/base"


@pytest.mark.parametrize(
    ("name", "part"),
    [
        *((name, "") for name in FAULTY),
        ("verl_overlap_tp2", f"{ACTOR}/model/huggingface/adapter"),
        ("miles_etp2", ADAPTER),
    ],
)
def test_where_bridge_does_not_compute_b_a_the_user_must_choose_and_for_its_export_too(name, part, run_of):
    run = run_of(name)
    run.refuses('expert_fc2="as-trained"', part, expert_fc2=None)
    assert run.error(part) < 1e-4
    assert run.error(part, expert_fc2="as-stored") > 1e-2


def test_verls_config_says_when_there_was_no_overlap_and_without_it_the_family_does(run_of):
    run = run_of("verl_overlap_tp2")
    edit_json(run / ACTOR / "transformer_config.json", moe_shared_expert_overlap=False)
    export = run.open(f"{ACTOR}/model/huggingface/adapter", expert_fc2=None)
    assert lora_bridge.diff(run.open(exclude=["expert_bias"]), export).same
    (run / ACTOR / "transformer_config.json").unlink()
    run.refuses("moe_shared_expert_overlap", expert_fc2=None)


def test_verls_config_settles_the_numbering_of_early_layers(run_of):
    run = run_of("verl_hybrid_first_mlp")
    (run / ACTOR / "transformer_config.json").unlink()
    run.refuses('layer_numbering="hybrid"')
    assert run.error(layer_numbering="hybrid") < 1e-4


def test_verl_0_8_has_no_model_folder_and_the_export_may_be_all_that_is_kept(run_of):
    """An imitation of that release's layout."""
    run = run_of("verl_tp2_ep2")
    for name in ("dist_ckpt", "huggingface"):
        (run / ACTOR / "model" / name).rename(run / ACTOR / name)
    (run / ACTOR / "model").rmdir()
    assert run.open().format == "megatron-bridge"
    assert run.error() < 1e-4
    shutil.rmtree(run / ACTOR / "dist_ckpt")
    assert run.error() < 1e-4


def test_verl_may_save_the_frozen_weights_too(run_of):
    """An imitation of use_dist_checkpointing."""
    run = run_of("verl_hybrid_first_mlp")
    folder = run / ACTOR / "model/dist_ckpt"
    entries = dcp.FileSystemReader(folder).read_metadata().state_dict_metadata
    tensors = {key: torch.empty(entry.size) for key, entry in entries.items() if hasattr(entry, "size")}
    dcp.load(tensors, checkpoint_id=folder, no_dist=True)
    dcp.save(tensors | {"decoder.final_norm.weight": torch.ones(24)}, checkpoint_id=folder, no_dist=True)
    run.refuses(r'exclude=\["final_norm.weight"\]')
    edit_json(run / ACTOR / "ckpt_contents.json", backend={"peft": True, "use_dist_checkpointing": True})
    assert run.error() < 1e-4


def test_verls_critic_is_not_its_actor(run_of):
    run = run_of("verl_tp2_ep2")
    critic = copy_tree(run / ACTOR, run / "global_step_3/critic")
    edit_json(critic / "model/huggingface/adapter/adapter_config.json", lora_alpha=24)
    assert run.error("global_step_3") < 1e-4 < run.error(critic)


def test_a_step_that_verl_is_still_writing(run_of):
    run = run_of("verl_tp2_ep2")
    later = copy_tree(run / "global_step_3", run / "global_step_4") / "actor"
    (later / "ckpt_contents.json").unlink()
    assert "took global_step_3" in run.open().notes[0]
    assert "still being written" in run.open(later).notes[-1]
    shutil.rmtree(later / "model/huggingface/adapter")
    run.refuses("adapter_config.json is missing.*source_alpha", later)
    (later / "model/dist_ckpt/.metadata").unlink()
    run.refuses("the save has not ended", later)


def test_older_verls_names_need_its_config(run_of):
    run = run_of("verl0.7_ep2")
    edit_json(run / ACTOR / "transformer_config.json", virtual_pipeline_model_parallel_size=2)
    run.refuses("never saved")
    (run / ACTOR / "transformer_config.json").unlink()
    run.refuses("layout.json.*pipeline_model_parallel_size")
    (run / ACTOR / "adapter_checkpoint/layout.json").write_text('{"pipeline_model_parallel_size": 1}')
    assert run.error() < 1e-4


@pytest.mark.parametrize(
    ("name", "pattern"),
    [
        ("skyrl_tp2_ep2_pp2", "adapter_tp*"),
        ("skyrl_etp2", "adapter_tp*"),
        ("skyrl_some_layers_pp2", "adapter_tp*"),
        ("verl0.7_tp2_ep2_pp2", "mp_rank*"),
        ("miles_ep2_sequential", "adapter_megatron*"),
        ("miles_hybrid_pp2", "adapter_megatron*"),
        ("swift_tp2_ep2_pp2", "*_0.distcp"),
    ],
)
def test_each_missing_rank_file_is_named(name, pattern, run_of):
    run = run_of(name)
    paths = list(run.root.rglob(pattern))
    assert len(paths) > 1
    for path in paths:
        away = path.rename("away")
        run.refuses(path.name)
        away.rename(path)


def test_skyrl_with_no_trainer_state(run_of):
    run = run_of("skyrl_hybrid_tp2_pp2")
    (run / "global_step_3/trainer_state.pt").unlink()
    run.refuses("trainer_state.pt is missing.*source_alpha")
    run.refuses("nothing says whether moe_shared_expert_overlap was on", source_alpha=12)
    assert run.error(source_alpha=12, expert_fc2="as-stored") < 1e-4
    run.refuses("do not fit", source_alpha=12, layer_numbering="hf")
    for path in (run / POLICY).glob("*_pp1_*"):
        path.unlink()
    run.refuses("layer_numbering", source_alpha=12)
    run.refuses("adapter_tp0_pp1_cp0_dp0_ep0_etp0.pt missing", source_alpha=12, layer_numbering="hybrid")


def test_skyrls_optimizer_checkpoint_beside_its_rank_files_and_its_supervised_config(run_of):
    """Imitations of both."""
    run = run_of("skyrl_tp2_ep2_pp2")
    dcp.save({"optimizer.state.exp_avg": torch.zeros(4)}, checkpoint_id=run / POLICY, no_dist=True)
    resave(run / "global_step_3/trainer_state.pt", lambda state: {"config": state["config"]["trainer"]["policy"]})
    assert run.error(POLICY) < 1e-4
    for path in (run / POLICY).glob("adapter_*"):
        path.unlink()
    run.refuses("no LoRA pair.*still being written", POLICY, model=config_of(run.name))


@pytest.mark.parametrize(
    ("field", "size", "message"),
    [
        ("tensor_model_parallel_size", 4, "are for tensor_model_parallel_size 2, but by trainer_state.pt it is 4"),
        ("expert_model_parallel_size", 1, "are for expert_model_parallel_size 2"),
        ("pipeline_model_parallel_size", 1, "are for pipeline_model_parallel_size 2"),
        ("pipeline_model_parallel_size", 3, "adapter_tp0_pp2_cp0_dp0_ep0_etp0.pt is missing"),
        ("pipeline_model_parallel_size", 0, "gives pipeline_model_parallel_size as 0"),
    ],
)
def test_a_world_size_that_does_not_match(field, size, message, run_of):
    def change(state):
        state["config"]["trainer"]["policy"]["megatron_config"][field] = size
        return state

    run = run_of("skyrl_tp2_ep2_pp2")
    resave(run / "global_step_3/trainer_state.pt", change)
    run.refuses(message)


def test_replicas_must_agree(run_of):
    run = run_of("skyrl_canonical_tp2")
    replica = run / POLICY / "adapter_tp1_pp0_cp0_dp1_ep0_etp0.pt"
    shutil.copy(run / POLICY / "adapter_tp1_pp0_cp0_dp0_ep0_etp0.pt", replica)
    assert run.error() < 1e-4
    resave(replica, lambda state: {"model_state_dict": {k: 2 * v for k, v in state["model_state_dict"].items()}})
    run.refuses(f"{replica.name} disagree")


def test_a_miles_replica_from_another_step_is_not_taken_for_a_stage(run_of):
    run = run_of("miles_dp2_uneven_pp2")
    resave(run / ADAPTER / "adapter_megatron_rank1.pt", lambda tensors: {k: 2 * v for k, v in tensors.items()})
    run.refuses("3 different pipeline stages")


def test_miles_with_some_layers_needs_its_export_or_the_users_word(run_of):
    run = run_of("miles_some_layers_pp2")
    assert any("read adapter_model.bin, because" in note for note in run.open().notes)
    (run / ADAPTER / "adapter_model.bin").unlink()
    with pytest.raises(LoraBridgeError, match=r"write layout\.json") as refusal:
        run.open()
    (run / ADAPTER / "layout.json").write_text(re.search(r"\{.*\}", str(refusal.value))[0])
    assert run.error() < 1e-4


def test_miles_with_no_export_has_no_alpha_and_its_optimizer_files_show_the_world_size(run_of):
    run = run_of("miles_dp2_uneven_pp2")
    run.refuses("adapter_config.json is missing.*source_alpha", source_alpha=None)
    (run / ADAPTER / "training_state_rank4.pt").touch()
    run.refuses("adapter_megatron_rank4.pt is missing")


def test_miles_older_names(run_of):
    """An imitation, by renaming."""
    run = run_of("miles_tp2_ep2_pp2")
    for rank in range(4):
        name = f"adapter_megatron_tp{rank % 2}_pp{rank // 2}.pt"
        (run / ADAPTER / f"adapter_megatron_rank{rank}.pt").rename(run / ADAPTER / name)
    assert run.open().format == "megatron-bridge"
    assert run.error() < 1e-4


class MakesAFolder:
    def __reduce__(self):
        return os.mkdir, ("witness",)


@pytest.mark.parametrize("part", ["global_step_3/trainer_state.pt", f"{POLICY}/adapter_tp0_pp0_cp0_dp0_ep0_etp0.pt"])
@pytest.mark.parametrize(
    ("content", "message"), [(MakesAFolder(), r"asks to unpickle posix\.mkdir"), ([1], "no alpha|no state dict")]
)
def test_pickles_are_data(part, content, message, run_of):
    run = run_of("skyrl_canonical_tp2")
    torch.save(content, run / part)
    run.refuses(message)
    assert not os.path.exists("witness")


def test_a_rank_file_that_is_cut_short_or_bent(run_of):
    run = run_of("miles_ep2_sequential")
    path = run / ADAPTER / "adapter_megatron_rank1.pt"
    whole = torch.load(path, weights_only=True)
    key = next(key for key in whole if "experts" in key)
    for change in (lambda t: t[1:], lambda t: t[0], lambda t: t[None], lambda t: t[:0], lambda t: t.half()):
        torch.save(whole | {key: change(whole[key])}, path)
        run.refuses(r"experts\..*linear_fc1")
    os.truncate(path, 1000)
    run.refuses("adapter_megatron_rank1.pt is not a whole")


def test_rank_files_of_another_model(run_of):
    run = run_of("skyrl_tp2_ep2_pp2")
    for change in ({"hidden_size": 32}, {"num_experts": 6}, {"num_experts": 8}, {"num_hidden_layers": 1}):
        run.refuses("another model", model=config_of(run.name) | change)


def test_swifts_rows_of_gated_attention_and_delta_net_are_those_of_its_own_export(run_of):
    converted = lora_bridge.convert(run_of("swift_qwen3_5").open(), to="peft")
    assert_identical(converted.tensors, load_file(RUNS / "swift_qwen3_5/export.safetensors"))
    assert (converted.config["r"], converted.config["lora_alpha"]) == (4, 12)


@pytest.mark.parametrize(
    ("name", "file", "switch"),
    [
        ("swift_tp2_ep2_pp2", "checkpoint-3/args.json", "use_rslora"),
        ("verl_overlap_tp2", f"{ACTOR}/transformer_config.json", "moe_shared_expert_overlap"),
    ],
)
def test_a_switch_in_quotes_is_not_taken_for_true(name, file, switch, run_of):
    run = run_of(name)
    edit_json(run / file, **{switch: "false"})
    run.refuses(f"{os.path.basename(file)} gives {switch} as 'false'")


def test_a_field_that_yaml_gives_twice(run_of):
    run = run_of("nemo_megatron_core0.15")
    (settings,) = run.root.rglob("model.yaml")
    saved = settings.read_text()
    settings.write_text(f"{saved}  alpha: 12\n")
    assert run.error() < 1e-4
    settings.write_text(f"{saved}  alpha: 24\n")
    run.refuses("gives alpha twice")


def test_swifts_checkpoint_alone(run_of):
    run = run_of("swift_tp2_ep2_pp2")
    (run / "checkpoint-3/args.json").unlink()
    run.refuses("source_alpha", model="tiny/base")
    assert run.error(model="tiny/base", source_alpha=12) < 1e-4
    assert "rsLoRA" in run.open(model="tiny/base", source_alpha=12).notes[-1]


def test_swifts_own_peft_file_comes_first(run_of):
    run = run_of("swift_tp2_ep2_pp2")
    lora_bridge.convert(run.open(), "export", to="peft")
    shutil.copytree("export", run / "checkpoint-3", dirs_exist_ok=True)
    assert [run.open(part).format for part in ("", "checkpoint-3/iter_0000003")] == ["peft", "megatron-bridge"]
    for path in (run / "checkpoint-3/iter_0000003").iterdir():
        if path.name != "common.pt":
            path.unlink()
    assert run.open("checkpoint-3/iter_0000003").format == "peft"


def bridge_fixture(name, folder):
    about = read_json(FIXTURES / "bridge" / name / "about.json")
    (folder / "config.json").write_text(json.dumps(tiny_models.CONFIGS[about["model"]]))
    return FIXTURES / "bridge" / name / "iter_0000001"


def test_nemo_rl(tmp_path):
    """An imitation of its folders, around a checkpoint that Bridge's trainer saved, as NeMo-RL has it do."""
    real, step = bridge_fixture("per_expert_tp2_ep2_pp2", tmp_path), tmp_path / "run/step_10"
    iteration = copy_tree(real, step / "policy/weights/iter_0000000")
    (iteration.parent / "latest_checkpointed_iteration.txt").write_text("0")
    policy = {"model_name": str(tmp_path), "megatron_cfg": {"peft": {"enabled": True, "dim": 4, "alpha": 12}}}
    (step / "config.yaml").write_text(yaml.safe_dump({"policy": policy}))
    expected = lora_bridge.open_adapter(real, model=tmp_path)
    for path in (step.parent, step, step / "policy", iteration.parent, iteration):
        assert lora_bridge.diff(path, expected).same
    (iteration / "run_config.yaml").unlink()
    assert lora_bridge.diff(step, expected).same


def test_nemo_2s_canonical_lora_is_refused_for_attention(tmp_path):
    """An imitation: Bridge's checkpoint has the same keys."""
    weights = copy_tree(bridge_fixture("canonical_dense_tp2", tmp_path), tmp_path / "step/weights")
    (weights / "adapter_metadata.json").write_text('{"model_ckpt_path": "/models/base"}')
    with pytest.raises(LoraBridgeError, match="wrong rows"):
        lora_bridge.open_adapter(weights.parent, model=tmp_path, source_alpha=12)
    assert lora_bridge.open_adapter(weights.parent, model=tmp_path, source_alpha=12, exclude=["linear_qkv"]).pieces
