"""The command: arguments and printing, nothing else."""

import logging
import sys

from ..base.errors import LoraBridgeError
from .commands import app
from .process import prepare_process
from .terminal import NoteHandler, show_findings


def main() -> None:
    prepare_process()
    logging.getLogger("lora_bridge").handlers = [NoteHandler()]
    try:
        app(prog_name="lora-bridge")
    except LoraBridgeError as error:
        show_findings(error.findings, sys.stderr)
        sys.exit(1)
