"""What the clients of all servers have in common."""

from __future__ import annotations

import copy
import math
import os
import re
import secrets
import time
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from http import HTTPStatus
from pathlib import Path
from typing import Annotated, Any, ClassVar, NamedTuple, Self

import msgspec

from ..adapter.adapter import Adapter
from ..common.errors import Finding, FindingKind, LoraBridgeError, ServerError, UsageError
from ..common.lazy import torch
from ..common.messages import option
from ..common.notes import log_notes
from ..conversion.plan import Plan
from .connection import Answer, Connection, NoAnswer
from .receipts import Receipts
from .versions import UPLOADED

DEFAULT_NAME = "adapter"  # as in the lines that `convert` prints
TEMPORARY = "lora-bridge-"  # how the names of the adapters that we load for a moment begin
_TIDYING_SECONDS = 5
_UNLOADING_SECONDS = 3600  # an unload that we gave up on would later leave the name with no adapter
_ABANDONED_SECONDS = 3600
_TRIES = 3
_BUSY = (HTTPStatus.BAD_GATEWAY, HTTPStatus.SERVICE_UNAVAILABLE, HTTPStatus.GATEWAY_TIMEOUT)

Prompts = Sequence[Sequence[int]]


class ListedModel(msgspec.Struct):
    """An entry of `/v1/models`. An adapter has a `parent`, and its `root` is its folder."""

    id: str
    owned_by: str = ""
    root: str | None = None
    parent: str | None = None
    max_model_len: int | None = None


class _Models(msgspec.Struct):
    data: Annotated[list[ListedModel], msgspec.Meta(min_length=1)]


def list_models(connection: Connection) -> list[ListedModel]:
    """The base, under each of its names, and then the adapters."""
    return connection.get("/v1/models").parse(_Models).data


class Export(NamedTuple):
    """What a server is to load.

    Attributes:
        path: Its folder or, for an upload, the path that stands for it.
        config: Its adapter_config.json.
        adapter: The adapter that it holds.
        tensors: Given if it is to be uploaded. They may be views, of any strides and on any device.
    """

    path: Path
    config: Mapping[str, Any]
    adapter: Adapter
    tensors: Mapping[str, torch.Tensor] | None = None


class ServedBase(NamedTuple):
    """What a server says of its base: the folder or hub id that it was started with, and perhaps its model type."""

    path: str
    model_type: str | None = None


class NextToken(NamedTuple):
    """The likeliest token after a prompt, and its log-probability."""

    token: int
    score: float


