"""The command: arguments and printing, nothing else."""

import logging
import os
import sys

from ..common.spelling import as_flags
from ..errors import LoraBridgeError
from .app import build_app
from .process import end_process, prepare_process, report_lost_output
from .terminal import NoteHandler, show_findings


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
