"""`push --watch` against imitations of the servers. All but the last test go poll by poll."""

import json
import os
import signal
import subprocess
import sys

import pytest
import torch

import lora_bridge
from lora_bridge import LoraBridgeError
from lora_bridge.conversion.options import ReadOptions, WriteOptions
from lora_bridge.operations import watch
from lora_bridge.operations.delivery import Route
from lora_bridge.operations.push import findings_of
from tests.servers.test_push import assert_serves, versions
from tests.support import ROOT, WEIGHTS, restore_ctrl_c


@pytest.fixture
def server(request):
    """One kind is enough for what is about the run."""
    return request.getfixturevalue(getattr(request, "param", "vllm"))


@pytest.fixture
def run(tmp_path):
    return tmp_path / "run"


@pytest.fixture
def poll(server, run, shared, monkeypatch):
    monkeypatch.setattr(watch, "SETTLE_SECONDS", 0)
    route = Route.checked(server.url, "adapter", shared, same_base=False, timeout=30)

    def lines(news):
        return [news] if isinstance(news, LoraBridgeError) else [*findings_of(news), *news.summary()]

    with watch.Follower(str(run), route, ReadOptions(), WriteOptions()) as follower:
        yield lambda: "\n".join(str(line) for news in follower.poll() for line in lines(news))


def test_it_waits_for_a_whole_step_and_skips_to_the_newest(poll, server, run, save, shared):
    assert "does not exist yet" in poll()
    assert poll() == ""
    save("run/checkpoint-1")
    assert "is now step-1-" in poll()
    assert poll() == ""
    weights = save("run/checkpoint-2", times=2) / WEIGHTS
    whole = weights.read_bytes()
    weights.write_bytes(whole[:-100])
    assert "truncated" in poll()
    assert_serves(server, run / "checkpoint-1")
    weights.write_bytes(whole)
    assert "is now step-2-" in poll()
    for step in (3, 10):
        save(f"run/checkpoint-{step}", times=step / 4)
    assert "is now step-10-" in poll()
    assert_serves(server, run / "checkpoint-10")
    assert {version.split("-")[1] for version in versions(shared)} == {"2", "10"}


def test_a_step_whose_files_are_still_changing_is_left_for_later(poll, server, run, save, monkeypatch):
    save("run/checkpoint-1")
    with monkeypatch.context() as patch:
        patch.setattr(watch.time, "sleep", lambda _: os.utime(save("run/checkpoint-1", times=2) / WEIGHTS, (1, 1)))
        assert (poll(), server.folders) == ("", {})
    assert "is now step-1-" in poll()
    assert_serves(server, run / "checkpoint-1")


def test_a_step_counts_once_the_trainers_pointer_names_it(poll, server, run, save, tmp_path):
    lora_bridge.convert(save(), run, to="megatron-bridge", bridge_version="0.8")
    assert "is now step-" in poll()
    later = lora_bridge.convert(save(times=2), tmp_path / "later", to="megatron-bridge", bridge_version="0.8").path
    next(later.glob("iter_*")).rename(run / "iter_0000007")
    assert poll() == ""
    (run / "latest_checkpointed_iteration.txt").write_text("7")
    assert "is now step-7-" in poll()
    assert_serves(server, tmp_path / "adapter")


def test_one_folder_that_is_saved_again(poll, server, run, save):
    for times in (1, 2):
        save("run", times)
        assert "is now" in poll()
        assert_serves(server, run)


@pytest.mark.stress
@pytest.mark.parametrize("server", ["vllm", "sglang"], indirect=True)
def test_it_outlives_a_bad_step_and_a_restart(poll, server, run, save):
    save("run/checkpoint-1")
    poll()
    save("run/checkpoint-2", times=torch.nan)
    said = poll()
    assert "NaN" in said and "is still step-1-" in said
    assert poll() == ""
    server.__exit__()
    assert "Is the server up" in poll()
    assert poll() == ""
    server.__enter__()
    assert "is now step-1-" in poll()  # the last good one
    assert_serves(server, run / "checkpoint-1")
    save("run/checkpoint-3", times=3)
    assert "is now step-3-" in poll()
    server.folders.clear()  # a restart between two polls
    assert "is now step-3-" in poll()
    assert_serves(server, run / "checkpoint-3")


def test_a_step_that_a_server_refused_is_tried_again_later(poll, server, run, save, monkeypatch):
    monkeypatch.setattr(watch, "RETRY_SECONDS", 0)
    save("run/checkpoint-1")
    server.max_rank = 1
    assert "--max-lora-rank" in poll()
    assert poll() == ""
    server.max_rank = 8
    assert "is now step-1-" in poll()


@pytest.mark.stress
def test_the_command_prints_each_push_as_it_happens_and_ends_on_ctrl_c(vllm, run, save, shared):
    save("run/checkpoint-1")
    command = [sys.executable, "-m", "lora_bridge", "push", run, vllm.url, "--through", shared, "--watch", "--json"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen(command, cwd=ROOT, text=True, preexec_fn=restore_ctrl_c, **pipes) as process:
        try:
            line = json.loads(process.stdout.readline())
        finally:
            process.send_signal(signal.SIGINT)
        assert "Traceback" not in process.stderr.read()
    assert process.returncode == 130 and line["ok"]
    assert versions(shared) == {line["version"]}
    assert_serves(vllm, run / "checkpoint-1")


def test_a_new_run_in_a_reused_folder_is_followed_but_not_while_it_is_all_zeros(poll, server, run, save):
    old = save("run/checkpoint-500")
    for path in (*old.iterdir(), old):
        os.utime(path, (1, 1))
    assert "is now step-500-" in poll()
    save("run/checkpoint-0", times=0)
    assert "every B of step-0-" in poll()
    assert_serves(server, old)
    save("run/checkpoint-10", times=2)
    assert "is now step-10-" in poll()
    assert_serves(server, run / "checkpoint-10")
