import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support import ROOT


def run(*command):
    path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
    done = subprocess.run(command, cwd=ROOT, env=os.environ | {"PATH": path}, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout.splitlines()


@pytest.mark.stress
def test_train_with_peft(tmp_path):
    lines = run("python", "examples/train_with_peft.py", tmp_path)
    assert float(lines[4].split()[-1]) < float(lines[0].split()[-1])
    assert lines[5:] == [
        "there: bit-exact; back: bit-exact",
        "check passes: True",
        "same update: True",
        "same logits: True",
    ]


@pytest.mark.stress
def test_shards_to_vllm(tmp_path):
    lines = run("examples/shards_to_vllm.sh", tmp_path)
    assert any(line.startswith("vllm serve ") and line.endswith(f"adapter={tmp_path}/vllm") for line in lines)
    assert "verdict for vllm: applied" in lines
    assert lines[-1].startswith("same update in all")
