"""What the clients of all servers have in common."""

from __future__ import annotations

import copy
import math
import secrets
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Annotated, Any, ClassVar, NamedTuple, Self

import msgspec

from ..adapter import Adapter
from ..common.spelling import option
from ..errors import Finding, LoraBridgeError, warn
from ..formats.table import FormatName
from .connection import Answer, Connection, NoAnswer

DEFAULT_NAME = "adapter"  # as in the lines that `convert` prints
_TIDYING_SECONDS = 5

Prompts = Sequence[Sequence[int]]


class Model(msgspec.Struct):
    """An entry of `/v1/models`. An adapter has a `parent`, and its `root` is its folder."""

    id: str
    owned_by: str = ""
    root: str | None = None
    parent: str | None = None
    max_model_len: int | None = None


class _Models(msgspec.Struct):
    data: Annotated[list[Model], msgspec.Meta(min_length=1)]


def list_models(connection: Connection) -> list[Model]:
    """The base, under each of its names, and then the adapters."""
    return connection.get("/v1/models").parse(_Models).data


class Export(NamedTuple):
    """A folder for a server to load, its adapter_config.json, and the adapter that it holds."""

    folder: Path
    config: Mapping[str, Any]
    adapter: Adapter


class ServedBase(NamedTuple):
    """What a server says of its base: the folder or hub id that it was started with, and perhaps its model type."""

    path: str
    model_type: str | None = None


class Server(ABC):
    """A running server.

    Attributes:
        title: Its name, for messages.
        format: The format that it loads.
        base_flag: What stands before the base in the line that starts it.
        base_names: What requests call its base.
        context: The most tokens in a request.
    """

    title: ClassVar[str]
    format: ClassVar[FormatName]
    base_flag: ClassVar[str]

    def __init__(self, connection: Connection, models: Sequence[Model]) -> None:
        self.connection, self.url, self._base = connection, connection.url, models[0]
        self.base_names = [model.id for model in models if model.parent is None]
        self.context = models[0].max_model_len or math.inf

    def __str__(self) -> str:
        return f"{self.title} at {self.url}"

    def adapters(self) -> dict[str, str]:
        """The folder of each adapter that it has now, by name."""
        return {model.id: model.root or "" for model in list_models(self.connection) if model.parent is not None}

    @contextmanager
    def temporarily(self, export: Export) -> Iterator[str]:
        """Load an export under a name of its own, which is yielded. It is unloaded however the block ends."""
        name = f"lora-bridge-{secrets.token_hex(4)}"
        with ExitStack() as cleanup:
            cleanup.callback(self._discard, name)
            try:
                self.load(name, export)
            except LoraBridgeError as error:
                if not isinstance(error, NoAnswer):  # it refused, so it has nothing to unload
                    cleanup.pop_all()
                raise
            yield name

    def hurried(self) -> Self:
        """The same server with a short timeout, for tidying up after a failure that its slowness may have caused."""
        hurried = copy.copy(self)
        hurried.connection = Connection(self.url, min(_TIDYING_SECONDS, self.connection.timeout))
        return hurried

    def _discard(self, name: str) -> None:
        try:
            self.hurried().unload(name)
        except LoraBridgeError as error:
            warn([f"{self} may still have the temporary adapter {name}: {error.findings[0].problem}"])

    @abstractmethod
    def base(self) -> ServedBase:
        """The model that it serves."""

    @abstractmethod
    def require_takes(self, adapter: Adapter) -> None:
        """Raise if it lacks a flag for this adapter, as far as that shows before anything is converted."""

    @abstractmethod
    def load(self, name: str, export: Export, previous: str | None = None) -> None:
        """Serve the export under this name. If that fails, the `previous` folder of that name still serves."""

    @abstractmethod
    def unload(self, name: str) -> None:
        """Forget an adapter, if it has one of this name."""

    @abstractmethod
    def log_probabilities(self, prompts: Prompts, name: str | None) -> list[list[float]]:
        """Of each token of each prompt but its first, with this adapter or with none. NaN where it gives none."""

    def _not_loaded(self, export: Export, answer: Answer, *advice: str) -> Finding:
        return Finding(f"{self} did not load {export.folder}. It answered {answer.reason}", advice)

    def _not_restored(self, previous: str, answer: Answer) -> Finding:
        problem = f"{self} did not load {previous} back either. It answered {answer.reason}"
        return Finding(problem, ("Do not sample from this adapter until a push succeeds.",))

    def _not_scored(self, answer: Answer, *advice: str) -> LoraBridgeError:
        return LoraBridgeError(f"{self} gave no log-probabilities for a prompt. It answered {answer.reason}", *advice)


def share_a_folder() -> str:
    """The advice for a server that cannot read what we wrote."""
    return f"pass {option('through')} with a folder that it can read under the same path"


def require_name(name: object) -> None:
    """Raise unless an adapter can have this name."""
    if not isinstance(name, str) or not name or not name.isprintable():
        raise LoraBridgeError(f"{option('name')} must be printable text, not {name!r}")
