"""The command, which also writes to the file in $SECONDS_FILE how long it took after its imports."""

import os
import sys
import time
from pathlib import Path

from lora_bridge import cli

cli.prepare_process()
import torch  # noqa: E402, F401

started = time.perf_counter()
status = cli.run(sys.argv[1:])
Path(os.environ["SECONDS_FILE"]).write_text(str(time.perf_counter() - started))
cli.end_process(status)
