"""Asking transformers what a config's model has. That takes seconds, so the answers are kept.

transformers builds the model in a child process, where the Hub can be shut off and the log silenced. In the caller's,
that would change them for its other threads too.
"""

import hashlib
import importlib.metadata
import importlib.util
import json
import os
import subprocess
import sys
import threading
import weakref
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import msgspec

from ...common import dtypes
from ...common.errors import BaseModelError
from ...common.messages import option
from .inventory import Derived

_BUILDING = f"{__package__}.building"


def derive(document: Mapping[str, Any]) -> Derived:
    """The answer for this config, with this transformers and this code. The cache may be absent or damaged."""
    request = json.dumps(document, default=dtypes.name_of).encode() + b"\n"
    digest = hashlib.sha256(request + _transformers_stamp().encode())
    for source in sorted(Path(__file__).parent.glob("*.py")):
        digest.update(source.read_bytes())
    folder = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "lora_bridge")
    path = folder / f"{digest.hexdigest()}.json"
    with suppress(OSError, ValueError, msgspec.DecodeError):
        return msgspec.json.decode(path.read_bytes(), type=Derived)
    answer = _builders.setdefault(os.getpid(), _Builder()).ask(request)
    derived = msgspec.json.decode(answer, type=Derived)
    if derived.failure:
        raise BaseModelError(derived.failure, f"Check {option('model')}, or upgrade transformers.")
    with suppress(OSError):  # ranks may write side by side, but all write the same bytes, and half is no JSON
        folder.mkdir(parents=True, exist_ok=True)
        path.write_bytes(answer)
    return derived


def _transformers_stamp() -> str:
    """Two installs from git have one version. But a new model changes the tables of its classes."""
    spec = importlib.util.find_spec("transformers")
    tables = sorted(Path(spec.origin).parent.glob("models/auto/*.py")) if spec and spec.origin else []
    return repr([importlib.metadata.version("transformers"), *(table.stat().st_mtime_ns for table in tables)])


class _Builder:
    """The child. It ends by itself once it has been idle for a while, and is started again when it is needed."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._child: subprocess.Popen[bytes] | None = None

    def ask(self, request: bytes) -> bytes:
        """One line of JSON for another."""
        with self._lock:
            for _ in range(2):  # it may have ended just as it was asked
                child = self._child or self._start()
                self._child = None
                try:
                    answer = _exchange(child, request)
                except BaseException:
                    _stop(child)  # or its late answer would be taken for the next one's
                    raise
                if answer.endswith(b"\n"):
                    self._child = child
                    return answer
                _stop(child)
        problem = f"the process in which transformers builds the model ended with status {child.returncode}"
        raise BaseModelError(problem, f"See that `{sys.executable} -c 'import {_BUILDING}'` works.")

    def _start(self) -> subprocess.Popen[bytes]:
        settings = {"PYTHONPATH": os.pathsep.join(map(str, sys.path)), "HF_HUB_OFFLINE": "1", "USE_HUB_KERNELS": "0"}
        child = subprocess.Popen(
            [sys.executable, "-P", "-m", _BUILDING],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            env=os.environ | settings,
        )
        weakref.finalize(self, _stop_if_ours, child, os.getpid())
        return child


_builders: dict[int, _Builder] = {}  # by process, since a fork must not talk to its parent's


def _exchange(child: subprocess.Popen[bytes], request: bytes) -> bytes:
    assert child.stdin and child.stdout
    with suppress(BrokenPipeError):
        child.stdin.write(request)
        child.stdin.flush()
    return child.stdout.readline()


def _stop(child: subprocess.Popen[bytes]) -> None:
    with suppress(BrokenPipeError), child:
        child.kill()


def _stop_if_ours(child: subprocess.Popen[bytes], parent: int) -> None:
    if os.getpid() == parent:
        _stop(child)
