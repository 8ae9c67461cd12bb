"""A `torch.save` file for each rank, as SkyRL, miles and older verl leave them, seen as one checkpoint."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

from ..adapter.adapter import Adapter, Evidence
from ..architectures.site import Role, Site
from ..architectures.spec import ModelSpec
from ..common.arrays import Array, bytes_of
from ..common.errors import AdapterError, FileError, FindingKind, LoraBridgeError, wrong_model
from ..conversion.reading import Reading
from ..storage.documents import read_config
from ..storage.files import SourceFile
from ..storage.slices import RESAVE, Slice, SlicedTensor, lacking_file
from ..storage.tensors import Info
from ..storage.torch_save import StoredTensor, TorchSaveFile
from .checkpoint import read_checkpoint
from .layers import LAYERS_PER_STAGE, LAYOUT_FILE, first_layers
from .model_types import Split
from .names import (
    IN_MTP,
    MegatronModule,
    MegatronNames,
    global_key,
    parse_bias_key,
    parse_key,
    parse_live,
)
from .runs import RunSettings, recorded_sizes, scalars
from .topology import SIZE_FIELDS, ParallelSizes

_WRAPPERS = ("model_state_dict", "adapter_state_dict")  # SkyRL's and verl's
ModulesByName = Mapping[str, Mapping[tuple[int, int], MegatronModule]]  # and then by their shapes


class RankFactor(NamedTuple):
    """A rank's share of a factor.

    Attributes:
        key: Its name in the file.
        tensor: Its values.
        held: Its module, in any layer that has one of its shape.
        layer: Its layer's number within the pipeline stage, if that is one of the language model's.
        expert: Its expert's number on the rank, if each expert is a module.
        cuts: How many ways the factor's rows and columns are cut.
    """

    key: str
    tensor: StoredTensor
    held: MegatronModule
    layer: int | None
    expert: int | None
    cuts: tuple[int, int]

    @property
    def module(self) -> str:
        """Its module's name within a layer."""
        return self.held.name

    @property
    def site(self) -> Site:
        """What that module is."""
        return self.held.site

    @property
    def is_stack(self) -> bool:
        """Whether it has an axis of experts."""
        return len(self.tensor.info.shape) == 3


class RankState:
    """The tensors of one file. `others` are those that are no factor of a module of this model."""

    def __init__(self, path: Path, sites: ModulesByName) -> None:
        saved = TorchSaveFile(path)
        self.file, self.slices, self.others = saved.file, list[RankFactor](), dict[str, StoredTensor]()
        tensors = saved.contents
        if isinstance(tensors, dict):
            tensors = next((tensors[name] for name in _WRAPPERS if name in tensors), tensors)
        if not isinstance(tensors, dict) or not all(
            isinstance(key, str) and isinstance(tensor, StoredTensor) for key, tensor in tensors.items()
        ):
            raise FileError(f"{path} holds no state dict of plain tensors", "Copy it from the run again.")
        for key, tensor in tensors.items():
            if factor := _parse(key, tensors, sites):
                self.slices.append(factor)
            else:
                self.others[key] = tensor


def modules_by_name(spec: ModelSpec) -> ModulesByName:
    """For each of Megatron's names, a module of each shape that it has in some layer."""
    names, found = MegatronNames(spec), dict[str, dict[tuple[int, int], MegatronModule]]()
    in_mtp = (names.parse(0, IN_MTP + name) for name in {module.name for module in names.modules})
    for module in (*names.modules, *map(names.module, filter(None, in_mtp))):
        found.setdefault(module.name, {})[module.layout.rows, module.site.inputs] = module
    return found


