"""What `force` leaves alone, an adapter that is replaced together with its base, and URLs."""

import os
from pathlib import Path

import pytest

import lora_bridge
from lora_bridge import LoraBridgeError
from lora_bridge.storage.staging import publishing
from tests.judges.peft_training import train
from tests.judges.tiny_models import CONFIGS
from tests.support import CONFIG, FIXTURES, case, copy_tree, edit_json, files, release_for

QWEN = case("qwen3_moe-all")


def write(destination, to="peft", **options):
    return lora_bridge.convert(QWEN, destination, to=to, model=QWEN.base, **release_for(to), **options)


@pytest.mark.parametrize("from_inside", [False, True], ids=["swapped", "file by file"])
def test_force_keeps_the_users_own_files(from_inside, tmp_path, monkeypatch):
    folder, own = write(tmp_path / "out", "megatron", tp=2).path, {"README.md": b"1", "eval.csv": b"2", ".note": b"3"}
    for name, data in own.items():
        (folder / name).write_bytes(data)
    monkeypatch.chdir(folder if from_inside else tmp_path)
    write(folder, force=True)
    assert files(folder) == files(write(tmp_path / "fresh").path) | own


@pytest.mark.parametrize("file", ["optimizer.pt", "trainer_state.json", "vit.safetensors", "adapter_model.bin"])
def test_force_does_not_touch_a_trainers_step(file, tmp_path):
    step = QWEN.copy(tmp_path / "checkpoint-500")
    (step / file).write_text("irreplaceable")
    before = files(step)
    with pytest.raises(LoraBridgeError, match=file):
        write(step, force=True)
    assert files(step) == before


def test_force_replaces_our_checkpoint_but_not_one_that_bridge_saved(tmp_path):
    run = copy_tree(FIXTURES / "bridge/with_optimizer", tmp_path / "run")
    before = files(run)
    with pytest.raises(LoraBridgeError, match="will not remove it"):
        write(run, "megatron-bridge", force=True)
    assert files(run) == before
    assert write(write(tmp_path / "ours", "megatron-bridge").path, force=True).kept == "bit-exact"
    assert not (tmp_path / "ours/iter_0000001").exists()


@pytest.mark.parametrize("published", [0, 1, 2])
def test_a_new_base_is_never_beside_the_old_adapter(published, tmp_path, monkeypatch):
    """Ctrl-C comes once this many of the two folders are in their places."""
    old = train(CONFIGS["qwen3_moe"], tmp_path / "old", modules_to_save=["model.norm"]).adapter
    new = train(
        CONFIGS["qwen3_moe"], tmp_path / "new", target_modules=["q_proj"], modules_to_save=["input_layernorm"]
    ).adapter
    served, base = tmp_path / "served", tmp_path / "base"
    lora_bridge.convert(old, served, to="vllm", merge_rest=base)
    before, publish, calls = (files(served), files(base)), publishing.Swap.publish, []

    def interrupted(self, stage):
        if len(calls) < published:
            calls.append(publish(self, stage))
        if len(calls) == published:
            raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(publishing.Swap, "publish", interrupted)
        lora_bridge.convert(new, served, to="vllm", merge_rest=base, force=True)
    struck = files(served), files(base)
    lora_bridge.convert(new, served, to="vllm", merge_rest=base, force=True)
    after = files(served), files(base)
    assert before[0] != after[0] and before[1] != after[1]
    if published == 1:
        assert struck[1] == after[1] and CONFIG not in struck[0]
    else:
        assert struck == (after if published else before)


def test_a_merge_of_the_rest_is_held_against_the_whole_update(tmp_path):
    run = train(CONFIGS["qwen3_moe"], tmp_path, target_parameters=["gate.weight"])
    run.base_as_trained().bfloat16().save_pretrained(tmp_path / "narrow")
    options = {"to": "vllm", "model": tmp_path / "narrow", "merge_rest": tmp_path / "rest", "force": True}
    edit_json(run.adapter / CONFIG, alpha_pattern={r"gate\.weight": 1e-4})
    assert lora_bridge.convert(run.adapter, tmp_path / "served", **options).error > 0.9  # in the routers
    edit_json(run.adapter / CONFIG, lora_alpha=1e-6)
    with pytest.raises(LoraBridgeError, match="lossy=True"):
        lora_bridge.convert(run.adapter, tmp_path / "served", **options)


@pytest.mark.parametrize(
    "url", ["s3://key:secret@bucket/run", Path("gs://bucket/run?secret"), "zip::s3://secret"], ids=str
)
def test_a_url_is_never_a_local_folder(url, tmp_path, monkeypatch, cli):
    monkeypatch.chdir(tmp_path)
    for command in (
        ["convert", QWEN, url, "--to", "peft"],
        ["convert", QWEN, "out", "--to", "vllm", "--merge-rest", url],
        ["combine", QWEN, "--into", url, "--to", "peft"],
        ["merge", QWEN, url],
        ["push", QWEN, "http://127.0.0.1:1", "--through", url],
        ["inspect", url],
    ):
        done = cli(*command, "--model", QWEN.base)
        assert done.status == 1 and "URL" in done.err and "secret" not in done.err
    assert os.listdir(tmp_path) == []
