"""What a format is: a row of the table in `formats/table.py`."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from ..adapter import Adapter, Extra
from ..common import limits
from ..errors import FindingKind
from .options import WriteOptions
from .plan import Plan
from .source import Source
from .unsupported import Unsupported
from .verdict import Outcome, Verdict

# How far a format goes on one model type. docs/models.md explains each.
Support = Literal["proved", "in part", "unproved", "refused"]


@dataclass(frozen=True)
class Reader:
    """How to find and read a format's own files.

    Attributes:
        detect: Given a folder or a file, the path to read if it is of this format.
        read: Holds every shape against the model, and reads no value.
        description: What its files are, for a user whose folder has none.
        hub_files: Patterns for the files to fetch from the Hub, from the adapter's folder, or a step's or a role's.
    """

    detect: Callable[[Path], Path | None]
    read: Callable[[Source], Adapter]
    description: str
    hub_files: tuple[str, ...] = ()


@dataclass(frozen=True)
class Consumer:
    """A server or a trainer, which applies only some of what an adapter can have.

    Attributes:
        name: For messages.
        unsupported: The modules that it cannot adapt.
        holds: Those of an adapter's extras that it takes beside the pairs.
    """

    name: str
    unsupported: Unsupported
    holds: Callable[[Adapter], Sequence[Extra]] = lambda _: ()

    def unheld(self, adapter: Adapter) -> list[Extra]:
        """The extras that it has no place for."""
        held = self.holds(adapter)
        return [extra for extra in adapter.extras if extra not in held]


@dataclass(frozen=True, kw_only=True)
class ServingConsumer(Consumer):
    """A server.

    Attributes:
        families: The model types that it has been run on.
        tokenizer_flag: What names a tokenizer's folder on its command line.
        most_rank: The highest that it takes.
    """

    families: Collection[str]
    tokenizer_flag: str
    most_rank: int = limits.RANK


@dataclass(frozen=True, kw_only=True)
class Format:
    """A way to hold an adapter, and what its consumer does with one.

    Attributes:
        plan: Says which tensors to write, from shapes alone.
        write_options: Those that `plan` takes, besides the common ones.
        reader: None if its files are read as another format's.
        predict: Says what its consumer does with any adapter as it stands. The options may name its release.
        on_invalid: What that consumer does with a file that we refuse, by the kind of finding.
        for_training: What is written is for a trainer to start from.
        carries_edits: It holds whatever an adapter has besides its pairs.
        carries_mtp: It has a place for the pairs of MTP layers.
        server: Given if its consumer is one.
        trainer: Given if its consumer is one. What that takes depends on the release and the layout in the options.
        needs_router_biases: With these options, its consumer loads each router's bias from the checkpoint.
        support: How far it goes on the model type of this name.
    """

    plan: Callable[[Adapter, WriteOptions], Plan]
    write_options: tuple[str, ...] = ()
    reader: Reader | None = None
    predict: Callable[[Adapter, WriteOptions], Verdict] | None = None
    on_invalid: Mapping[FindingKind, Outcome] = field(default_factory=dict)
    for_training: bool = False
    carries_edits: bool = False
    carries_mtp: bool = False
    server: ServingConsumer | None = None
    trainer: Callable[[WriteOptions], Consumer] | None = None
    needs_router_biases: Callable[[WriteOptions], bool] = lambda _: False
    support: Callable[[str], Support] = lambda _: "unproved"

    def consumer(self, options: WriteOptions) -> Consumer | None:
        """Its server or its trainer."""
        return self.trainer(options) if self.trainer else self.server
