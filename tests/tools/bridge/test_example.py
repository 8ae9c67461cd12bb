import os
import re
import shlex
import subprocess
import sys

import pytest
import torch

import lora_bridge
from lora_bridge.operations.exports import export_for
from lora_bridge.servers.connection import Connection
from lora_bridge.servers.versions import new_version, step_of
from lora_bridge.tools.table import connect
from tests.judges import bridge_job, bridge_model, launching, mtp_weights, ranks, tiny_models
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


@pytest.mark.slow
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


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    """A multimodal Qwen3.5-MoE as it is published, and a real vLLM with our plug-in that has it."""
    base = bridge_model.save_base(tiny_models.build("qwen3_5_moe_vl"), tmp_path_factory.mktemp("base"))
    mtp_weights.add_to(base)
    line = f"vllm serve {shlex.quote(str(base))} --enable-lora --max-lora-rank 32 --language-model-only"
    environment = {"VLLM_ALLOW_RUNTIME_LORA_UPDATING": "1", "VLLM_PLUGINS": "lora_bridge"}
    with launching.vllm(line, os.environ["SERVING_PYTHON"], **environment) as url:
        yield base, url


def assert_has_the_last_step(url, name, run):
    saved = lora_bridge.open_adapter(run, exclude=["vision_model"])
    server = connect(Connection(url, 120))
    export, _ = export_for(server, saved, server.receipts.path_of(new_version(None), "") / "vllm", {})
    assert f"/step-{step_of(saved)}-" in server.adapters()[name] and not server.differences(name, export, is_exact=True)


@pytest.mark.slow
def test_bridges_own_loop_keeps_a_real_vllm_at_its_latest_step(served, tmp_path):
    done = torchrun("push_from_bridge", *served, tmp_path / "run")
    k3s = dict(re.findall(r"step (\d): K3 between the servers and the trainer is (\S+)", done.stdout))
    print(k3s)
    assert list(k3s) == ["0", "2", "3"] and max(map(float, k3s.values())) < 1e-8
    assert_has_the_last_step(served[1], "policy", tmp_path / "run")


def test_a_push_at_each_save_with_the_parameters_gathered_late(served, tmp_path):
    """Each data-parallel rank then has only its own share of an update when the step ends."""
    base, url = served

    def run(every):
        cfg = bridge_job.stock_recipe(base, tmp_path / str(every))
        cfg.model.tensor_model_parallel_size, cfg.model.sequence_parallel, cfg.checkpoint.save_interval = 1, False, 2
        cfg.optimizer.use_distributed_optimizer = cfg.ddp.use_distributed_optimizer = True
        cfg.optimizer.overlap_param_gather = cfg.ddp.overlap_param_gather = True
        cfg.checkpoint.save_optim = False
        cast = torch.Tensor.type  # that optimizer takes a parameter only if this names CUDA
        torch.Tensor.type = lambda self, *to: cast(self, *to) if to else "torch.cuda.FloatTensor"
        callback = lora_bridge.PushFromBridge(url, name=f"{every}-{{step}}", every=every, exclude=["vision_model"])
        bridge_job.Job(cfg).run(torch.tensor(tiny_models.TOKENS), steps=3, callbacks=[callback])
        return callback.latest.push.name

    for every in ("save", 2):
        assert ranks.launch(run, 2, every, timeout=600) == [f"{every}-3"] * 2
        for step in (2, 3):
            assert_has_the_last_step(url, f"{every}-{step}", tmp_path / str(every) / f"iter_000000{step}")
