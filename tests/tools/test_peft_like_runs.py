"""Runs whose tensors have PEFT's keys. Real PEFT, given our conversion, must compute what the trainer's model did.

Each fixture's about.json says which code wrote it.
"""

import json
import os
import shutil
import zipfile

import numpy
import pytest
import torch
import torch.distributed.checkpoint as dcp
import transformers
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file

import lora_bridge
from lora_bridge import LoraBridgeError
from lora_bridge.storage import torch_save
from tests.judges import peft_loader, tiny_models
from tests.support import FIXTURES, assert_identical, case, copy_tree, edit_json, read_json, save_adapter, without

RUNS = FIXTURES / "runs"
VERL = ["verl_fsdp2", "verl_fsdp2_ddp", "verl_fsdp1", "verl_fsdp1_sharded_tensors"]
AUTOMODEL = [
    f"automodel{end}" for end in ("", "_rank_scaling", "_legacy_layout", "_per_expert", "_qwen3_5", "_gpt_oss")
]
BRIDGE = ["bridge_export_shared_outer", "bridge_export_stack_3d"]
ACTOR, POLICY, SHARDS = "global_step_2/actor", "global_step_2/policy", "checkpoint-2/pytorch_model_fsdp_0"


@pytest.fixture
def copy(tmp_path):
    return lambda name: shutil.copytree(RUNS / name / "run", tmp_path / "run", symlinks=True)


@pytest.fixture
def computes(tmp_path):
    """Asserts that the source gives the logits of the named fixture."""

    def check(source, name, **options):
        lora_bridge.convert(source, tmp_path / "out", to="peft", force=True, **options)
        found = tiny_models.logits(peft_loader.load(RUNS / name, tmp_path / "out"))
        torch.testing.assert_close(found, load_file(RUNS / name / "logits.safetensors")["logits"], atol=2e-4, rtol=0)

    return check


def tensors_of(source, **options):
    return lora_bridge.convert(source, to="peft", **options).tensors


@pytest.mark.parametrize("name", [*VERL, "skyrl_fsdp", "skyrl_fsdp_export"])
def test_a_run_with_its_bases_config_needs_no_flag(name, computes):
    computes(RUNS / name / "run", name)


@pytest.mark.parametrize("name", [*AUTOMODEL, *BRIDGE])
def test_other_runs_need_only_their_base(name, computes):
    computes(RUNS / name / "run", name, model=RUNS / name)


@pytest.mark.parametrize("version", [1, 2])
def test_the_pickles_of_an_older_torch(version):
    source = case("qwen3-all")
    found = tensors_of(
        RUNS / f"older_torch_fsdp{version}/run", model=source.base, source_alpha=source.config["lora_alpha"]
    )
    assert_identical(found, {key: value for key, value in source.tensors.items() if ".0.self_attn." in key})


@pytest.mark.parametrize(
    ("name", "places"),
    [
        ("verl_fsdp2", ["global_step_2", ACTOR, f"{ACTOR}/huggingface", f"{ACTOR}/model_world_size_4_rank_2.pt"]),
        ("skyrl_fsdp", [POLICY, f"{POLICY}/lora_adapter", f"{POLICY}/model_world_size_2_rank_1.pt"]),
        ("trainer_fsdp2", ["checkpoint-2", SHARDS, f"{SHARDS}/.metadata", f"{SHARDS}/__1_0.distcp"]),
        ("automodel_rank_scaling", ["LATEST", "epoch_0_step_2/model", "epoch_0_step_2/model/adapter_config.json"]),
    ],
)
def test_any_place_in_a_step_means_the_same(name, places, monkeypatch):
    run, options = RUNS / name / "run", {"model": RUNS / name, "source_alpha": 7}
    expected = tensors_of(run, **options)
    for place in (run / place for place in places):
        assert_identical(tensors_of(place, **options), expected)
        monkeypatch.chdir(place if place.is_dir() else place.parent)
        assert_identical(tensors_of("." if place.is_dir() else place.name, **options), expected)


@pytest.mark.parametrize("name", ["verl_fsdp2", "trainer_fsdp2", "automodel_qwen3_5"])
def test_experts_can_be_read_one_at_a_time(name):
    adapter = lora_bridge.open_adapter(RUNS / name / "run", model=RUNS / name, source_alpha=7)
    for site, piece in adapter.each_piece():
        whole = piece.load_all(site)
        for expert in range(site.experts):
            one = piece.load(range(expert, expert + 1))
            assert one.a[0].equal(whole.a[expert]) and one.b[0].equal(whole.b[expert])


