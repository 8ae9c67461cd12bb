"""Whatever happens during a write, the destination is whole or as it was, and the source is untouched."""

import itertools
import os
import resource
import shutil
import signal
import subprocess
import sys
import threading
import time

import pytest

import lora_bridge
from lora_bridge import LoraBridgeError
from lora_bridge.storage import staging as syncing
from lora_bridge.storage.staging import publishing
from tests import faults
from tests.checkpoints import published_tensors, save_checkpoint
from tests.support import CONFIG, WEIGHTS, case, files, release_for, restore_ctrl_c, without

QWEN = case("qwen3_moe-all")


@pytest.fixture
def source(tmp_path):
    return QWEN.copy(tmp_path / "source")


@pytest.fixture
def out(tmp_path):
    """A destination that is alone in its folder, so that leftovers show."""
    (tmp_path / "parent").mkdir()
    return tmp_path / "parent" / "out"


def writer(job, tmp_path, out):
    """Its sources are small, because a write runs once for each call that it makes."""
    targets = [f"layers.1.mlp.experts.{leaf}" for leaf in ("gate_up_proj", "down_proj")]
    adapter = QWEN.copy(
        tmp_path / "inputs" / "adapter", without(QWEN.tensors, r"layers\.0|self_attn"), target_parameters=targets
    )
    if job != "merge":
        return lambda: lora_bridge.convert(adapter, out, to=job, force=True, **release_for(job))
    tensors = {key: value for key, value in published_tensors(QWEN).items() if "layers.1.mlp" in key}
    base = save_checkpoint(tmp_path / "inputs" / "base", tensors, QWEN.base, files=1)
    return lambda: lora_bridge.merge(adapter, out, model=base, force=True)


FAULTS = {
    "kill": (faults.kill, faults.CHANGE_FILES, -signal.SIGKILL),
    "Ctrl-C": (faults.press_ctrl_c, faults.CHANGE_FILES, faults.INTERRUPTED),
    "full disk": (faults.fill_the_disk, faults.NEED_SPACE, faults.REFUSED),
}
# Each write, with the faults that `./dev stress` gives it. `./dev sweep` gives every write every fault.
WRITES = {
    ("megatron", "absent"): ["Ctrl-C"],
    ("vllm", "old"): FAULTS,
    ("vllm", "old, no swap"): ["kill"],
    ("vllm", "old, in place"): ["kill", "full disk"],
    ("megatron-bridge", "old"): ["full disk"],
    ("merge", "old"): ["full disk"],
}


@pytest.mark.sweep
@pytest.mark.parametrize(
    ("job", "before", "fault"),
    [(*write, fault) for write, some in WRITES.items() for fault in (FAULTS if os.environ.get("ALL_FAULTS") else some)],
)
@pytest.mark.stress
def test_a_fault_at_every_point_of_a_write(job, before, fault, tmp_path, out, monkeypatch):
    write, (strike, calls, usual_ending) = writer(job, tmp_path, out), FAULTS[fault]
    monkeypatch.setattr(syncing, "_SYNC_SECONDS", 60)  # so that every run makes the same calls
    write()
    whole, inputs, old = files(out), files(tmp_path / "inputs"), {CONFIG: b"old", WEIGHTS: b"old"}
    if "no swap" in before:
        monkeypatch.setattr(publishing, "_exchange", lambda *_: False)
    if "in place" in before:
        monkeypatch.setattr(publishing, "_is_mount_point", lambda _: True)
    seen = []
    for at in itertools.count():
        shutil.rmtree(out)
        if before != "absent":
            out.mkdir()
            for name, data in old.items():
                (out / name).write_bytes(data)
        ending = faults.with_fault(write, strike, at, calls)
        if ending == faults.NO_FAULT:
            break
        assert ending in (usual_ending, faults.RECOVERED), at
        if fault == "full disk":
            assert os.listdir(out.parent) in ([], ["out"]), at
        if "in place" in before and (out / CONFIG).exists():  # whatever is hidden, what shows is of one save
            assert {name: (out / name).read_bytes() for name in old} in (whole, old), at
        # Killed between two renames: the next writer puts it back.
        if ("no swap" in before and not out.exists()) or ("in place" in before and any(out.glob(".*"))):
            assert fault == "kill" or "in place" in before
            with pytest.raises(LoraBridgeError, match="already exists"):
                lora_bridge.convert(QWEN, out, to="peft", model=QWEN.base)
        state = files(out) if out.exists() else None
        assert state in (whole, None if before == "absent" else old), at
        assert state == whole or ending != faults.RECOVERED, at
        seen.append(state == whole)
        write()
        assert (os.listdir(out.parent), files(out)) == (["out"], whole), at
    assert seen.count(False) > 5 and True in seen
    assert files(tmp_path / "inputs") == inputs


@pytest.mark.parametrize("job", ["megatron", "megatron-bridge", "merge"])
def test_a_write_that_the_kernel_cuts_short(job, tmp_path, out):
    write = writer(job, tmp_path, out)
    ending = faults.with_fault(write, lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (4000, 4000)), at=0)
    assert (ending, os.listdir(out.parent)) == (faults.REFUSED, [])