class Server(ABC):
    """A running server.

    Attributes:
        title: Its name, for messages.
        format: The format that it loads.
        base_flag: What stands before the base in the line that starts it.
        base_names: What requests call its base.
        context: The most tokens in a request.
        notes: What talking to it has found worth saying.
        receipts: What has been uploaded to it.
    """

    title: ClassVar[str]
    format: ClassVar[str]
    base_flag: ClassVar[str]

    def __init__(self, connection: Connection, models: Sequence[ListedModel]) -> None:
        self.connection, self.url, self._base = connection, connection.url, models[0]
        self.base_names = [model.id for model in models if model.parent is None]
        self.notes: list[str] = []
        self.receipts = Receipts(self.url)
        self.context = models[0].max_model_len or math.inf

    def __str__(self) -> str:
        return f"{self.title} at {self.url}"

    def adapters(self) -> dict[str, str]:
        """The path of each adapter that it has now, by name."""
        return {model.id: model.root or "" for model in list_models(self.connection) if model.parent is not None}

    @contextmanager
    def temporarily(self, export: Export) -> Iterator[str]:
        """Load an export under a name of its own, which is yielded. It is unloaded however the block ends."""
        name = f"{TEMPORARY}{int(time.time())}-{secrets.token_hex(4)}"
        with ExitStack() as cleanup:
            cleanup.callback(self.discard, name)
            try:
                self.load(name, export)
            except LoraBridgeError as error:
                if not isinstance(error, NoAnswer):  # it refused, so it has nothing to unload
                    cleanup.pop_all()
                raise
            yield name

    def with_timeout(self, seconds: float) -> Self:
        """The same server, for which we wait this long."""
        other = copy.copy(self)
        other.connection = Connection(self.url, seconds)
        return other

    def hurried(self) -> Self:
        """With a short timeout, for tidying up after a failure that its slowness may have caused."""
        return self.with_timeout(min(_TIDYING_SECONDS, self.connection.timeout))

    def discard(self, name: str) -> None:
        """Unload an adapter that is no longer needed. If that fails it only warns, and it does not wait long."""
        try:
            self.hurried().unload(name)
            self.receipts.forget(name)
        except LoraBridgeError as error:
            self.notes.append(f"{self} may still have the adapter {name}: {error.findings[0].problem}")
            log_notes(self.notes[-1:])  # the caller may be on its way out with an error

    def load(self, name: str, export: Export, previous: str | None = None) -> None:
        """Serve the export under this name. If that fails, the `previous` folder of that name is loaded back."""
        self._require_fits(export)
        if previous is None:
            if not (answer := self._load(name, str(export.path), export)).ok:
                raise LoraBridgeError([self._not_loaded(export, answer)])
            return
        if not os.path.isdir(previous):  # if it was uploaded, it cannot come back
            with self.temporarily(export):
                pass
        try:
            self._replace(name, export)
        except BaseException as error:
            lost = self._restore(name, previous, export)
            if lost and isinstance(error, LoraBridgeError):
                raise LoraBridgeError([*error.findings, lost]) from None
            raise

    def _replace(self, name: str, export: Export) -> None:
        """After a lost or a busy answer, the list of adapters tells how far the server has come."""
        folder = str(export.path)
        for tries_left in reversed(range(_TRIES)):
            try:
                listed = self.adapters().get(name)
                if listed == folder:
                    return
                answer = self._swap(name, export) if listed else self._load(name, folder, export)
            except LoraBridgeError:
                if tries_left:
                    continue
                raise
            if answer.ok:
                return
            if answer.status not in _BUSY or not tries_left:
                raise LoraBridgeError([self._not_loaded(export, answer, *self._advice_after_swap(name))])

    def _restore(self, name: str, previous: str, export: Export) -> Finding | None:
        """See that the name has some adapter. Returns what to say if it has none."""
        reason = ""
        for _ in range(_TRIES):
            try:
                folder = str(export.path) if previous.startswith(UPLOADED) else previous  # an upload is gone for good
                if name in self.adapters() or (answer := self._load(name, folder, export)).ok:
                    return None
                reason = f"It answered {answer.reason}"
            except LoraBridgeError as error:
                reason = error.findings[0].problem
        problem = f"{self} did not load {previous} back either. {reason}"
        return Finding(problem, ("Do not sample from this adapter until a push succeeds.",), kind=FindingKind.SERVER)

    def _swap(self, name: str, export: Export) -> Answer:
        """Unload the name, and load the export under it."""
        self._patiently().unload(name)
        return self._load(name, str(export.path), export)

    def _patiently(self) -> Self:
        return self.with_timeout(max(_UNLOADING_SECONDS, self.connection.timeout))

    def _advice_after_swap(self, name: str) -> list[str]:
        return []

    @property
    def export_options(self) -> Mapping[str, str]:
        """What `convert` must be told of this server."""
        return {}

    def takes_uploads(self, has_shared_folder: bool) -> bool:
        """Whether adapters are to reach it over HTTP. `has_shared_folder` if the user has named one."""
        return False

    def packed(self, plan: Plan) -> Plan:
        """Its format's plan, as an upload has it."""
        return plan

    @property
    def reads_back(self) -> bool:
        """Whether it can hold what its workers have against an upload."""
        return False

    def differences(self, name: str, export: Export, is_exact: bool) -> list[Finding]:
        """Where its workers hold something else under this name. Unless `is_exact`, roundings do not count."""
        raise NotImplementedError

    def caches_by_name(self) -> bool:
        """Whether prompts that were cached under a name would keep what its earlier adapter made of them."""
        return False

    def chat_template(self) -> str | None:
        """The file or the folder from which it says that it has its template, if that is not its base."""
        return None

    @abstractmethod
    def base(self) -> ServedBase:
        """The model that it serves."""

    def require_takes(self, adapter: Adapter) -> None:  # noqa: B027
        """Raise if it lacks a flag for this adapter, as far as that shows before anything is converted."""

    def _require_fits(self, export: Export) -> None:  # noqa: B027
        """Raise if its flags show that it would not apply this export."""

    @abstractmethod
    def _load(self, name: str, folder: str, like: Export) -> Answer:
        """Ask it to load under a free name. The folder is that export's path, or an earlier one of its kind."""

    @abstractmethod
    def _not_loaded(self, export: Export, answer: Answer, *advice: str) -> Finding:
        """What to say of a refusal."""

    @abstractmethod
    def unload(self, name: str) -> None:
        """Forget an adapter, if it has one of this name."""

    @abstractmethod
    def log_probabilities(self, prompts: Prompts, name: str | None) -> list[list[float]]:
        """Of each token of each prompt but its first, with this adapter or with none. NaN where it gives none."""

    @abstractmethod
    def next_tokens(self, prompts: Prompts, name: str | None) -> list[NextToken]:
        """One for each prompt. Unlike a request for the prompt's own scores, this reads the prefix cache."""

    def _keep_receipt(self, name: str, export: Export) -> None:
        is_from_disk = export.adapter.origin.folder is not None
        self.receipts.keep(name, export.path, on_disk=is_from_disk and not name.startswith(TEMPORARY))

    def _not_scored(self, answer: Answer, *advice: str) -> LoraBridgeError:
        return ServerError(f"{self} gave no log-probabilities for a prompt. It answered {answer.reason}", *advice)


def is_abandoned(name: str) -> bool:
    """Whether this is a temporary name from so long ago that its process must have been killed."""
    made = re.fullmatch(rf"{TEMPORARY}(\d{{1,12}})-\w+", name)
    return made is not None and time.time() - int(made[1]) > _ABANDONED_SECONDS


def share_a_folder() -> str:
    """The advice for a server that cannot read what we wrote."""
    return f"pass {option('through')} with a folder that it can read under the same path"


def require_name(name: object) -> None:
    """Raise unless an adapter can have this name."""
    if not isinstance(name, str) or not name or not name.isprintable():
        raise UsageError(f"{option('name')} must be printable text, not {name!r}")