@pytest.mark.parametrize("name", ["skyrl_fsdp", "skyrl_fsdp_export", *AUTOMODEL, *BRIDGE])
def test_the_verdict_for_peft_is_on_the_files_and_not_on_what_we_make_of_them(name):
    (config,) = (RUNS / name).rglob("adapter_config.json")
    try:
        found = tiny_models.logits(peft_loader.load(RUNS / name, config.parent, strict=False))
        is_right = found.allclose(load_file(RUNS / name / "logits.safetensors")["logits"], atol=2e-4)
    except (RuntimeError, ValueError):
        is_right = False
    assert (lora_bridge.check(config.parent, consumer="peft", model=RUNS / name).verdict == "applied") == is_right


@pytest.mark.parametrize("name", ["verl_fsdp1", "automodel_per_expert", "automodel_qwen3_5"])
@pytest.mark.parametrize("consumer", ["vllm", "sglang"])
def test_servers_know_nothing_of_a_trainers_own_files(name, consumer):
    verdict = lora_bridge.check(RUNS / name / "run", consumer=consumer, model=RUNS / name).verdict
    assert verdict in ("refused", "dropped", "misread")


class TestVerl:
    def test_no_base_weight_is_read(self, monkeypatch):
        read, real = [], torch_save.StoredTensor.read
        monkeypatch.setattr(torch_save.StoredTensor, "read", lambda self: read.append(self.info.nbytes) or real(self))
        adapter = lora_bridge.open_adapter(RUNS / "verl_fsdp1/run")
        assert not read
        for site, piece in adapter.each_piece():
            piece.load_all(site)
        assert sum(read) == 4 * adapter.describe()["parameters"]

    def test_the_saved_config_is_not_taken_for_a_base_to_serve(self, copy):
        run = copy("verl_fsdp1")
        adapter = lora_bridge.open_adapter(run)
        assert adapter.describe()["base_model"] is None
        assert any("not its name: pass `model`" in note for note in adapter.notes)
        edit_json(run / ACTOR / "huggingface/config.json", _name_or_path="Qwen/Qwen3-8B")  # as older transformers did
        assert lora_bridge.open_adapter(run).describe()["base_model"] == "Qwen/Qwen3-8B"

    def test_a_missing_rank_is_named(self, copy):
        run = copy("verl_fsdp2")
        (run / ACTOR / "model_world_size_4_rank_3.pt").unlink()
        with pytest.raises(LoraBridgeError, match=r"lacks model_world_size_4_rank_3\.pt"):
            lora_bridge.open_adapter(run)

    def test_a_file_that_is_still_being_written(self, copy):
        run = copy("verl_fsdp2")
        os.truncate(run / ACTOR / "model_world_size_4_rank_1.pt", 9000)
        with pytest.raises(LoraBridgeError, match=r"(?s)rank_1\.pt is not a whole.*Wait for the save"):
            lora_bridge.open_adapter(run)

    @pytest.mark.parametrize("name", ["verl_fsdp2", "verl_fsdp1_sharded_tensors"])
    def test_another_world_size(self, name, copy):
        actor = copy(name) / ACTOR
        edit_json(actor / "fsdp_config.json", world_size=2)
        with pytest.raises(LoraBridgeError, match=r"world size 4, but fsdp_config\.json says 2"):
            lora_bridge.open_adapter(actor)
        for rank in range(2):
            shutil.copy(actor / f"model_world_size_4_rank_{rank}.pt", actor / f"model_world_size_2_rank_{rank}.pt")
        with pytest.raises(LoraBridgeError, match=r"no rank.s file has the slice"):
            lora_bridge.open_adapter(actor)
        edit_json(actor / "fsdp_config.json", world_size=4)
        assert_identical(tensors_of(actor), tensors_of(RUNS / name / "run"))

    @pytest.mark.parametrize("name", ["verl_fsdp2", "verl_fsdp2_ddp", "verl_fsdp1_sharded_tensors"])
    def test_one_ranks_file_in_the_place_of_another(self, name, copy):
        actor = copy(name) / ACTOR
        shutil.copy(actor / "model_world_size_4_rank_0.pt", actor / "model_world_size_4_rank_1.pt")
        with pytest.raises(LoraBridgeError, match=r"every rank.s files of this one step"):
            lora_bridge.open_adapter(actor)

    def test_no_alpha(self, copy, computes):
        actor = copy("verl_fsdp2") / ACTOR
        edit_json(actor / "lora_train_meta.json", lora_alpha=0)
        with pytest.raises(LoraBridgeError, match=r"(?s)cuts alpha to an integer.*source_alpha"):
            lora_bridge.open_adapter(actor)
        (actor / "lora_train_meta.json").unlink()
        with pytest.raises(LoraBridgeError, match=r"has no lora_train_meta\.json"):
            lora_bridge.open_adapter(actor)
        computes(actor, "verl_fsdp2", source_alpha=7)

    def test_the_alpha_that_the_sft_trainer_records_is_not_trusted(self, copy, computes, tmp_path):
        """An imitation of its layout, which has no folder for the role."""
        step = (copy("verl_fsdp2") / ACTOR).rename(tmp_path / "global_step_9")
        edit_json(step / "lora_train_meta.json", lora_alpha=16)
        with pytest.raises(LoraBridgeError, match=r"(?s)SFT trainer.*16.*source_alpha"):
            lora_bridge.open_adapter(step)
        computes(step, "verl_fsdp2", source_alpha=7)

    def test_pefts_config_says_what_verl_does_not(self, copy, computes):
        actor = copy("verl_fsdp1") / ACTOR
        edit_json(actor / "lora_train_meta.json", r=4)
        with pytest.raises(LoraBridgeError, match=r"(?s)rank 3, where 4.*adapter_config\.json"):
            lora_bridge.open_adapter(actor)
        LoraConfig(r=3, lora_alpha=7 / 3**0.5, use_rslora=True).save_pretrained(actor)
        computes(actor, "verl_fsdp1")

    @pytest.mark.parametrize(
        ("state", "message"),
        [
            ({"lm_head.weight": torch.ones(2)}, "no LoRA tensors"),
            ({"a.lora_A.default.weight": 3}, "is no tensor"),
            ({"a.lora_A.default.weight": os.getcwd}, "asks to unpickle"),
            ([1], "no state dict"),
        ],
    )
    def test_other_contents(self, tmp_path, state, message):
        torch.save(state, tmp_path / "model_world_size_1_rank_0.pt")
        with pytest.raises(LoraBridgeError, match=message):
            lora_bridge.open_adapter(tmp_path)

    @pytest.mark.parametrize("settings", [{"use_dora": True}, {"modules_to_save": ["lm_head"]}])
    def test_what_else_was_trained_is_not_taken_for_the_base(self, tmp_path, settings):
        model = get_peft_model(tiny_models.build("qwen3"), LoraConfig(r=2, target_modules=["q_proj"], **settings))
        torch.save(model.state_dict(), tmp_path / "model_world_size_1_rank_0.pt")
        with pytest.raises(LoraBridgeError, match=r"lora_magnitude_vector|modules_to_save"):
            lora_bridge.convert(tmp_path, to="vllm", model=model.config, source_alpha=8)


