"""Run as a module, this is `python -m sglang.launch_server` on a CPU: its HTTP server, scheduler and model runner."""

import multiprocessing
import sys
from unittest.mock import MagicMock

from tests.judges import sglang_cpu

if __name__ == "__main__":
    del sys.modules["sglang.srt.entrypoints.engine"]  # which the other judges do without
    for for_other_media in ("soundfile", "sglang.srt.multimodal.exact_gpu_image_preprocess"):
        sys.modules[for_other_media] = MagicMock()
    # Its workers would each import everything again.
    multiprocessing.set_start_method("fork")
    multiprocessing.set_start_method = lambda *arguments, **keywords: None

    from sglang.launch_server import prepare_server_args, run_server

    with sglang_cpu.Unpinned():
        run_server(prepare_server_args(sys.argv[1:]))
