"""Opening whatever a user gives as an adapter: a path, a hub id, a state dict, a PeftModel or an open adapter."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import TypeAlias, TypeVar, cast

from ..adapter.adapter import Adapter
from ..common.errors import Allowance, FindingKind, LoraBridgeError, UsageError, explain_os_errors
from ..common.lazy import torch
from ..common.messages import option
from ..common.notes import log_notes, skip_notes
from ..common.ranks import Ranks, is_sharded
from ..conversion import marker
from ..conversion.base_model import find_base
from ..conversion.options import ConfigLike, PeftModelLike, ReadOptions, pick, without
from ..conversion.reading import Source, unused_config
from ..pairs.read import read_state_dict
from ..storage.hub import locate_existing
from ..storage.places import Place
from ..tools.table import default_reader, formats, memory_reader, run_readers
from .beside import read_files_beside
from .finding import fetch_adapter, find_adapter

T = TypeVar("T")
AdapterLike: TypeAlias = str | os.PathLike[str] | Adapter | PeftModelLike


_FOR_ALL = ("exclude", "include", "allow")  # the options that are never meant for just one of several adapters


@explain_os_errors
def open_one(
    source: AdapterLike | Mapping[str, torch.Tensor],
    options: ReadOptions,
    config: ConfigLike | None = None,
    one_of_several: bool = False,
) -> Adapter:
    """Open an adapter, and hold its shapes against the model. No value is read yet."""
    if isinstance(source, Adapter):
        _require_no_effect(source, options)
        skip_notes(source.notes)
        if config is not None:
            source = source.noting(unused_config("an open adapter"))
        return _allowing(source, options.get("allow") or ())
    if isinstance(source, str | os.PathLike):
        adapter = _read_files(locate_existing(source, "the adapter"), options, config, one_of_several)
    elif reader := memory_reader(source, config):
        adapter = reader.read(source, config, options, one_of_several)
    elif isinstance(source, Mapping):
        adapter = read_state_dict(source, config, options)
    else:
        advice = "Give a path, a hub id, a PeftModel, or a state dict with its config."
        raise UsageError(f"a {type(source).__name__} is no adapter", advice)
    if adapter.format not in formats():
        problem = f"{marker.NAME} gives the format {adapter.format!r}, which this release does not know"
        raise LoraBridgeError(problem, "Upgrade lora-bridge.", kind=FindingKind.RELEASE)
    reopen = partial(open_one, source, options, config, one_of_several)
    log_notes(adapter.notes)
    return replace(adapter, reopen=reopen)


def _read_files(given: Place, options: ReadOptions, config: ConfigLike | None, one_of_several: bool) -> Adapter:
    found = find_adapter(given)
    fetch_adapter(found)
    source = Source(given.path, found.place, options, config, one_of_several, found.notes, [read_files_beside])
    claimants = (
        reader for reader in run_readers() if found.reader is default_reader() and reader.claims_config(source)
    )
    return next(claimants, found.reader).read(source)


def _allowing(adapter: Adapter, allow: Sequence[Allowance]) -> Adapter:
    return replace(adapter, allowed=adapter.allowed.union(allow)) if allow else adapter


def open_several(sources: Sequence[AdapterLike], options: ReadOptions) -> list[Adapter]:
    """Open each adapter. If there are several, the options fill in only what one does not state itself."""
    # What an open adapter cannot honour is passed to it, and so refused. The others may be meant for its neighbours.
    all_open = all(isinstance(source, Adapter) for source in sources)
    unmet = without(options, "model") if all_open else pick(ReadOptions, {name: options.get(name) for name in _FOR_ALL})
    return [
        open_one(source, unmet if isinstance(source, Adapter) else options, one_of_several=len(sources) > 1)
        for source in sources
    ]


def once_for_all_ranks(sources: Sequence[object], job: Callable[[], T]) -> T:
    """Every rank opens a sharded model. Only the first then does the job, and all get its result or its error."""
    if not any(map(is_sharded, sources)):
        return job()
    ranks = Ranks.group_or_world(None)
    with ranks.explaining("The other ranks only gave it their shards."):
        return cast(T, ranks.together(lambda: job() if ranks.index == 0 else None)[0])


def as_list(sources: AdapterLike | Sequence[AdapterLike]) -> Sequence[AdapterLike]:
    """The adapters in an argument that takes one or several."""
    return sources if isinstance(sources, Sequence) and not isinstance(sources, str) else [sources]


def _require_no_effect(adapter: Adapter, options: ReadOptions) -> None:
    """An open adapter has been read, so it takes no option but the model that it already has."""
    if options.get("model") is not None and find_base(options.get("model")).spec.is_same_model(adapter.spec):
        options = without(options, "model")
    if given := without(options, "allow"):
        raise UsageError(
            f"the adapter is already open, so {option(next(iter(given)))} has no effect",
            "Give it where the adapter was made: to open_adapter with the adapter's source, or to from_megatron.",
        )
