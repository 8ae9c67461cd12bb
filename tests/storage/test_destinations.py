"""Folders as people prepare them, and other programs at work in them."""

import contextlib
import itertools
import multiprocessing
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
import torch

import lora_bridge
from lora_bridge import LoraBridgeError
from lora_bridge.storage import blocks as writing
from lora_bridge.storage.staging import publishing
from tests.checkpoints import published_tensors, save_checkpoint
from tests.support import CONFIG, ROOT, WEIGHTS, case, files, read_json, release_for, without

QWEN = case("qwen3_moe-all")
MODEL = read_json(QWEN.base / "config.json")
NOBODY = 65534


def write(destination, to="vllm", **options):
    return lora_bridge.convert(QWEN, destination, to=to, model=MODEL, **release_for(to), **options)


def test_the_working_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert write(".").next_step.endswith(f"adapter={tmp_path}")
    write(".", "megatron-bridge", force=True)
    assert sorted(os.listdir()) == ["iter_0000001", "latest_checkpointed_iteration.txt", "recipe_lines.py"]
    assert lora_bridge.diff(QWEN, ".", model=MODEL).same


@pytest.mark.stress
@pytest.mark.parametrize("mount", ["-t tmpfs none", "--bind volume"])
def test_a_mounted_volume(mount, tmp_path):
    for name in ("out", "volume"):
        (tmp_path / name).mkdir()
    convert = f"{sys.executable} -m lora_bridge convert {QWEN.folder} out --model {QWEN.base} --to"
    script = f"mount {mount} out && mkdir out/lost+found && {convert} megatron && {convert} vllm --force && ls -A out"
    environment = os.environ | {"PYTHONPATH": str(ROOT)}
    listed = subprocess.check_output(["unshare", "-rm", "sh", "-c", script], cwd=tmp_path, env=environment, text=True)
    assert listed.split()[-3:] == [CONFIG, WEIGHTS, "lost+found"]
    assert "lora-bridge" not in listed and sorted(os.listdir(tmp_path)) == ["out", "volume"]


@pytest.mark.parametrize("mode", [0o700, 0o2770], ids=oct)
def test_a_folder_keeps_its_mode_and_nothing_is_ever_more_open(mode, tmp_path):
    (out := tmp_path / "out").mkdir()
    out.chmod(mode)
    seen = set()

    def look(*_):
        seen.update(path.stat().st_mode & 0o7777 for path in tmp_path.iterdir() if path.is_dir())

    for force in (False, True):
        write(out, force=force, progress=look)
        look()
    assert seen == {mode}


@contextlib.contextmanager
def unprivileged():
    """A folder of a user whom modes bind, as they don't bind root."""
    with tempfile.TemporaryDirectory() as name:
        if is_root := os.geteuid() == 0:
            os.chown(name, NOBODY, -1)
            os.seteuid(NOBODY)
        try:
            yield Path(name)
        finally:
            if is_root:
                os.seteuid(0)


@pytest.fixture
def adapter(tmp_path):
    """In memory, and with every module that writing needs imported, so that another user can write it."""
    adapter = lora_bridge.open_adapter({k: v.clone() for k, v in QWEN.tensors.items()}, QWEN.config, model=MODEL)
    lora_bridge.convert(adapter, tmp_path / "warm", to="vllm")
    return adapter


def test_a_read_only_folder_is_refused_and_nothing_is_left(adapter):
    with unprivileged() as folder:
        lora_bridge.convert(adapter, folder / "out", to="vllm")
        (folder / "out").chmod(0o555)
        with pytest.raises(LoraBridgeError, match="read-only"):
            lora_bridge.convert(adapter, folder / "out", to="vllm", force=True)
        assert os.listdir(folder) == ["out"]


def test_a_private_folder_in_one_that_we_cannot_write(adapter):
    with unprivileged() as folder:
        (folder / "mine").mkdir()
        folder.chmod(0o555)
        for force in (False, True):
            lora_bridge.convert(adapter, folder / "mine", to="vllm", force=force)
        assert sorted(os.listdir(folder / "mine")) == [CONFIG, WEIGHTS]


def test_force_is_not_suggested_for_a_model_or_where_it_would_not_help(tmp_path, cli):
    model = save_checkpoint(tmp_path / "model", published_tensors(QWEN), QWEN.base)
    (tmp_path / "notes").mkdir()
    (tmp_path / "notes" / "plan.txt").write_text("precious")
    for destination, cause in ((model, "holds a whole model"), (tmp_path / "notes", "neither an adapter nor a model")):
        done = cli("convert", QWEN, destination, "--to", "vllm", "--model", QWEN.base)
        assert (done.status, cause in done.err, "--force" in done.err) == (1, True, False)


