"""Which step of a run a path stands for. Each step here is an adapter that PEFT saved, with its number as alpha."""

import json
import os
import time

import pytest

import lora_bridge
from lora_bridge import LoraBridgeError
from lora_bridge.operations.watch import _latest
from tests.support import WEIGHTS, case

NEMO = "llama--val_loss={}-step={}-consumed_samples=80.0"


def run_with(root, **steps):
    for name, number in steps.items():
        case("qwen3-all").copy(root / name, lora_alpha=number)
    return root


def taken(path):
    adapter = lora_bridge.open_adapter(path)
    return adapter.config["lora_alpha"], " ".join(adapter.notes)


@pytest.mark.parametrize(
    "name", ["checkpoint-{}", "global_step_{}", "step_{}", "iter_{:07}", "epoch_0_step_{}", NEMO.format(1.5, "{}")]
)
@pytest.mark.parametrize("within", [".", "checkpoints"])
def test_the_highest_number_is_taken_and_that_is_said(name, within, tmp_path):
    run_with(tmp_path / within, **{name.format(number): number for number in (9, 10)})
    assert taken(tmp_path) == (10, f"of 2 steps, took {name.format(10)}, which has the highest number")


def test_bare_numbers_are_steps_only_where_art_keeps_them(tmp_path, monkeypatch):
    monkeypatch.chdir(run_with(tmp_path / "checkpoints", **{"0040": 40, "9999": 9999, "10000": 10000}))
    assert taken(tmp_path) == taken(".") == (10000, "of 3 steps, took 10000, which has the highest number")
    assert taken("0040") == (40, "")
    with pytest.raises(LoraBridgeError, match="holds some: 4242, 1234"):
        taken(run_with(tmp_path / "seeds", **{"1234": 1, "4242": 2}))


def test_one_step_needs_no_note_and_other_folders_are_no_steps(tmp_path):
    assert taken(run_with(tmp_path, **{"checkpoint-5": 5, "checkpoint-5-merged": 6, "best_7": 7})) == (5, "")


@pytest.mark.parametrize(
    ("pointer", "text"),
    [
        ("latest_checkpointed_iteration.txt", "9\n"),
        ("latest_ckpt_global_step.txt", "9"),
        ("LATEST.txt", "/elsewhere/global_step_9/"),
        ("LATEST", None),
        ("last-checkpoint", None),
    ],
)
def test_the_trainers_pointer_is_followed(pointer, text, tmp_path):
    run_with(tmp_path, global_step_9=9, global_step_10=10)
    if text is None:
        (tmp_path / pointer).symlink_to("global_step_9")
    else:
        (tmp_path / pointer).write_text(text)
    assert taken(tmp_path) == (9, f"of 2 steps, took global_step_9, which {pointer} names")


@pytest.mark.parametrize("text", ["11", "", "..", "9" * 4000, "\x00\xff"])
def test_a_pointer_to_no_step(text, tmp_path):
    (run_with(tmp_path, step_9=9) / "LATEST.txt").write_text(text)
    with pytest.raises(LoraBridgeError, match="which is not there"):
        taken(tmp_path)


@pytest.mark.parametrize(("whole", "later"), [("step_9", "tmp_step_10"), (NEMO.format(2, 9), NEMO.format(1, 10))])
def test_a_step_that_is_marked_as_unfinished(whole, later, tmp_path):
    run_with(tmp_path, **{later: 10})
    if later != "tmp_step_10":
        (tmp_path / f"{later}-unfinished").touch()
    for path in (tmp_path, tmp_path / later, tmp_path / later / "adapter_model.safetensors"):
        with pytest.raises(LoraBridgeError, match="still being written"):
            taken(path)
    number, note = taken(run_with(tmp_path, **{whole: 9}))
    assert (number, note.endswith(f"{later} is still being written")) == (9, True)


def test_an_empty_latest_step_is_not_passed_over(tmp_path):
    (run_with(tmp_path, step_9=9) / "step_10").mkdir()
    for path in (tmp_path, tmp_path / "step_10"):
        with pytest.raises(LoraBridgeError, match=r"(?s)step_10.*still being written"):
            taken(path)


def test_a_folder_within_a_step_means_that_step(tmp_path, monkeypatch):
    (run_with(tmp_path, step_9=9, step_10=10) / "step_9/optimizer/state").mkdir(parents=True)
    monkeypatch.chdir(tmp_path / "step_9/optimizer/state")
    assert taken(".")[0] == 9


def test_a_folder_of_runs_lists_them(tmp_path):
    for name in ("v0", "v1"):
        (run_with(tmp_path / name, step_9=9) / "LATEST").symlink_to("step_9")
    with pytest.raises(LoraBridgeError, match="holds some: v1, v0"):
        taken(tmp_path)


def test_a_link_back_to_the_run_ends(tmp_path):
    (tmp_path / "step_1").symlink_to(".")
    with pytest.raises(LoraBridgeError, match="holds no adapter"):
        taken(tmp_path)


def continued_run(folder):
    """A first training ended with its adapter in the root, a day before the second saved a step."""
    llama = case("llama-all")
    for old in (llama.copy(folder, lora_alpha=100), llama.copy(folder / "checkpoint-100", lora_alpha=100)):
        os.utime(old / WEIGHTS, (time.time() - 86400,) * 2)
    llama.copy(folder / "checkpoint-200", {key: 2 * value for key, value in llama.tensors.items()}, lora_alpha=200)
    (folder / "checkpoint-300").mkdir()  # still being written
    return folder


def alpha_in(path):
    return lora_bridge.convert(path, to="peft").config["lora_alpha"]


def test_a_later_step_wins_over_the_adapter_in_the_root(tmp_path):
    run = continued_run(tmp_path)
    assert (alpha_in(run), alpha_in(run / WEIGHTS)) == (200, 100)
    assert _latest(run).folder == run / "checkpoint-200"
    os.utime(run / WEIGHTS, (time.time() + 1,) * 2)
    assert alpha_in(run) == 100


def test_trainers_records_outrank_the_times_of_a_copied_run(tmp_path):
    run = continued_run(tmp_path)
    ended = {"global_step": 200, "max_steps": 200, "best_model_checkpoint": "/elsewhere/checkpoint-100"}
    (run / "checkpoint-200/trainer_state.json").write_text(json.dumps(ended))
    assert alpha_in(run) == 100  # it loaded the best step at the end
    os.utime(run / WEIGHTS, (time.time() + 1,) * 2)
    (run / "trainer_state.json").write_text('{"global_step": 100}')
    assert alpha_in(run) == 200
