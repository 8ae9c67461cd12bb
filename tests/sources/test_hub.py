"""A run on the Hub must read as its folder does, from a part of its files. The client is real, and the Hub a mock."""

import shutil

import httpx2
import huggingface_hub
import pytest
import torch
from huggingface_hub.errors import OfflineModeIsEnabled
from safetensors.torch import save_file

import lora_bridge
from lora_bridge import LoraBridgeError
from lora_bridge.refit import WeightStream
from tests import mock_hub
from tests.checkpoints import load_checkpoint, published_tensors, save_checkpoint
from tests.judges import tiny_models
from tests.support import CONFIG, FIXTURES, WEIGHTS, assert_identical, case, edit_json, read_json

RUNS, QWEN, RUN = FIXTURES / "runs", case("qwen3_moe-all"), "someone/run"
BRIDGE = FIXTURES / "bridge/shared_tp2_ep2"
NEMO = "checkpoints/default--val_loss=1.2500-epoch=0-consumed_samples=24.0-last"
INDEX = "model.safetensors.index.json"


@pytest.fixture
def hub(tmp_path):
    with mock_hub.serving(tmp_path / "cache") as hub:
        yield hub


def base_of(fixture):
    about = read_json(fixture / "about.json")
    return tiny_models.CONFIGS[about["model"]] | about["config"] if "model" in about else fixture


