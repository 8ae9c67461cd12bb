"""Whole processes, timed from outside."""

import os
import shutil
import statistics
import subprocess
import sys
import time
from pathlib import Path
from typing import NamedTuple


class Cost(NamedTuple):
    seconds: float
    megabytes: float  # peak resident memory


def python(*words):
    return [sys.executable, *words]


def warm(folder):
    for path in filter(Path.is_file, folder.rglob("*")):
        with path.open("rb", buffering=0) as file:
            while file.read(2**20):
                pass


def run(command, output):
    """`output` is removed, inputs are read into the page cache, and earlier writes are flushed: all start alike."""
    shutil.rmtree(output, ignore_errors=True)
    os.sync()
    for folder in (word for word in command if isinstance(word, Path)):
        warm(folder)
    started = time.perf_counter()
    process = subprocess.Popen(list(map(str, command)), stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    seconds, process.returncode = time.perf_counter() - started, status
    if status:
        raise RuntimeError(f"{command} failed")
    return Cost(seconds, usage.ru_maxrss * 1024 / 1e6)


def compare(commands, repeats):
    """Each command's median time and highest peak. They take turns, so that a slow minute costs them all alike."""
    costs = {name: [] for name in commands}
    for _ in range(repeats):
        for name, (command, output) in commands.items():
            costs[name].append(run(command, output))
    return {
        name: Cost(statistics.median(c.seconds for c in own), max(c.megabytes for c in own))
        for name, own in costs.items()
    }