@pytest.mark.parametrize("when", ["first", "last"])
@pytest.mark.parametrize("job", ["vllm", "megatron-bridge", "merge"])
def test_a_staged_file_that_a_cleaner_removes(job, when, tmp_path):
    base, out = save_checkpoint(tmp_path / "base", published_tensors(QWEN), QWEN.base), tmp_path / "out"
    before = files(write(out).path)

    def clean(done, total):
        for path in tmp_path.glob(".out*/**/*") if when == "first" or done == total else ():
            if path.suffix in (".safetensors", ".distcp"):
                path.unlink()

    with pytest.raises(LoraBridgeError, match="removed while it was written"):
        if job == "merge":
            lora_bridge.merge(QWEN, out, model=base, force=True, progress=clean)
        else:
            write(out, job, force=True, progress=clean)
    assert files(out) == before


@pytest.mark.parametrize("to", ["vllm", "megatron", "megatron-bridge"])
def test_a_config_is_never_paired_with_the_weights_of_another_save(to, tmp_path):
    class ModelThatIsReadAfterTheConfig:
        def to_dict(self):
            write(tmp_path / "latest", to, alpha=64, force=True)
            return MODEL

    write(tmp_path / "latest", to)
    with pytest.raises(LoraBridgeError, match="changed while it was read"):
        lora_bridge.open_adapter(tmp_path / "latest", model=ModelThatIsReadAfterTheConfig())


@pytest.mark.sweep
@pytest.mark.parametrize("in_place", [False, True], ids=["swapped", "in place"])
@pytest.mark.stress
def test_a_thousand_reads_beside_a_writer(in_place, tmp_path, monkeypatch):
    """Each save is the same update at another alpha, so a config with another save's weights gives a wrong one."""
    monkeypatch.setattr(publishing, "_is_mount_point", lambda _: in_place)
    one_module = without(QWEN.tensors, r"^(?!.*layers\.0.*o_proj)")
    config = QWEN.config | {"layers_to_transform": [0]}
    adapter, latest = lora_bridge.open_adapter(one_module, config, model=MODEL), tmp_path / "latest"
    lora_bridge.convert(adapter, latest, to="vllm")

    def keep_replacing():
        torch.set_num_threads(1)
        for step in itertools.count():
            lora_bridge.convert(adapter, latest, to="vllm", alpha=2 ** (step % 8), force=True)

    writer = multiprocessing.get_context("fork").Process(target=keep_replacing)
    writer.start()
    reads, refusals, alphas = 0, 0, set()
    try:
        while reads < 1000 or not refusals:
            assert writer.is_alive()
            try:
                opened = lora_bridge.open_adapter(latest, model=MODEL)
                assert lora_bridge.diff(adapter, opened).same
            except LoraBridgeError:
                refusals += 1
            else:
                reads += 1
                alphas.add(opened.describe()["modules"][0]["scale"])
    finally:
        writer.kill()
    assert len(alphas) > 4


LATE = """
import atexit, sys, threading, lora_bridge

def export(name):
    lora_bridge.convert(sys.argv[1], f"{sys.argv[3]}/{name}", to="vllm", model=sys.argv[2])

def after_the_main_thread():
    threading.main_thread().join()
    export("thread")

atexit.register(export, "atexit")
threading.Thread(target=after_the_main_thread).start()
"""


def test_an_export_that_outlives_the_main_thread(tmp_path):
    done = subprocess.run([sys.executable, "-c", LATE, QWEN, QWEN.base, tmp_path], cwd=ROOT, capture_output=True)
    expected = files(write(tmp_path / "usual").path)[WEIGHTS]
    assert [files(tmp_path / name).get(WEIGHTS) for name in ("thread", "atexit")] == [expected] * 2, done.stderr


def test_ctrl_c_stops_a_merge_within_a_tensor(tmp_path, monkeypatch):
    monkeypatch.setattr("lora_bridge.weights.update.TILE_ELEMENTS", 1)  # a band for each row
    stacked = {key: value for key, value in published_tensors(QWEN).items() if ".experts." in key}
    base = save_checkpoint(tmp_path / "base", stacked, QWEN.base, files=1)
    writes, write_at = [], writing.write_at
    monkeypatch.setattr(writing, "write_at", lambda *arguments: writes.append(write_at(*arguments)))

    def interrupt(done, total):
        if len(writes) > 2:
            writes.clear()
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        lora_bridge.merge(case("qwen3_moe-down"), tmp_path / "out", model=base, progress=interrupt)
    assert len(writes) < 24  # the rows of one expert
    assert os.listdir(tmp_path) == ["base"]


def test_a_shard_that_was_copied_over_another_is_refused(tmp_path):
    shards = write(tmp_path / "shards", "megatron", tp=4).path
    assert lora_bridge.open_adapter(shards, model=MODEL).notes == []
    shutil.copy(shards / "adapter_model-02-of-04.safetensors", shards / "adapter_model-03-of-04.safetensors")
    with pytest.raises(LoraBridgeError, match="identical-files"):
        lora_bridge.convert(shards, to="vllm", model=MODEL)
    (note,) = lora_bridge.convert(shards, to="vllm", model=MODEL, allow=["identical-files"]).notes
    assert note.startswith("as allowed, adapter_model-02-of-04.safetensors and adapter_model-03-of-04.safetensors")
