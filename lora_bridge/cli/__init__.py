"""The command: arguments and printing, nothing else."""

import logging
import os
import sys

from ..base.errors import LoraBridgeError
from .commands import app
from .process import end_process, prepare_process, report_lost_output
from .terminal import NoteHandler, show_findings


def main() -> None:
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
        app(arguments, prog_name="lora-bridge")
    except LoraBridgeError as error:
        show_findings(error.findings, sys.stderr)
        return 1
    except SystemExit as ended:
        return int(ended.code or 0)
    return 0
