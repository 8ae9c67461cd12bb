import os
import re
import shlex
import subprocess
import sys

import pytest

from tests.judges import launching, ranks, tiny_models
from tests.support import ROOT

pytestmark = pytest.mark.suite("bridge")


def torchrun(example, *arguments):
    command = [sys.executable, *ranks.torchrun(2), "-m", f"examples.{example}", *arguments]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": ranks.LOOPBACK}
    done = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stderr[-3000:]
    return done


def test_peft_to_megatron_to_vllm_under_torchrun(tmp_path):
    done = torchrun("train_in_megatron", tmp_path / "out")
    losses = [float(loss) for loss in re.findall(r"loss (\S+)", done.stdout)]
    exported, started_from = (float(k3) for k3 in re.findall(r"K3 .*: (\S+)", done.stdout))
    assert losses[-1] < losses[0]
    assert exported < 1e-9 < 1e-3 < started_from
    assert "vllm serve" in done.stdout


def test_each_step_is_pushed_to_a_real_vllm_and_verified(tmp_path):
    tiny_models.build("qwen3_moe").save_pretrained(base := tmp_path / "base")
    line = f"vllm serve {shlex.quote(str(base))} --enable-lora --max-lora-rank 8"
    with launching.vllm(line, os.environ["SERVING_PYTHON"], VLLM_ALLOW_RUNTIME_LORA_UPDATING="1") as url:
        done = torchrun("train_and_push", base, url, tmp_path / "shared")
    print(done.stdout)
    assert re.findall(r"step (\d), (\w+) its push: (\w+)", done.stdout) == [
        ("1", "after", "applied"),
        ("2", "before", "different"),
        ("2", "after", "applied"),
    ]
