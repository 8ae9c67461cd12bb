"""A run means the same step, or gets the same refusal, on disk and on the Hub."""

import shutil

import pytest

import lora_bridge
from lora_bridge import LoraBridgeError
from tests import mock_hub
from tests.support import WEIGHTS, case

QWEN = case("qwen3_moe-all")


@pytest.fixture(params=["disk", "hub"])
def alpha_in(request, tmp_path):
    """Each adapter's alpha is its step's number, and so tells which was taken."""

    def alpha_in(run, part=""):
        source = hub.upload("someone/run", run) if request.param == "hub" else run
        adapter = lora_bridge.open_adapter(f"{source}/{part}", model=QWEN.base)
        return lora_bridge.convert(adapter, to="peft").config["lora_alpha"]

    with mock_hub.serving(tmp_path / "cache") as hub:
        yield alpha_in


@pytest.fixture
def run(tmp_path):
    for number in (9, 10):
        QWEN.copy(tmp_path / f"run/checkpoint-{number}", lora_alpha=number)
    return tmp_path / "run"


@pytest.mark.parametrize("side_file", ["adapter_notes.md", "README.md", "run_config.yaml", "logs/0.txt"])
def test_a_side_file_at_the_root_hides_no_step(side_file, run, alpha_in):
    (run / side_file).parent.mkdir(exist_ok=True)
    (run / side_file).write_text("{}")
    assert alpha_in(run) == 10


def test_a_bridge_run_with_its_settings_at_the_root(tmp_path, alpha_in):
    run = lora_bridge.convert(QWEN, tmp_path / "run", to="megatron-bridge", bridge_version="0.8", model=QWEN.base).path
    expected = alpha_in(run)
    shutil.copy(next(run.glob("iter_*/run_config.yaml")), run)
    assert alpha_in(run) == expected


@pytest.mark.parametrize("part", ["checkpoint-9", f"checkpoint-9/{WEIGHTS}"])
def test_a_step_that_is_named(part, run, alpha_in):
    assert alpha_in(run, part) == 9


def test_a_step_that_is_being_written_is_passed_over(run, alpha_in):
    (run / "checkpoint-10-unfinished").touch()
    assert alpha_in(run) == 9
    with pytest.raises(LoraBridgeError, match="still being written"):
        alpha_in(run, "checkpoint-10")


def test_a_latest_step_with_no_adapter_is_refused(run, alpha_in):
    (run / "checkpoint-10" / WEIGHTS).unlink()
    with pytest.raises(LoraBridgeError, match="checkpoint-10"):
        alpha_in(run)


def test_several_runs_are_refused(run, alpha_in):
    for number in (9, 10):
        (run / f"checkpoint-{number}").rename(run / f"trial {'ab'[number - 9]}")
    with pytest.raises(LoraBridgeError, match=r"(?s)trial a.*Choose one"):
        alpha_in(run)