def test_a_sync_that_fails_once_in_the_background(source, out, monkeypatch):
    failed, sync = threading.Event(), syncing.sync

    def fail_once(path):
        if not failed.is_set():
            failed.set()
            faults.fill_the_disk()
        sync(path)

    monkeypatch.setattr(syncing, "sync", fail_once)
    with pytest.raises(LoraBridgeError, match="No space left"):
        lora_bridge.convert(source, out, to="vllm", progress=lambda *_: failed.wait(30))
    assert os.listdir(out.parent) == []


STALLED = """
import sys, time
from lora_bridge import cli
from lora_bridge.storage.staging import publishing
publishing.Swap.publish = lambda *_: time.sleep(60)
cli.main()
"""


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_the_command_keeps_a_second_writer_out_and_cleans_up_on_a_signal(number, source, out):
    command = [sys.executable, "-c", STALLED, "convert", source, out, "--to", "vllm"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, preexec_fn=restore_ctrl_c) as first:
        while not any(out.parent.glob(f"*/{CONFIG}")):
            assert first.poll() is None
            time.sleep(0.05)
        with pytest.raises(LoraBridgeError, match="another process is writing"):
            lora_bridge.convert(source, out, to="peft", force=True)
        assert any(out.parent.glob(f"*/{CONFIG}"))
        first.send_signal(number)
        assert "Traceback" not in first.stderr.read()
    assert (first.returncode, os.listdir(out.parent)) == (128 + number, [])


def test_a_destination_that_appears_meanwhile_is_not_replaced(source, out):
    with pytest.raises(LoraBridgeError, match="already exists"):
        lora_bridge.convert(source, out, to="vllm", progress=lambda *_: QWEN.copy(out))
    assert (os.listdir(out.parent), files(out)) == (["out"], files(source))


@pytest.mark.parametrize("destination", ["source", "source/inner", "source/../source", "link", "link/inner", "."])
def test_a_destination_that_overlaps_the_source(destination, source, tmp_path, cli):
    (tmp_path / "link").symlink_to(source)
    before = files(source)
    done = cli("convert", source, tmp_path / destination, "--to", "peft", "--force")
    assert (done.status, files(source)) == (1, before)
    assert "overlaps the input" in done.err


def test_a_destination_that_the_sources_links_lead_into(source, tmp_path):
    (tmp_path / "links").mkdir()
    for name in (CONFIG, WEIGHTS):
        (tmp_path / "links" / name).symlink_to(source / name)
    with pytest.raises(LoraBridgeError, match="overlaps"):
        lora_bridge.convert(tmp_path / "links", source, to="vllm", force=True)


def test_the_base_model_is_never_the_destination(source, tmp_path):
    base = save_checkpoint(tmp_path / "base", published_tensors(QWEN), QWEN.base)
    before = files(base)
    with pytest.raises(LoraBridgeError, match="overlaps"):
        lora_bridge.merge(source, base, model=base, force=True)
    with pytest.raises(LoraBridgeError, match="overlaps"):
        lora_bridge.convert(source, base, to="peft", model=base, force=True)
    assert files(base) == before


def rewrite_in_place(path):
    with path.open("r+b") as file:
        file.seek(-4, os.SEEK_END)
        file.write(bytes(4))


def replace_with_a_copy(path):
    os.replace(shutil.copy2(path, f"{path}.new"), path)


@pytest.mark.parametrize("change", [rewrite_in_place, replace_with_a_copy, os.unlink, lambda p: os.truncate(p, 100)])
@pytest.mark.parametrize("format", ["peft", "megatron", "megatron-bridge"])
def test_a_source_that_changes_while_it_is_read(format, change, source, out, tmp_path, monkeypatch):
    lora_bridge.convert(source, tmp_path / "changing", to=format, **release_for(format))
    path = max((p for p in (tmp_path / "changing").rglob("*") if p.suffix != ".json"), key=os.path.getsize)
    opened, reads, read = lora_bridge.open_adapter(tmp_path / "changing"), itertools.count(), os.preadv
    time.sleep(0.02)  # the file system's clock is coarse

    def read_and_change(*arguments):
        if next(reads) == 3:
            change(path)
        return read(*arguments)

    monkeypatch.setattr(os, "preadv", read_and_change)
    with pytest.raises(LoraBridgeError, match="changed while it was read"):
        lora_bridge.convert(opened, out, to="vllm")
    assert os.listdir(out.parent) == []


@pytest.mark.parametrize(
    "held", [["notes.txt"], [CONFIG], ["config.json", "main.py"], [CONFIG, WEIGHTS, f"checkpoint-5/{WEIGHTS}"], [""]]
)
def test_force_removes_only_an_adapter_or_a_model(held, source, out, cli):
    for name in held:
        (out / name).parent.mkdir(exist_ok=True)
        (out / name).write_text("precious")
    before = files(out.parent)
    done = cli("convert", source, out, "--to", "peft", "--force")
    assert (done.status, files(out.parent)) == (1, before)
    assert "--force will not remove it" in done.err


def test_nothing_is_replaced_without_force_but_an_empty_folder_is_filled(source, out, cli):
    out.mkdir()
    assert cli("convert", source, out, "--to", "megatron").status == 0
    before = files(out)
    done = cli("convert", source, out, "--to", "peft")
    assert (done.status, files(out), "--force" in done.err) == (1, before, True)
    assert cli("convert", source, out, "--to", "peft", "--force").status == 0
    assert sorted(files(out)) == [CONFIG, WEIGHTS]