def shown_sizes(slices: Iterable[RankFactor]) -> dict[str, int]:
    """The parallel sizes that the shapes prove, by their names in `Sizes`."""
    sizes: dict[str, int] = {}
    for factor in slices:
        axis, ways = "etp" if factor.site.experts else "tp", math.prod(factor.cuts)
        if ways > 1 or factor.held.split is not Split.NONE:
            sizes[axis] = max(sizes.get(axis, 1), ways)
        if factor.is_stack or factor.expert is not None:
            held = factor.tensor.info.shape[0] if factor.expert is None else factor.expert + 1
            sizes["ep"] = min(sizes.get("ep", factor.site.batch), max(factor.site.batch // held, 1))
    return sizes


def _parse(key: str, tensors: Mapping[str, StoredTensor], sites: ModulesByName) -> RankFactor | None:
    pair = parse_key(key)
    if pair is None or pair.stacked or pair.a not in tensors or pair.b not in tensors:
        return None
    name, a, b = parse_live(pair.module), tensors[pair.a].info.shape, tensors[pair.b].info.shape
    if name.module not in sites:
        return None
    *_, module = sites[name.module].values()
    site = module.site
    if not site.tower and (site.layer is None) != (pair.position is None):
        return None
    axes = (2, 3) if site.experts and name.local_expert is None else (2,)
    if len(a) not in axes or len(b) not in axes or not all(a + b):
        return None
    # Nothing cuts B's axis of the LoRA rank. A shape that is no slice is left for the reader to report.
    # Where layers differ in shape, it is the one that both factors are the same share of.
    fitting = (
        other
        for (rows, inputs), other in sites[name.module].items()
        if _ways(b[-1], a[-2]) * inputs * b[-2] == rows * a[-1]
    )
    module = next(fitting, module)
    site, rows = module.site, site.outputs.only([pair.part]).rows if pair.part else module.layout.rows
    cuts = _ways(b[-1], a[-2]), _ways(site.inputs, a[-1])
    if key == pair.b:
        cuts = math.prod(cuts) if site.role is Role.HEAD else _ways(rows, b[-2]), 1  # the vocabulary may be padded
    return RankFactor(key, tensors[key], module, None if site.tower else pair.position, name.local_expert, cuts)


def _ways(whole: int, per_rank: int) -> int:
    return whole // per_rank if whole and whole % per_rank == 0 else 1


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
            raise FileError(f"{path} does not give {LAYERS_PER_STAGE} as a list of counts, such as [12, 12]")
        stated |= {LAYERS_PER_STAGE: lengths, SIZE_FIELDS["pp"]: len(lengths)}
    return replace(run, model={**run.model, **stated}, model_file=LAYOUT_FILE)


def read_rank_files(
    reading: Reading, run: RunSettings, places: Mapping[Path, RankCoordinates], file_of: FileOf
) -> Adapter:
    """The adapter in these files."""
    if run.model.get("virtual_pipeline_model_parallel_size") not in (None, 1):
        raise AdapterError(
            "the run had virtual pipeline stages, and each rank's file holds only one of its chunks",
            "The other layers were never saved. Use from_megatron in the running job.",
        )
    return read_checkpoint(reading, RankFiles(reading, run, places, file_of), replace(run, saves_slices=True))


@dataclass
class _Factor:
    """A whole factor.

    Attributes:
        first: Any of its slices.
        stage: The pipeline stage that held it.
        experts: How many experts a slice is for, or 0 if it needs no axis of them.
        slices: All that ranks have of it.
        files: For each slice's offsets, the first file that has it.
    """

    first: RankFactor
    stage: int
    experts: int
    slices: list[Slice] = field(default_factory=list)
    files: dict[tuple[int, ...], SourceFile] = field(default_factory=dict)


class RankFiles:
    """A `Checkpoint`. Shapes show how factors are cut, and replicas are held against each other as they are read."""

    def __init__(
        self, reading: Reading, run: RunSettings, places: Mapping[Path, RankCoordinates], file_of: FileOf
    ) -> None:
        self.infos, self._factors, self._file_of = dict[str, Info](), dict[str, _Factor](), file_of
        self._tensors: dict[str, SlicedTensor] = {}
        sites, self._others = modules_by_name(reading.spec), dict[str, StoredTensor]()
        states = {path: RankState(path, sites) for path in sorted(places, key=lambda path: (places[path].tp, path))}
        self._sizes, stages = self._arrange(states, places, run)
        modules = [
            {
                (factor.layer, factor.module)
                for path in stage
                for factor in states[path].slices
                if factor.layer is not None
            }
            for stage in stages
        ]
        starts = first_layers(reading, modules, run.model, file_of(len(stages), 0, self._sizes))
        for number, (stage, start) in enumerate(zip(stages, starts, strict=True)):
            for path in stage:
                others = {global_key(key, start): tensor for key, tensor in states[path].others.items()}
                self._others |= others
                self.infos |= {key: tensor.info for key, tensor in others.items()}
                for factor in states[path].slices:
                    self._add(global_key(factor.key, start), factor, states[path].file, places[path], number)
        layout = ", ".join(f"{axis.upper()} {size}" for axis, size in self._sizes._asdict().items() if size > 1)
        reading.evidence["parallelism"] = Evidence(layout or "none", f"shown by {len(places)} ranks' files")

    def _arrange(
        self, states: Mapping[Path, RankState], places: Mapping[Path, RankCoordinates], run: RunSettings
    ) -> tuple[ParallelSizes, list[list[Path]]]:
        """The parallel sizes, and each pipeline stage's files."""
        recorded, shown = (
            recorded_sizes(run),
            shown_sizes(factor for state in states.values() for factor in state.slices),
        )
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
            raise lacking_file(self._file_of(stages.index([]), 0, sizes), f"pipeline stage {stages.index([])}")
        return sizes._replace(pp=len(stages)), stages

    def _stages_by_values(
        self, states: Mapping[Path, RankState], sizes: ParallelSizes, is_recorded: bool
    ) -> list[list[Path]]:
        """In Megatron's orders of ranks, a run of them holds one stage once. Runs with like values are replicas."""
        paths, length = list(states), math.lcm(sizes.tp, sizes.ep * sizes.etp)
        stages: dict[object, list[Path]] = {}
        for start in range(0, len(paths), length):
            sample = tuple(
                (factor.key, bytes(bytes_of(factor.tensor.read()))) for factor in states[paths[start]].slices[:2]
            )
            stages.setdefault(sample, []).extend(paths[start : start + length])
        if is_recorded and len(stages) > sizes.pp:
            raise LoraBridgeError(
                f"the files in {paths[0].parent} hold {len(stages)} different pipeline stages, not {sizes.pp}",
                RESAVE,
                kind=FindingKind.PARALLELISM,
            )
        return [*stages.values(), *[[]] * (sizes.pp - len(stages))]

    def _add(self, key: str, rank_factor: RankFactor, file: SourceFile, place: RankCoordinates, stage: int) -> None:
        sizes, site, (dtype, shape) = self._sizes, rank_factor.site, rank_factor.tensor.info
        # Tensor ranks count fastest, and in the experts' groups the expert ranks next.
        index = (place.tp if place.etp is None or not site.experts else place.etp) % sizes.of(site)
        ep = place.tp // sizes.etp % sizes.ep if place.ep is None else place.ep
        held = site.experts // sizes.ep
        if key not in self._factors:
            # Older releases let each expert rank train a shared factor of its own, so that too has an axis of experts.
            experts = (
                1
                if rank_factor.expert is not None
                else shape[0]
                if rank_factor.is_stack
                else held
                if sizes.ep > 1
                else 0
            )
            self._factors[key] = _Factor(rank_factor, stage, experts)
            leading = (shape[0] * sizes.ep,) if rank_factor.is_stack else (site.experts,) if experts else ()
            self.infos[key] = Info(dtype, (*leading, shape[-2] * rank_factor.cuts[0], shape[-1] * rank_factor.cuts[1]))
        factor = self._factors[key]
        if rank_factor.tensor.info != factor.first.tensor.info:
            other = factor.slices[0].file.name
            problem = f"{rank_factor.key} is {dtype} {list(shape)} in {file.path}, but not in {other}"
            raise LoraBridgeError(problem, RESAVE, kind=FindingKind.SLICES)
        (rows, columns), (_, across) = shape[-2:], rank_factor.cuts
        index = index if rank_factor.cuts != (1, 1) else 0
        offsets: tuple[int, ...] = (index // across * rows, index % across * columns)
        if factor.experts:
            offsets = (ep * held + (rank_factor.expert or 0), *offsets)
        factor.slices.append(rank_factor.tensor.as_slice(offsets, (factor.experts, rows, columns)[-len(offsets) :]))
        factor.files.setdefault(offsets, file)

    @property
    def files(self) -> list[SourceFile]:
        """Those that have the first replica of some slice."""
        return list(dict.fromkeys(file for factor in self._factors.values() for file in factor.files.values()))

    def grid(self, key: str) -> tuple[int, ...]:
        """How many ways each axis is cut. It also proves that every slice is there."""
        if parse_bias_key(key):
            return (1,)
        if key not in self._factors:
            problem = f"{key} of shape {list(self.infos[key].shape)} is not as one of Bridge's ranks holds a factor"
            raise LoraBridgeError(problem, RESAVE, kind=FindingKind.SLICES)
        if key not in self._tensors:
            factor = self._factors[key]
            self._tensors[key] = SlicedTensor(key, self.infos[key], factor.slices, partial(self._file_with, factor))
        return self._tensors[key].grid

    def _file_with(self, factor: _Factor, offsets: tuple[int, ...]) -> Path:
        rows, columns = factor.first.tensor.info.shape[-2:]
        index = offsets[-2] // rows * factor.first.cuts[1] + offsets[-1] // columns
        expert_rank = offsets[0] * self._sizes.ep // factor.first.site.batch if factor.experts else 0
        return self._file_of(factor.stage, expert_rank * self._sizes.etp + index, self._sizes)

    def read(self, key: str, leading: Sequence[range] = ()) -> Array:
        """A run of the experts, where the factor has an axis of them. `grid` must have seen the key."""
        return self._others[key].read() if key in self._others else self._tensors[key].read(leading)
