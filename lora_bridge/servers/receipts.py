"""What has been uploaded to a server, since SGLang does not say which version it has.

Receipts are kept in this process. That of an adapter from disk is in the user's cache too, for the next command.
"""

from __future__ import annotations

import time
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

import msgspec

from .versions import UPLOADED, Known, Ledger, digest, server_identity, through_folder, version_in


class _Receipt(msgspec.Struct):
    path: str = ""
    nanoseconds: int = 0
    applies: set[str] = set()


_in_this_process: dict[Path, _Receipt] = {}


class Receipts(Ledger):
    """One for each name on one server."""

    def __init__(self, url: str) -> None:
        self._identity, self._applies = server_identity(url), set[str]()

    def path_of(self, version: str, source: str) -> Path:
        """It names no file."""
        return Path(UPLOADED + digest(source), version)

    def known(self, adapters: Mapping[str, str]) -> Known:
        """From the receipts of the versions that the server still has."""
        receipts = ((self._read(name), path) for name, path in adapters.items() if path.startswith(UPLOADED))
        current = (receipt for receipt, path in receipts if version_in(receipt.path) == version_in(path))
        return Known({kind for receipt in current for kind in receipt.applies})

    def record(self, version: str, source: str, known: Known) -> None:
        """It goes into the next receipt."""
        self._applies = known.applies

    def pushed_among(self, adapters: Mapping[str, str]) -> list[str]:
        """Those with no receipt are an earlier process's, and so the oldest."""
        names = [name for name, path in adapters.items() if path.startswith(UPLOADED)]
        return sorted(names, key=lambda name: self._read(name).nanoseconds)

    def path_under(self, name: str) -> str:
        """That of the last upload under this name, or an empty string."""
        return self._read(name).path

    def keep(self, name: str, path: Path, on_disk: bool) -> None:
        """Note that the server has taken an upload."""
        self.forget(name)
        file, receipt = self._file(name), _Receipt(str(path), time.time_ns(), self._applies)
        _in_this_process[file] = receipt
        if on_disk:
            with suppress(OSError):  # the next push then only knows less
                file.parent.mkdir(parents=True, exist_ok=True)
                file.write_bytes(msgspec.json.encode(receipt))

    def forget(self, name: str) -> None:
        """Note that the name no longer has what was uploaded."""
        _in_this_process.pop(self._file(name), None)
        with suppress(OSError):
            self._file(name).unlink()

    def _read(self, name: str) -> _Receipt:
        receipts = [_in_this_process.get(self._file(name), _Receipt())]
        with suppress(OSError, msgspec.DecodeError):
            receipts.append(msgspec.json.decode(self._file(name).read_bytes(), type=_Receipt))
        return max(receipts, key=lambda receipt: receipt.nanoseconds)

    def _file(self, name: str) -> Path:
        return through_folder(None).with_name("receipts") / digest(f"{name} at {self._identity}")