class TestTrainer:
    BASE = RUNS / "trainer_fsdp2"

    def test_alpha_must_come_from_somewhere(self, copy, computes):
        run = copy("trainer_fsdp2")
        with pytest.raises(LoraBridgeError, match=r"(?s)gives alpha.*source_alpha"):
            lora_bridge.open_adapter(run, model=self.BASE)
        computes(run, "trainer_fsdp2", model=self.BASE, source_alpha=7)
        targets = ["k_proj", "gate_proj", "up_proj", "down_proj"]
        LoraConfig(r=3, lora_alpha=7, target_modules=targets).save_pretrained(run)
        computes(run, "trainer_fsdp2", model=self.BASE)

    @pytest.mark.parametrize(
        ("lost", "message"), [("__2_0.distcp", "lacks __2_0"), (".metadata", "still being written")]
    )
    def test_missing_files(self, copy, lost, message):
        run = copy("trainer_fsdp2")
        (run / SHARDS / lost).unlink()
        with pytest.raises(LoraBridgeError, match=message):
            lora_bridge.open_adapter(run, model=self.BASE, source_alpha=7)

    def test_a_whole_model_as_accelerates_save_state_has_it(self, tmp_path):
        source = case("qwen3-all")
        state = peft_loader.load(source.base, source.folder).state_dict()
        dcp.save({"model": state}, checkpoint_id=tmp_path / "pytorch_model_fsdp_0", no_dist=True)
        assert_identical(tensors_of(tmp_path, model=source.base, source_alpha=5), source.tensors)

    def test_the_last_of_a_real_trainers_checkpoints(self, tmp_path):
        model = get_peft_model(tiny_models.build("qwen3"), LoraConfig(r=2, lora_alpha=5, target_modules=["q_proj"]))
        settings = {"max_steps": 10, "save_steps": 5, "learning_rate": 0.05, "save_only_model": True, "use_cpu": True}
        data = [{"input_ids": ids, "labels": ids} for ids in tiny_models.TOKENS]
        arguments = transformers.TrainingArguments(tmp_path / "run", report_to=[], disable_tqdm=True, **settings)
        transformers.Trainer(model, arguments, train_dataset=data).train()
        lora_bridge.convert(tmp_path / "run", tmp_path / "out", to="peft", model=model.config)
        found = tiny_models.logits(peft_loader.load("qwen3", tmp_path / "out"))
        torch.testing.assert_close(found, tiny_models.logits(model.eval()))


