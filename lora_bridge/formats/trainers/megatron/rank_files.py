"""A file for each rank, as SkyRL, miles and older verl save them, seen as one checkpoint."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple

from ....adapter import Adapter
from ....adapter.adapter import Evidence
from ....common.lazy import torch
from ....conversion.reading import Reading
from ....errors import FindingKind, LoraBridgeError, wrong_model
from ....storage.documents import read_config
from ....storage.raw import SourceFile, empty
from ....storage.tensors import Info
from ....storage.torch_save import StoredTensor
from ...megatron.bridge.read import read_checkpoint
from ...megatron.bridge.run import RunSettings, scalars
from ...megatron.names import global_key, parse_bias_key
from .rank_state import RankFactor, RankState, shown_sizes, sites_by_module
from .sizes import SIZE_FIELDS, ParallelSizes, recorded_sizes
from .stages import LAYERS_PER_STAGE, LAYOUT_FILE, first_layers

_RECOPY = "Wait for the save to end, or copy every rank's file of this one step again."


class RankCoordinates(NamedTuple):
    """What a file's name says of its rank. A name with no more than the global rank gives that as `tp`."""

    tp: int
    pp: int | None = None
    ep: int | None = None
    etp: int | None = None


# The file of a pipeline stage's rank of this number, which counts within the stage.
FileOf = Callable[[int, int, ParallelSizes], Path]


def with_layout(run: RunSettings, folder: Path) -> RunSettings:
    """The run, with what the user states in a file beside the ranks'."""
    path = folder / LAYOUT_FILE
    if not path.exists():
        return run
    document = read_config(path)
    stated = scalars(document)
    if LAYERS_PER_STAGE in document:
        lengths = document[LAYERS_PER_STAGE]
        if not isinstance(lengths, list) or not all(type(length) is int and length >= 0 for length in lengths):
            raise LoraBridgeError(f"{path} does not give {LAYERS_PER_STAGE} as a list of counts, such as [12, 12]")
        stated |= {LAYERS_PER_STAGE: lengths, SIZE_FIELDS["pp"]: len(lengths)}
    return replace(run, model={**run.model, **stated}, model_file=LAYOUT_FILE)


def read_rank_files(
    reading: Reading, run: RunSettings, places: Mapping[Path, RankCoordinates], file_of: FileOf
) -> Adapter:
    """The adapter in these files."""
    if run.model.get("virtual_pipeline_model_parallel_size") not in (None, 1):
        raise LoraBridgeError(
            "the run had virtual pipeline stages, and each rank's file holds only one of its chunks",
            "The other layers were never saved. Use from_megatron in the running job.",
        )
    return read_checkpoint(reading, RankFiles(reading, run, places, file_of), replace(run, saves_slices=True))


class _Replica(NamedTuple):
    """One rank's copy of a slice."""

    file: SourceFile
    tensor: StoredTensor


@dataclass
class _Factor:
    """A whole factor.

    Attributes:
        first: Any of its slices.
        stage: The pipeline stage that held it.
        experts: How many experts a slice is for, or 0 if it needs no axis of them.
        replicas: Those of each slice, by its first expert and its number along the axis that is cut.
    """

    first: RankFactor
    stage: int
    experts: int
    replicas: dict[tuple[int, int], list[_Replica]] = field(default_factory=dict)


