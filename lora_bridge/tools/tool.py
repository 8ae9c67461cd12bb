"""What lora_bridge knows of another tool: one record, which is a row of `table.py`."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from ..adapter.adapter import Adapter
from ..adapter.extras import ExtraKind
from ..common import limits
from ..common.errors import FindingKind
from ..conversion.options import ConfigLike, ReadOptions, WriteOptions
from ..conversion.plan import Plan
from ..conversion.reading import Source
from ..conversion.verdict import Consumer, Outcome, Support, Verdict
from ..megatron.live.lora_modules import LiveLora
from ..servers.server import Server
from ..storage.places import Place


@dataclass(frozen=True)
class Reader:
    """How to find and read one kind of saved adapter.

    Attributes:
        detect: Given a folder or a file, the place to read if it is of this kind. It goes by names where it can.
        read: Holds every shape against the model, and reads no value.
        description: What its files are, for messages.
        files: Given that place, the other files that `read` opens, so that they can be fetched.
        claims_config: Whether a file that would be read as PEFT's is of this kind, which only its config shows.
    """

    detect: Callable[[Place], Place | None]
    read: Callable[[Source], Adapter]
    description: str
    files: Callable[[Place], Iterable[Place]] = lambda _: ()
    claims_config: Callable[[Source], bool] = lambda _: False


def beside(*patterns: str) -> Callable[[Place], list[Place]]:
    """For a reader's `files`: those that match, from the adapter's folder."""
    return lambda found: found.folder.glob(*patterns)


@dataclass(frozen=True)
class MemoryReader:
    """How to read an adapter that a tool holds in memory. Both functions take the object and any config for it."""

    claims: Callable[[object, ConfigLike | None], bool]
    read: Callable[[Any, ConfigLike | None, ReadOptions, bool], Adapter]  # the flag is as a source's `one_of_several`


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
        predict: Says what its consumer does with any adapter as it stands. The options may name its release.
        on_invalid: What that consumer does with a file that we refuse, by the kind of finding.
        for_training: What is written is for a trainer to start from.
        carries_edits: It holds whatever an adapter has besides its pairs.
        unheld_edits: If so, the kinds that it still cannot hold for this adapter, unless the base takes them in.
        carries_mtp: It has a place for the pairs of MTP layers.
        server: The server that loads this format, if any.
        trainer: Given the options, which name a release and a layout, returns the trainer that loads it.
        needs_router_biases: With these options, its consumer loads each router's bias from the checkpoint.
        support: How far it goes on the model type of this name.
        card_lines: For a model card: the lines that load the adapter from a folder. By default, the next step.
        ranks_per_module: Its plan gives each module the least rank that meets `max_error`.
        older_support: As `support`, for its older releases, by their names, where those have other types.
    """

    plan: Callable[[Adapter, WriteOptions], Plan]
    write_options: tuple[str, ...] = ()
    predict: Callable[[Adapter, WriteOptions], Verdict] | None = None
    on_invalid: Mapping[FindingKind, Outcome] = field(default_factory=dict)
    for_training: bool = False
    carries_edits: bool = False
    unheld_edits: Callable[[Adapter, WriteOptions], Collection[ExtraKind]] = lambda adapter, options: ()
    carries_mtp: bool = False
    server: ServingConsumer | None = None
    trainer: Callable[[WriteOptions], Consumer] | None = None
    needs_router_biases: Callable[[WriteOptions], bool] = lambda _: False
    support: Callable[[str], Support] = lambda _: "unproved"
    card_lines: Callable[[Adapter, str], Sequence[str]] | None = None
    ranks_per_module: bool = False
    older_support: Mapping[str, Callable[[str], Support]] = field(default_factory=dict)

    def consumer(self, options: WriteOptions) -> Consumer | None:
        """Its server or its trainer."""
        return self.trainer(options) if self.trainer else self.server


@dataclass(frozen=True, kw_only=True)
class Tool:
    """A trainer, a server or a library. It has only the parts that apply to it.

    Attributes:
        format: What `convert` writes for it.
        reader: Reads that format, if its files are not PEFT's or another format's.
        runs: Each finds the adapter in a step of its runs, with the settings that it keeps elsewhere.
        in_memory: Reads an adapter that it holds in memory.
        live: Finds its LoRA modules in a running Megatron model.
        client: Talks to it while it runs. The tool's name must be the owner that it gives its models.
    """

    format: Format | None = None
    reader: Reader | None = None
    runs: Sequence[Reader] = ()
    in_memory: MemoryReader | None = None
    live: LiveLora | None = None
    client: type[Server] | None = None