class TestAutomodel:
    def test_a_step_that_is_not_whole(self, copy):
        step = copy("automodel") / "epoch_0_step_2"
        (step / ".incomplete").touch()
        with pytest.raises(LoraBridgeError, match="has not finished"):
            lora_bridge.open_adapter(step, model=RUNS / "automodel")

    def test_the_pointer_passes_over_a_later_step(self, copy, computes):
        run = copy("automodel")
        shutil.copytree(RUNS / "automodel_rank_scaling/run/epoch_0_step_2", run / "epoch_0_step_9")
        computes(run, "automodel", model=RUNS / "automodel")

    def test_nemo_rls_step(self, tmp_path, computes):
        """The files are Automodel's own, and the folders imitate NeMo-RL's."""
        name = "automodel_rank_scaling"
        shutil.copytree(RUNS / name / "run/epoch_0_step_2", tmp_path / "run/step_10/policy/weights")
        (tmp_path / "run/step_10/policy/tokenizer").mkdir()
        for place in ("run", "run/step_10/policy", "run/step_10/policy/tokenizer"):
            computes(tmp_path / place, name, model=RUNS / name)

    @pytest.mark.parametrize(("release", "layout"), [("0.18.1", "peft-0.18"), ("0.19.1", "peft-0.19.1")])
    def test_its_file_settles_the_orientation_of_square_experts(self, tmp_path, release, layout):
        """An imitation: that release of PEFT wrote the tensors."""
        source = case(f"olmoe-experts-peft{release}-tf5.6.2")
        square = {key.replace(".base_layer", ""): value for key, value in source.tensors.items() if "base_layer" in key}
        config = without(source.config, "peft_version") | {"target_parameters": ["mlp.experts.gate_up_proj"]}
        folder = save_adapter(tmp_path / "model", square, config, source.base)
        with pytest.raises(LoraBridgeError, match="nothing settles the orientation"):
            lora_bridge.open_adapter(folder)
        (folder / "automodel_peft_config.json").write_text(json.dumps({"paramwrapper_layout": layout}))
        lora_bridge.convert(folder, tmp_path / "out", to="peft")
        torch.testing.assert_close(
            peft_loader.updates(source.base, tmp_path / "out"), without(source.update, "down_proj")
        )


