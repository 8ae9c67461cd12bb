"""Real servers on loopback, each in processes of its own. This file imports neither, so any environment can use it."""

import contextlib
import os
import shlex
import signal
import socket
import subprocess
import sys
import tempfile
import time

import httpx

from tests.support import ROOT

HOST = "127.0.0.1"
_SECONDS_TO_START = 600
# For a tiny model with no tokenizer, on a CPU. None of these is about LoRA.
_VLLM_FLAGS = (
    "--dtype float32 --enforce-eager --skip-tokenizer-init --max-logprobs -1 --max-model-len 32 "
    """--kv-cache-memory-bytes 4194304 --kernel-config '{"enable_jit_warmup": false}'"""
)
_SGLANG_FLAGS = (
    "--device cpu --dtype float32 --attention-backend torch_native --skip-tokenizer-init --skip-server-warmup "
    "--context-length 32 --max-total-tokens 512 --max-running-requests 4 --mem-fraction-static 0.9 --log-level error"
)


def free_port():
    with socket.create_server((HOST, 0)) as reserved:
        return reserved.getsockname()[1]


def vllm(line, python=sys.executable, **environment):
    """Run a `vllm serve` line for the length of a `with` block, which gets the URL."""
    program, arguments = line.split(" ", 1)
    assert program == "vllm"
    return _running([python, "-m", "tests.judges.vllm_server"], f"{arguments} {_VLLM_FLAGS}", environment)


@contextlib.contextmanager
def sglang(flags):
    """The same for `python -m sglang.launch_server` with these flags."""
    with tempfile.TemporaryDirectory() as scratch:
        environment = {"SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE": f"file://{scratch}/store", "TMPDIR": scratch}
        with _running(
            [sys.executable, "-m", "tests.judges.sglang_server"], f"{flags} {_SGLANG_FLAGS}", environment
        ) as url:
            yield url


@contextlib.contextmanager
def _running(program, flags, environment):
    port = free_port()
    command = [*program, *shlex.split(flags), "--host", HOST, "--port", str(port)]
    process = subprocess.Popen(command, cwd=ROOT, env=os.environ | environment, start_new_session=True)
    try:
        _wait_until_it_answers(f"http://{HOST}:{port}", process)
        yield f"http://{HOST}:{port}"
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)  # its own group, which holds the engine's processes too
        process.wait()


def _wait_until_it_answers(url, process):
    deadline = time.monotonic() + _SECONDS_TO_START
    while process.poll() is None and time.monotonic() < deadline:
        with contextlib.suppress(httpx.TransportError):
            if httpx.get(f"{url}/health", timeout=60, trust_env=False).is_success:
                return
        time.sleep(0.5)
    raise AssertionError(f"the server did not start; its exit status is {process.returncode}")