class RankFiles:
    """A `Checkpoint`. Shapes show how factors are cut, and replicas are held against each other as they are read."""

    def __init__(
        self, reading: Reading, run: RunSettings, places: Mapping[Path, RankCoordinates], file_of: FileOf
    ) -> None:
        self.infos, self._factors, self._file_of = dict[str, Info](), dict[str, _Factor](), file_of
        sites, self._others = sites_by_module(reading.spec), dict[str, StoredTensor]()
        states = {path: RankState(path, sites) for path in sorted(places, key=lambda path: (places[path].tp, path))}
        self._sizes, stages = self._arrange(states, places, run)
        modules = [
            {(own.layer, own.module) for path in stage for own in states[path].slices if own.layer is not None}
            for stage in stages
        ]
        starts = first_layers(reading, modules, run.model, file_of(len(stages), 0, self._sizes))
        for number, (stage, start) in enumerate(zip(stages, starts, strict=True)):
            for path in stage:
                others = {global_key(key, start): tensor for key, tensor in states[path].others.items()}
                self._others |= others
                self.infos |= {key: tensor.info for key, tensor in others.items()}
                for own in states[path].slices:
                    self._add(global_key(own.key, start), own, states[path].file, places[path], number)
        layout = ", ".join(f"{axis.upper()} {size}" for axis, size in self._sizes._asdict().items() if size > 1)
        reading.evidence["parallelism"] = Evidence(layout or "none", f"shown by {len(places)} ranks' files")

    def _arrange(
        self, states: Mapping[Path, RankState], places: Mapping[Path, RankCoordinates], run: RunSettings
    ) -> tuple[ParallelSizes, list[list[Path]]]:
        """The parallel sizes, and each pipeline stage's files."""
        recorded, shown = recorded_sizes(run), shown_sizes(own for state in states.values() for own in state.slices)
        named = {
            axis: 1 + max(place[index] or 0 for place in places.values())
            for index, axis in enumerate(RankCoordinates._fields)
            if all(place.pp is not None and place[index] is not None for place in places.values())
        }
        folder = next(iter(places)).parent
        for axis in RankCoordinates._fields:
            size, why = (recorded[axis], run.model_file) if axis in recorded else (shown.get(axis), "the shapes")
            found = shown.get(axis, size) if shown.get(axis, size) != size else max(named.get(axis, 1), size or 1)
            if size and found != size:
                raise LoraBridgeError(
                    f"the files in {folder} are for {SIZE_FIELDS[axis]} {found}, but by {why} it is {size}",
                    "Are they all from one run?",
                    wrong_model(),
                    kind=FindingKind.PARALLELISM,
                )
        sizes = ParallelSizes(**{**named, **shown, **recorded})
        if "pp" in named:
            stages: list[list[Path]] = [[] for _ in range(sizes.pp)]
            for path in states:
                stages[places[path].pp or 0].append(path)
        else:
            stages = self._stages_by_values(states, sizes, is_recorded="pp" in recorded)
        if [] in stages:
            raise self._missing(stages.index([]), 0, sizes, f"pipeline stage {stages.index([])}")
        return sizes._replace(pp=len(stages)), stages

    def _stages_by_values(
        self, states: Mapping[Path, RankState], sizes: ParallelSizes, is_recorded: bool
    ) -> list[list[Path]]:
        """In Megatron's orders of ranks, a run of them holds one stage once. Runs with like values are replicas."""
        paths, length = list(states), math.lcm(sizes.tp, sizes.ep * sizes.etp)
        stages: dict[object, list[Path]] = {}
        for start in range(0, len(paths), length):
            sample = tuple(
                (own.key, _bits(own.tensor.read()).numpy().tobytes()) for own in states[paths[start]].slices[:2]
            )
            stages.setdefault(sample, []).extend(paths[start : start + length])
        if is_recorded and len(stages) > sizes.pp:
            raise LoraBridgeError(
                f"the files in {paths[0].parent} hold {len(stages)} different pipeline stages, not {sizes.pp}",
                _RECOPY,
                kind=FindingKind.PARALLELISM,
            )
        return [*stages.values(), *[[]] * (sizes.pp - len(stages))]

    def _add(self, key: str, own: RankFactor, file: SourceFile, place: RankCoordinates, stage: int) -> None:
        sizes, site, (dtype, shape) = self._sizes, own.site, own.tensor.info
        # Tensor ranks count fastest, and in the experts' groups the expert ranks next.
        index = (place.tp if place.etp is None or not site.experts else place.etp) % sizes.of(site)
        ep = place.tp // sizes.etp % sizes.ep if place.ep is None else place.ep
        held = site.experts // sizes.ep
        if key not in self._factors:
            # Older releases let each expert rank train a shared factor of its own, so that too has an axis of experts.
            experts = 1 if own.expert is not None else shape[0] if own.is_stack else held if sizes.ep > 1 else 0
            self._factors[key] = _Factor(own, stage, experts)
            leading = (shape[0] * sizes.ep,) if own.is_stack else (site.experts,) if experts else ()
            self.infos[key] = Info(dtype, (*leading, shape[-2] * own.cuts[0], shape[-1] * own.cuts[1]))
        factor = self._factors[key]
        if own.tensor.info != factor.first.tensor.info:
            other = next(iter(factor.replicas.values()))[0].file.path.name
            problem = f"{own.key} is {dtype} {list(shape)} in {file.path}, but not in {other}"
            raise LoraBridgeError(problem, _RECOPY, kind=FindingKind.SLICES)
        where = ep * held + (own.expert or 0) if factor.experts else 0, index if own.cuts != (1, 1) else 0
        factor.replicas.setdefault(where, []).append(_Replica(file, own.tensor))

    @property
    def files(self) -> list[SourceFile]:
        """Those that have the first replica of some slice."""
        return list({copies[0].file: 0 for factor in self._factors.values() for copies in factor.replicas.values()})

    def grid(self, key: str) -> tuple[int, ...]:
        """How many ways each axis is cut. It also proves that every slice is there."""
        if parse_bias_key(key):
            return (1,)
        if key not in self._factors:
            problem = f"{key} of shape {list(self.infos[key].shape)} is not as one of Bridge's ranks holds a factor"
            raise LoraBridgeError(problem, _RECOPY, kind=FindingKind.SLICES)
        factor, sizes = self._factors[key], self._sizes
        site, firsts = factor.first.site, range(0, factor.first.site.batch, factor.experts) if factor.experts else [0]
        for expert in firsts:
            for index in range(math.prod(factor.first.cuts)):
                if (expert, index) not in factor.replicas:
                    raise self._missing(factor.stage, expert * sizes.ep // site.batch * sizes.etp + index, sizes, key)
        return (len(firsts), *factor.first.cuts) if factor.experts else factor.first.cuts

    def _missing(self, stage: int, rank: int, sizes: ParallelSizes, what: str) -> LoraBridgeError:
        path = self._file_of(stage, rank, sizes)
        problem = f"{path} lacks its part of {what}" if path.exists() else f"{path} is missing, with its part of {what}"
        return LoraBridgeError(problem, _RECOPY, kind=FindingKind.MISSING_SLICE)

    def read(self, key: str, leading: Sequence[range] = ()) -> torch.Tensor:
        """A run of the experts, where the factor has an axis of them. `grid` must have seen the key."""
        if key in self._others:
            return self._others[key].read()
        factor, (dtype, shape) = self._factors[key], self.infos[key]
        wanted, cuts = leading[0] if leading else range(1), factor.first.cuts
        result, step = empty([len(wanted), *shape[-2:]], dtype), factor.experts or 1
        for first in range(wanted.start - wanted.start % step, wanted.stop, step):
            low, high = max(first, wanted.start), min(first + step, wanted.stop)
            for index in range(math.prod(cuts)):
                values = _agreed(key, factor.replicas[first, index], range(low - first, high - first))
                target = result[low - wanted.start : high - wanted.start].chunk(cuts[0], 1)[index // cuts[1]]
                target.chunk(cuts[1], 2)[index % cuts[1]].copy_(values)
        return result if leading else result[0]


def _agreed(key: str, replicas: Sequence[_Replica], experts: range) -> torch.Tensor:
    copies = ((tensor.rows(experts) if len(tensor.info.shape) == 3 else tensor).read() for _, tensor in replicas)
    values = next(copies)
    for replica, copy in zip(replicas[1:], copies, strict=True):
        if not _bits(copy).equal(_bits(values)):
            problem = f"{replicas[0].file.path} and {replica.file.path.name} should hold the same {key}, but differ"
            raise LoraBridgeError(problem, _RECOPY, kind=FindingKind.SLICES)
    return values


def _bits(values: torch.Tensor) -> torch.Tensor:
    """So that NaN equals itself, and is then reported as what it is."""
    return values.flatten().view(torch.uint8)
