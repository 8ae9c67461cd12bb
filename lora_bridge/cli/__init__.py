"""The command: arguments, printing, and settings for a process that is ours alone. The library changes none."""

import ctypes
import gc
import logging
import os
import signal
import sys
from contextlib import suppress
from types import FrameType

from ..common.errors import LoraBridgeError
from ..common.messages import as_flags
from ..storage.buckets import remove_mirror
from .app import build_app
from .terminal import NoteHandler, show_findings

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_ARENA_MAX = -1, -3, -8


def main() -> None:
    """Run the command that the process was started with, and end the process."""
    prepare_process()
    try:
        status = run(sys.argv[1:])
    except OSError as error:  # the library explains its own, so this one is of printing
        report_lost_output(error)
        os._exit(1)
    end_process(status)


def run(arguments: list[str]) -> int:
    """Returns the exit status."""
    logging.getLogger("lora_bridge").handlers = [NoteHandler()]
    try:
        with as_flags():
            build_app()(arguments, prog_name="lora-bridge")
    except LoraBridgeError as error:
        show_findings(error.findings, sys.stderr)
        return 1
    except SystemExit as ended:
        return int(ended.code or 0)
    return 0


def prepare_process() -> None:
    """Call this before anything imports torch."""
    # Headers are a million small objects with no cycles, and collecting them again and again doubles the time.
    gc.set_threshold(1_000_000)
    # Our own threads work on a block each, and torch's would only fight them for the cores.
    os.environ.setdefault("OMP_NUM_THREADS", "1")
    signal.signal(signal.SIGTERM, _leave)
    # Python has None for a stream that was closed, and `print` would then send notes to stdout.
    sys.stdout, sys.stderr = (stream or open(os.devnull, "w") for stream in (sys.stdout, sys.stderr))  # noqa: SIM115
    for stream in (sys.stdout, sys.stderr):
        if reconfigure := getattr(stream, "reconfigure", None):
            reconfigure(errors="backslashreplace")
    if not sys.stderr.isatty():
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    # Have glibc reuse a block's memory for the next one. Fresh pages cost more than copying into them does.
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        mallopt(_M_MMAP_THRESHOLD, 2**25)
        mallopt(_M_TRIM_THRESHOLD, 2**26)
        mallopt(_M_ARENA_MAX, 1)


def end_process(status: int) -> None:
    """Every file is closed by now, and taking torch apart would cost half a second."""
    remove_mirror()
    try:
        sys.stdout.flush()
    except OSError as error:
        report_lost_output(error)
        status = status or 1
    with suppress(OSError):
        sys.stderr.flush()
    os._exit(status)


def report_lost_output(error: OSError) -> None:
    """A reader that has closed its pipe wants no more, but a full disk is worth a line."""
    if not isinstance(error, BrokenPipeError):
        with suppress(OSError):
            print(f"error: the output could not be printed: {error.strerror}", file=sys.stderr)


def _leave(number: int, frame: FrameType | None) -> None:
    """A scheduler's SIGTERM unwinds like Ctrl-C, so that staged output is removed."""
    sys.exit(128 + number)
