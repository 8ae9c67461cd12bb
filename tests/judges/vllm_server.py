"""A real `vllm serve` on loopback, in a process of its own. Run as a module, this file is the `vllm` command."""

import contextlib
import os
import shlex
import signal
import socket
import subprocess
import sys
import time

import httpx
import torch

from tests.judges import vllm_cpu  # noqa: F401  the engine's process imports this file too, and needs it as well
from tests.judges.vllm_engine import Scores
from tests.support import ROOT

_HOST = "127.0.0.1"
_SECONDS_TO_START = 600
# For a tiny model with no tokenizer, on a CPU. None of these is about LoRA.
_FLAGS = (
    "--dtype float32 --enforce-eager --skip-tokenizer-init --max-logprobs -1 --max-model-len 32 "
    """--kv-cache-memory-bytes 4194304 --kernel-config '{"enable_jit_warmup": false}'"""
)


class Server:
    """A running server. `http` is a client for its `url`."""

    def __init__(self, port):
        self.url = f"http://{_HOST}:{port}"
        self.http = httpx.Client(base_url=self.url, timeout=120, trust_env=False)

    def score(self, prompt, model):
        """Scores after each token of the prompt but the last, from the base or the adapter of this name."""
        request = {"model": model, "prompt": prompt, "max_tokens": 1, "prompt_logprobs": -1}
        (choice,) = self.http.post("/v1/completions", json=request).raise_for_status().json()["choices"]
        tables = choice["prompt_logprobs"][1:]
        logprobs = [[table[token]["logprob"] for token in sorted(table, key=int)] for table in tables]
        return Scores(prompt[:-1], torch.tensor(logprobs))


@contextlib.contextmanager
def serve(line, **environment):
    """Run a `vllm serve` line for the length of a `with` block."""
    with socket.create_server((_HOST, 0)) as reserved:
        port = reserved.getsockname()[1]
    program, *arguments = shlex.split(f"{line} --host {_HOST} --port {port} {_FLAGS}")
    assert program == "vllm"
    command = [sys.executable, "-m", __name__, *arguments]
    process = subprocess.Popen(command, cwd=ROOT, env=os.environ | environment, start_new_session=True)
    server = Server(port)
    try:
        _wait_until_healthy(server, process)
        yield server
    finally:
        server.http.close()
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)  # its own group, which holds the engine's process too
        process.wait()


def _wait_until_healthy(server, process):
    deadline = time.monotonic() + _SECONDS_TO_START
    while process.poll() is None and time.monotonic() < deadline:
        with contextlib.suppress(httpx.TransportError):
            if server.http.get("/health").is_success:
                return
        time.sleep(0.5)
    raise AssertionError(f"vllm serve did not start; its exit status is {process.returncode}")


if __name__ == "__main__":
    from vllm.entrypoints.cli.main import main

    main()