def add(folder, *names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text("not for a reader")


def assert_same(on_hub, local, **options):
    found, expected = (lora_bridge.convert(source, to="peft", **options) for source in (on_hub, local))
    assert_identical(found.tensors, expected.tensors)
    assert found.config == expected.config


def steps(folder, *numbers):
    for number in numbers:
        QWEN.copy(folder / f"checkpoint-{number}", lora_alpha=number)
    return folder


def taken(name):
    adapter = lora_bridge.open_adapter(name)
    return adapter.config["lora_alpha"], " ".join(adapter.notes)


@pytest.mark.parametrize(
    ("name", "step", "inner", "unwanted"),
    [
        (
            "verl_overlap_tp2",
            "global_step_3",
            "actor/model/huggingface/adapter",
            ["actor/optimizer/dist_ckpt/__0_0.distcp", "critic/model/dist_ckpt/__0_0.distcp", "data.pt"],
        ),
        ("verl0.7_ep2", "global_step_3", "actor/adapter_checkpoint", ["data.pt"]),
        ("verl_fsdp1", "global_step_2", "actor/huggingface", ["actor/optim_world_size_2_rank_0.pt"]),
        ("skyrl_fsdp", "global_step_2", "policy/lora_adapter", ["policy/optim_world_size_2_rank_0.pt"]),
        ("skyrl_fsdp_export", "global_step_2", "policy", ["policy/model_world_size_2_rank_0.pt"]),
        ("skyrl_canonical_tp2", "global_step_3", "policy", ["policy/__0_0.distcp", "policy/.metadata"]),
        ("miles_etp2", "iter_0000003", "adapter", ["adapter/training_state_rank0.pt"]),
        ("swift_deepseek_rslora_tp2", "checkpoint-3", "iter_0000003", ["iter_0000003/common.pt"]),
        ("nemo_megatron_core0.15", NEMO, "context", ["context/io.json"]),
        ("trainer_fsdp2", "checkpoint-2", "optimizer_0", ["optimizer_0/state.bin"]),
        ("automodel_rank_scaling", "epoch_0_step_2", "model", ["optim/__0_0.distcp"]),
    ],
)
def test_each_trainers_run(name, step, inner, unwanted, hub, tmp_path):
    run = shutil.copytree(RUNS / name / "run", tmp_path / "run", symlinks=True)
    unwanted = [f"{step}/{file}" for file in unwanted]
    add(run, *unwanted)
    options = {"model": base_of(RUNS / name), "expert_fc2": "as-trained"}
    options |= {"source_alpha": 7} if name.startswith(("verl0.7", "trainer")) else {}
    for number, part in enumerate(("", f"{step}/{inner}")):  # a repository each, so that neither finds the cache full
        assert_same(f"{hub.upload(f'{RUN}{number}', run)}/{part}", run / part, **options)
    assert hub.fetched.isdisjoint(unwanted)


def test_a_repository_that_is_one_role_of_one_step(hub):
    hub.upload(RUN, RUNS / "verl_overlap_tp2/run/global_step_3/actor")
    with pytest.raises(LoraBridgeError, match="moe_shared_expert_overlap"):
        lora_bridge.open_adapter(f"{RUN}/model/huggingface/adapter")
    assert_same(RUN, RUNS / "verl_overlap_tp2/run", expert_fc2="as-trained")


def test_one_iteration_of_bridge_and_the_caches_shared_files(hub, tmp_path):
    for number in (1, 2):
        shutil.copytree(BRIDGE / "iter_0000001", tmp_path / f"run/iter_000000{number}")
    (tmp_path / "run/latest_checkpointed_iteration.txt").write_text("1")
    assert_same(hub.upload(RUN, tmp_path / "run"), BRIDGE / "iter_0000001", model=base_of(BRIDGE))
    assert {name.partition("/")[0] for name in hub.fetched} == {"iter_0000001", "latest_checkpointed_iteration.txt"}
    # An imitation of how the client keeps large files: in a store for all repositories, behind a second link.
    for number, blob in enumerate({path.resolve() for path in (tmp_path / "cache").rglob("*.distcp")}):
        (store := tmp_path / f"cache/blobs/{number:02}").mkdir(parents=True)
        blob.symlink_to(blob.rename(store / blob.name))
    assert_same(RUN, BRIDGE / "iter_0000001", model=base_of(BRIDGE))


def test_nemo_rl(hub, tmp_path):
    """An imitation of its folders."""
    iteration = shutil.copytree(BRIDGE / "iter_0000001", tmp_path / "run/step_10/policy/weights/iter_0000000")
    (iteration / "run_config.yaml").unlink()
    (tmp_path / "run/step_10/config.yaml").write_text("policy: {megatron_cfg: {peft: {alpha: 12}}}")
    assert_same(hub.upload(RUN, tmp_path / "run"), BRIDGE / "iter_0000001", model=base_of(BRIDGE))


def test_only_the_latest_steps_adapter_is_fetched(hub, tmp_path):
    run = steps(tmp_path / "run", 9, 10)
    add(run / "checkpoint-10", "optimizer.pt", "iter_0000010/__0_0.distcp", "pytorch_model_fsdp_0/__0_0.distcp")
    assert taken(hub.upload(RUN, run)) == (10, "of 2 steps, took checkpoint-10, which has the highest number")
    assert hub.fetched == {f"checkpoint-10/{CONFIG}", f"checkpoint-10/{WEIGHTS}"}


def test_subfolders_files_and_revisions(hub, tmp_path):
    run = steps(QWEN.copy(tmp_path / "run", lora_alpha=1), 9)
    hub.upload(RUN, run, "v1")
    QWEN.copy(run / "trial [2]", lora_alpha=2)
    hub.upload(RUN, steps(run, 10))
    assert taken(f"{RUN}/checkpoint-9@v1")[0] == taken(f"{RUN}/checkpoint-9/{WEIGHTS}")[0] == 9
    assert taken(f"{RUN}/trial [2]/")[0] == 2
    assert WEIGHTS not in hub.fetched
    assert taken(RUN)[0] == 1
    with pytest.raises(LoraBridgeError, match="checkpoint-10 is not in that repository"):
        taken(f"{RUN}/checkpoint-10@v1")


def test_a_subfolder_with_no_adapter_does_not_mean_the_one_around_it(hub, tmp_path):
    run = QWEN.copy(tmp_path / "run")
    QWEN.copy(run / "trials/first")
    taken(hub.upload(RUN, run))
    with pytest.raises(LoraBridgeError, match=f"(?s)is no adapter.*Choose one, such as {RUN}/trials/first"):
        taken(f"{RUN}/trials")


def test_steps_that_are_not_whole(hub, tmp_path):
    run = steps(tmp_path / "run", 9, 10)
    (run / "checkpoint-10-unfinished").touch()
    hub.upload(RUN, run)
    with pytest.raises(LoraBridgeError, match="still being written"):
        taken(f"{RUN}/checkpoint-10")
    assert not hub.fetched
    assert taken(RUN)[0] == 9
    add(run, "checkpoint-11/optimizer.pt")
    with pytest.raises(
        LoraBridgeError, match=r"(?s)checkpoint-11 is the run's latest step, but holds no adapter.*wait"
    ):
        taken(hub.upload(RUN, run))


def test_the_cache_serves_only_a_user_who_works_offline(hub, tmp_path):
    taken(f"{hub.upload(RUN, steps(tmp_path / 'run', 9, 10))}/checkpoint-9")
    for failure in (httpx2.ConnectError("down"), 401, 403, 404, 429, 503):
        hub.failure = failure
        with pytest.raises(LoraBridgeError, match="HF_HUB_OFFLINE=1"):
            taken(f"{RUN}/checkpoint-9")
    hub.failure = OfflineModeIsEnabled("as the client's own hook raises")
    assert taken(f"{RUN}/checkpoint-9") == (9, "")
    assert "the run may have a later step" in taken(RUN)[1]
    with pytest.raises(LoraBridgeError, match="checkpoint-10 is not in the cache"):
        taken(f"{RUN}/checkpoint-10")


@pytest.mark.parametrize("name", ["out/run/step_3", "someone/run/../other", "someone/run/.."])
def test_what_is_no_hub_id(name, hub, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "out").mkdir()
    with pytest.raises(LoraBridgeError, match="does not exist"):
        lora_bridge.open_adapter(name)


def test_a_bases_weights_are_fetched_by_its_index(hub, tmp_path):
    base = tmp_path / "models/bf16"
    save_checkpoint(base, published_tensors(QWEN), QWEN.base)
    expected = load_checkpoint(lora_bridge.merge(QWEN, tmp_path / "local", model=base).path)
    files = read_json(base / INDEX)["weight_map"]
    for name in set(files.values()):
        (base / name).rename(base / f"layers-{name}")
    edit_json(base / INDEX, weight_map={key: f"layers-{name}" for key, name in files.items()})
    wanted = {f"bf16/{path.name}" for path in base.iterdir()}
    add(base.parent, "config.json", "bf16/model-old.safetensors", "bf16/original/config.json")
    name = f"{hub.upload('someone/base', base.parent, 'v1')}/bf16@v1"
    done = lora_bridge.convert(QWEN, tmp_path / "served", to="vllm", model=name)
    assert hub.fetched == {"bf16/config.json"}
    assert done.next_step.startswith("vllm serve MODEL ")  # it takes no subfolder
    assert_identical(load_checkpoint(lora_bridge.merge(done.path, tmp_path / "merged").path), expected)
    torch.testing.assert_close(dict(WeightStream(name, QWEN, keep_stacked=True)), expected)
    assert hub.fetched == {*wanted, "bf16/original/config.json"}
    with pytest.raises(LoraBridgeError, match=r"someone/base/fp8@v1 has no config\.json"):
        lora_bridge.open_adapter(QWEN, model="someone/base/fp8@v1")


def test_a_failure_after_the_listing_does_not_give_the_old_upload(hub, tmp_path, monkeypatch):
    hub.upload(RUN, QWEN.copy(tmp_path / "old"))
    lora_bridge.open_adapter(RUN)
    hub.upload(RUN, QWEN.copy(tmp_path / "new", lora_alpha=50))
    answer, asked = hub.answer, []

    def fail_when_fetching(request):
        asked.append(request.url.path)
        return httpx2.Response(503) if any("/tree/" in path for path in asked[:-1]) else answer(request)

    monkeypatch.setattr("time.sleep", lambda seconds: None)
    huggingface_hub.set_client_factory(lambda: httpx2.Client(transport=httpx2.MockTransport(fail_when_fetching)))
    with pytest.raises(LoraBridgeError, match="Hub"):
        lora_bridge.open_adapter(RUN)
    huggingface_hub.set_client_factory(lambda: httpx2.Client(transport=httpx2.MockTransport(answer)))
    assert lora_bridge.diff(RUN, tmp_path / "new").same


def test_what_lies_beside_an_adapter_is_fetched_with_it(hub, tmp_path):
    folder = QWEN.copy(tmp_path / "adapter")
    save_file({"v_head.summary.weight": torch.ones(1, 24)}, folder / "value_head.safetensors")
    add(folder, "optimizer.pt")
    done = lora_bridge.convert(hub.upload(RUN, folder), tmp_path / "out", to="peft")
    assert (done.path / "value_head.safetensors").read_bytes() == (folder / "value_head.safetensors").read_bytes()
    assert "optimizer.pt" not in hub.fetched


def test_trainers_record_tells_that_a_step_is_later_than_the_root(hub, tmp_path):
    run = QWEN.copy(steps(tmp_path / "run", 9, 10), lora_alpha=9)
    for ended_at, expected in ((10, 9), (9, 10)):
        (run / "trainer_state.json").write_text(f'{{"global_step": {ended_at}}}')
        assert taken(hub.upload(RUN, run))[0] == expected
