"""SGLang's real HTTP server, scheduler and model runner on loopback, in forked processes."""

import contextlib
import multiprocessing
import os
import shlex
import sys
import tempfile
from unittest.mock import MagicMock

from tests.judges import launching, sglang_cpu, sglang_engine  # noqa: F401  the last imports the model classes

# For a tiny model with no tokenizer, on a CPU. None of these is about LoRA.
_FLAGS = (
    "--device cpu --dtype float32 --attention-backend torch_native --skip-tokenizer-init --skip-server-warmup "
    "--context-length 32 --max-total-tokens 512 --max-running-requests 4 --mem-fraction-static 0.9 --log-level error "
    "--sleep-on-idle"
)


@contextlib.contextmanager
def serve(flags):
    """Run `python -m sglang.launch_server` with these flags for the length of a `with` block, which gets the URL."""
    port = launching.free_port()
    arguments = shlex.split(f"{flags} {_FLAGS} --host {launching.HOST} --port {port}")
    with tempfile.TemporaryDirectory() as scratch:
        process = multiprocessing.get_context("fork").Process(target=_launch, args=(arguments, scratch))
        process.start()
        with launching.once_healthy(port, process.pid, process.is_alive) as url:
            yield url
        process.join()


def _launch(arguments, scratch):
    os.setsid()
    tempfile.tempdir = scratch
    os.environ["SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE"] = f"file://{scratch}/store"
    os.environ["SGLANG_ENABLE_HEALTH_ENDPOINT_GENERATION"] = "0"
    del sys.modules["sglang.srt.entrypoints.engine"]  # a stand-in, since the other judges do without it
    for for_other_media in ("soundfile", "sglang.srt.multimodal.exact_gpu_image_preprocess"):
        sys.modules[for_other_media] = MagicMock()
    # Spawned workers would each import everything again.
    multiprocessing.set_start_method("fork", force=True)
    multiprocessing.set_start_method = lambda *arguments, **keywords: None

    from sglang.launch_server import prepare_server_args, run_server

    with sglang_cpu.Unpinned():
        run_server(prepare_server_args(arguments))
