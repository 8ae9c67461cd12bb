"""Real servers on loopback, each in processes of its own. This file imports neither, so any environment can use it."""

import contextlib
import os
import shlex
import signal
import socket
import subprocess
import sys
import time

import httpx

from tests.support import ROOT

HOST = "127.0.0.1"
_SECONDS_TO_START = 600
# For a tiny model with no tokenizer, on a CPU. None of these is about LoRA.
_VLLM_FLAGS = (
    "--dtype float32 --enforce-eager --skip-tokenizer-init --max-logprobs -1 --max-model-len 32 "
    "--kv-cache-memory-bytes 4194304"
)
OLDER_VLLM = os.environ.get("OLDER_VLLM")  # a folder with another release, which is then the one that serves


def free_port():
    with socket.create_server((HOST, 0)) as reserved:
        return reserved.getsockname()[1]


@contextlib.contextmanager
def vllm(line, python=sys.executable, **environment):
    """Run a `vllm serve` line for the length of a `with` block, which gets the URL."""
    port = free_port()
    program, command, base, *flags = shlex.split(line)
    assert program == "vllm"
    flags = [*_VLLM_FLAGS.split(), *flags, "--host", HOST, "--port", str(port)]
    if OLDER_VLLM:
        environment["PYTHONPATH"] = OLDER_VLLM
    else:
        flags += ["--kernel-config", '{"enable_jit_warmup": false}']
    command = [python, "-m", "tests.judges.vllm_command", command, base, *flags]
    with (
        subprocess.Popen(command, cwd=ROOT, env=os.environ | environment, start_new_session=True) as process,
        once_healthy(port, process.pid, lambda: process.poll() is None) as url,
    ):
        yield url


@contextlib.contextmanager
def once_healthy(port, group, is_alive):
    """Yield the URL of a server that is starting, and end its process group afterwards."""
    url, deadline = f"http://{HOST}:{port}", time.monotonic() + _SECONDS_TO_START
    try:
        while not _is_healthy(url):
            assert is_alive() and time.monotonic() < deadline, "the server did not start"
            time.sleep(0.2)
        yield url
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(group, signal.SIGKILL)


def _is_healthy(url):
    try:
        return httpx.get(f"{url}/health", timeout=60, trust_env=False).is_success
    except httpx.TransportError:
        return False