class TestGptOss:
    """Imitations of other trainers' keys, made of the factors of a PEFT fixture whose update is known."""

    SOURCE = case("gpt_oss-all")

    def experts(self, blocks):
        """Each parameter's A as [E, r, in] and B as [E, out, r]. With `blocks`, gate's rows come before up's."""
        for key, a in self.SOURCE.tensors.items():
            if ".experts." in key and "lora_A" in key:
                b = self.SOURCE.tensors[key.replace("lora_A", "lora_B")].unflatten(1, (-1, 4)).permute(2, 0, 1)
                leaf = "gate_up_proj" if "base_layer" in key else "down_proj"
                if blocks and leaf == "gate_up_proj":
                    b = torch.cat([b[:, ::2], b[:, 1::2]], 1)
                yield key.partition(".experts.")[0] + ".experts", leaf, a.unflatten(0, (4, -1)), b

    def per_expert(self, folder, spelling, blocks):
        tensors = without(self.SOURCE.tensors, r"\.experts\.")
        for parent, leaf, *factors in self.experts(blocks):
            for name, factor in zip("AB", factors, strict=True):
                tensors |= {f"{parent}.{spelling.format(leaf, e)}.lora_{name}.weight": factor[e] for e in range(4)}
        return self.SOURCE.copy(folder, tensors, target_parameters=None)

    def assert_right(self, folder, **options):
        lora_bridge.convert(folder, folder.with_name("out"), to="peft", **options)
        torch.testing.assert_close(peft_loader.updates(self.SOURCE.base, folder.with_name("out")), self.SOURCE.update)

    def test_unsloths_lists_of_experts(self, tmp_path):
        self.assert_right(self.per_expert(tmp_path / "in", "{0}s.{1}", blocks=False))

    def test_a_gap_in_unsloths_list(self, tmp_path):
        tensors = load_file(self.per_expert(tmp_path / "in", "{0}s.{1}", blocks=False) / "adapter_model.safetensors")
        folder = self.SOURCE.copy(tmp_path / "gap", without(tensors, r"down_projs\.2\."))
        with pytest.raises(LoraBridgeError, match=r"(?s)down_projs\.2 is missing.*exclude.*down_projs\.2"):
            lora_bridge.open_adapter(folder)
        lora_bridge.convert(folder, tmp_path / "out", to="peft", exclude=["down_projs.2"])
        down = peft_loader.updates(self.SOURCE.base, tmp_path / "out")["model.layers.0.mlp.experts.down_proj"]
        assert down.flatten(1).any(1).tolist() == [True, True, False, True]

    def test_ms_swifts_arguments_settle_the_row_order(self, tmp_path):
        folder = self.per_expert(tmp_path / "checkpoint-5", "{1}.{0}", blocks=True)
        with pytest.raises(LoraBridgeError, match="nothing settles the row order"):
            lora_bridge.open_adapter(folder)
        (folder / "args.json").write_text(json.dumps({"tensor_model_parallel_size": 2}))
        self.assert_right(folder)

    def test_bridges_three_axes_do_not(self, tmp_path):
        tensors = without(self.SOURCE.tensors, r"\.experts\.")
        for parent, leaf, a, b in self.experts(blocks=True):
            module = f"{parent}.base_layer" if leaf == "gate_up_proj" else parent
            tensors |= {f"{module}.lora_A.weight": a, f"{module}.lora_B.weight": b.permute(1, 2, 0)}
        folder = self.SOURCE.copy(tmp_path / "in", tensors)
        with pytest.raises(LoraBridgeError, match="nothing settles the row order"):
            lora_bridge.open_adapter(folder)
        self.assert_right(folder, row_order="megatron")


def test_a_shared_factor_does_not_hide_a_missing_expert(tmp_path):
    fixture = RUNS / "bridge_export_shared_outer"
    tensors = without(load_file(fixture / "run/adapter_model.safetensors"), r"experts\.1\.up_proj")
    folder = save_adapter(tmp_path, tensors, read_json(fixture / "run/adapter_config.json"), fixture)
    with pytest.raises(LoraBridgeError, match=r"experts\.1\.up_proj is missing"):
        lora_bridge.open_adapter(folder)


def test_a_ranks_file_from_another_save(tmp_path):
    replicated, plain = (
        copy_tree(FIXTURES / "runs" / name / "run", tmp_path / name) for name in ("verl_fsdp2_ddp", "verl_fsdp2")
    )
    file = next(replicated.rglob("*_rank_0.pt"))
    with zipfile.ZipFile(file) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    with zipfile.ZipFile(file, "w") as archive:
        for name, data in members.items():
            archive.writestr(name, (numpy.frombuffer(data, "float32") * 2).tobytes() if "/data/" in name else data)
    with pytest.raises(LoraBridgeError, match=r"replicas of .* disagree"):
        lora_bridge.convert(replicated, to="peft")
    os.utime(next(plain.rglob("*_rank_0.pt")), (0, 0))  # with no replica, only its age tells
    with pytest.raises(LoraBridgeError, match="stale-files"):
        lora_bridge.open_adapter(plain)
