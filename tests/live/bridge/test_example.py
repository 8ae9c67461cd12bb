import os
import re
import subprocess
import sys

from tests.judges import ranks
from tests.support import ROOT


def test_peft_to_megatron_to_vllm_under_torchrun(tmp_path):
    command = [sys.executable, *ranks.torchrun(2), "-m", "examples.train_in_megatron", tmp_path / "out"]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": ranks.LOOPBACK}
    done = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stderr[-3000:]
    losses = [float(loss) for loss in re.findall(r"loss (\S+)", done.stdout)]
    exported, started_from = (float(k3) for k3 in re.findall(r"K3 .*: (\S+)", done.stdout))
    assert losses[-1] < losses[0]
    assert exported < 1e-9 < 1e-3 < started_from
    assert "vllm serve" in done.stdout
