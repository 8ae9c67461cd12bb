"""Run a function on several gloo ranks of this machine."""

import datetime
import multiprocessing
import multiprocessing.connection
import os
import sys
import tempfile
import time
import traceback
import warnings
from pathlib import Path

import torch
import torch.distributed as dist

LOOPBACK = "lo0" if sys.platform == "darwin" else "lo"


class RankError(RuntimeError):
    """A rank raised or died. The message holds its traceback."""


def launch(fn, world, *args, timeout=300):
    """Call `fn(*args)` on `world` ranks, and return what each rank returned, in rank order.

    The ranks are forked: `fn` may be a closure, and whatever the caller has imported costs the ranks nothing.
    Only the return values are pickled.
    """
    context = multiprocessing.get_context("fork")
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        ranks = [context.Process(target=_run, args=(fn, args, rank, world, folder, timeout)) for rank in range(world)]
        try:
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", ".*multi-threaded.*", DeprecationWarning)  # see _run
                for process in ranks:
                    process.start()
            _wait(ranks, folder, timeout)
        finally:
            for process in ranks:
                if process.is_alive():
                    process.kill()
                    process.join()
        return [torch.load(folder / f"{rank}.result", weights_only=False) for rank in range(world)]


def _run(fn, args, rank, world, folder, timeout):
    # The parent's worker threads do not survive a fork, so waiting for them would hang.
    torch.set_num_threads(1)
    os.environ["GLOO_SOCKET_IFNAME"] = LOOPBACK
    try:
        limit = datetime.timedelta(seconds=timeout)
        dist.init_process_group("gloo", f"file://{folder}/rendezvous", timeout=limit, world_size=world, rank=rank)
        torch.save(fn(*args), folder / f"{rank}.result")
        dist.barrier()  # leaving early would break the connections of the ranks still at work
    except BaseException:
        # One failure makes the other ranks' collectives fail too. The first in the file is the cause.
        with open(folder / "errors", "a") as errors:
            errors.write(f"rank {rank} of {world} failed:\n{traceback.format_exc()}\0")
        sys.exit(1)


def _wait(ranks, folder, timeout):
    deadline = time.monotonic() + timeout
    running = {process.sentinel: rank for rank, process in enumerate(ranks)}
    while running:
        ended = multiprocessing.connection.wait(running, max(deadline - time.monotonic(), 0))
        if not ended:
            raise TimeoutError(f"ranks {sorted(running.values())} were still running after {timeout} s")
        for rank in map(running.pop, ended):
            ranks[rank].join()
            if code := ranks[rank].exitcode:
                errors = folder / "errors"
                raise RankError(errors.read_text().split("\0")[0] if errors.exists() else f"rank {rank} died ({code})")


def torchrun(world):
    """The interpreter's arguments that start `world` ranks, which meet on the loopback address."""
    rendezvous = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    return ["-m", "torch.distributed.run", f"--nproc-per-node={world}", *rendezvous]
