"""Which of the model's layers a checkpoint's are: how they are numbered, and which each pipeline stage held.

Read the wrong way, early layers' factors may fit other layers. In memory, every stage numbers its layers from 0.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping, Sequence
from itertools import accumulate
from pathlib import Path
from typing import Any, NamedTuple

from ..adapter.adapter import Evidence, LayerNumbering
from ..architectures.site import Site
from ..common.errors import FindingKind, LoraBridgeError, wrong_model
from ..common.messages import option
from ..conversion.reading import Reading
from .model_types import megatron_model
from .names import MegatronNames, numbering_of
from .runs import scalars
from .topology import SIZE_FIELDS


class NumberedModule(NamedTuple):
    """A module that a checkpoint adapts: its layer's number there, and its name within that layer."""

    position: int | None
    module: str


def settle_numbering(
    reading: Reading, modules: Collection[NumberedModule], settings: Mapping[str, Any], where: str
) -> MegatronNames:
    """The names that the checkpoint uses. `settings` are the fields of Megatron's config, as `where` records them."""
    spec, recorded = reading.spec, settings.get("layer_numbering") or numbering_of(reading.spec, settings.get)
    stated = reading.stated_choice(FindingKind.LAYER_NUMBERING, "layer_numbering", recorded, where)
    reading.findings.raise_any()
    if not megatron_model(spec).may_be_hybrid and (stated is None or stated.value == "hf"):
        return MegatronNames(spec)
    numbering, why = (stated.value, stated.evidence) if stated else _shown_by(reading, modules)
    reading.stored.layer_numbering, reading.evidence["layer numbering"] = numbering, Evidence(numbering, why)
    return MegatronNames(spec, numbering)


def _shown_by(reading: Reading, modules: Collection[NumberedModule]) -> tuple[LayerNumbering, str]:
    tables = MegatronNames(reading.spec, "hf"), MegatronNames(reading.spec, "hybrid")
    plain, hybrid = ({module: site for module in modules if (site := names.parse(*module))} for names in tables)
    if plain == hybrid:
        return "hf", "the keys mean the same either way"
    if plain.keys() > hybrid.keys():
        return "hf", "proved by the keys"
    if hybrid.keys() > plain.keys():
        return "hybrid", "proved by the keys"
    position, module = next(module for module in modules if plain.get(module) != hybrid.get(module))
    raise LoraBridgeError(
        f"nothing settles which of the model's layers has the {module} at position {position}",
        f"Pass {option('layer_numbering', 'hybrid')} if Megatron-Bridge 0.8 or later trained it: that counts attention "
        f"and the MLP as a layer each. Otherwise pass {option('layer_numbering', 'hf')}.",
        kind=FindingKind.LAYER_NUMBERING,
    )


LAYOUT_FILE = "layout.json"  # the user writes it, for what no trainer's file tells
LAYERS_PER_STAGE = "num_layers_per_stage"
_CUSTOM_SPLIT = "pipeline_model_parallel_layout"
_RARE_SPLITS = (_CUSTOM_SPLIT, "account_for_embedding_in_pipeline_split", "account_for_loss_in_pipeline_split")
_ENDS = ("first", "last")

Stage = Collection[tuple[int, str]]  # the modules that it adapts, each with its layer's number there


def split_settings(config: Mapping[str, Any]) -> dict[str, Any]:
    """The scalars of a Megatron config, and whether it has a layout of its own, which may be a list."""
    return {**scalars(config), _CUSTOM_SPLIT: bool(config.get(_CUSTOM_SPLIT))}


def first_layers(
    reading: Reading, stages: Sequence[Stage], settings: Mapping[str, Any], next_file: Path
) -> Sequence[int]:
    """The global number of each stage's first layer. `next_file` is the first that a further stage would have."""
    stated = reading.options.get("layer_numbering") or numbering_of(reading.spec, settings.get)
    tables = [MegatronNames(reading.spec, stated or "hf")]
    if stated is None and megatron_model(reading.spec).may_be_hybrid:
        tables.append(MegatronNames(reading.spec, "hybrid"))
    fitting = [names for names in tables if _packed(names, stages)]
    if not fitting and len(stages) == 1:
        return [0]  # the reader names each key that does not fit
    if not fitting:
        raise LoraBridgeError(
            f"the files in {next_file.parent} hold {len(stages)} different pipeline stages, whose layers do not fit "
            f"the model's {reading.spec.layers}",
            "Are they all from one step of one run?",
            wrong_model(),
            kind=FindingKind.LAYER_COUNT,
        )
    is_counted = SIZE_FIELDS["pp"] in settings
    placed = [
        (names, _proved(names, stages, reading.spec.layers, is_counted) or _configured(names, stages, settings))
        for names in fitting
    ]
    if not any(starts for _, starts in placed):
        example = _even(len(fitting[0].positions), len(stages))
        raise LoraBridgeError(
            f"the files in {next_file.parent} do not adapt all of the model's layers, and nothing says which they do",
            *([] if is_counted else [f"Is {next_file.name} missing, or still being written?"]),
            f"If only some layers were adapted, write {LAYOUT_FILE} in that folder with how many layers each pipeline "
            f'stage had, as in {{"{LAYERS_PER_STAGE}": {example}}}.',
            "With virtual pipeline stages, such files have lost layers: use from_megatron in the running job.",
            kind=FindingKind.LAYER_COUNT,
        )
    meanings = [starts and _sites(names, stages, starts) for names, starts in placed]
    if meanings[0] != meanings[-1]:
        raise LoraBridgeError(
            f"nothing settles how the files in {next_file.parent} number their layers",
            f"Pass {option('layer_numbering', 'hybrid')} if Megatron-Bridge 0.8 or later trained it: that counts "
            f"attention and the MLP as a layer each. Otherwise pass {option('layer_numbering', 'hf')}.",
            kind=FindingKind.LAYER_NUMBERING,
        )
    return next(starts for _, starts in placed if starts)


def _sites(names: MegatronNames, stages: Sequence[Stage], starts: Sequence[int]) -> list[Site | None]:
    placed = zip(starts, stages, strict=True)
    return [names.parse(start + local, module) for start, stage in placed for local, module in stage]


def _fits(names: MegatronNames, stage: Stage, layers: range) -> bool:
    return all(local < len(layers) and names.parse(layers[local], module) for local, module in stage)


def _length(stage: Stage) -> int:
    """The fewest layers that it can have had."""
    return 1 + max((local for local, _ in stage), default=-1)


def _packed(names: MegatronNames, stages: Sequence[Stage], to_end: bool = False) -> list[int] | None:
    """The earliest start of each stage at which the model has its modules, or the latest. None if there is none."""
    free, starts = names.positions, dict[int, int]()
    for index, stage in sorted(enumerate(stages), key=lambda item: item[0], reverse=to_end):
        length = _length(stage)
        choices: Iterable[int] = range(free.start, free.stop - length + 1)[:: -1 if to_end else 1] if index else [0]
        start = next((start for start in choices if _fits(names, stage, range(start, free.stop))), None)
        if start is None:
            return None
        starts[index], free = start, range(start) if to_end else range(start + length, free.stop)
    return [starts[index] for index in range(len(stages))]


def _proved(names: MegatronNames, stages: Sequence[Stage], layers: int, is_counted: bool) -> list[int] | None:
    """The starts, if the keys allow no others. Unless the stages are counted, they must leave no layer for one more."""
    earliest, latest = (_packed(names, stages, to_end) or [] for to_end in (False, True))
    sites = _sites(names, stages, earliest)
    is_whole = not sites or is_counted or any(site and site.layer == layers - 1 for site in sites)
    return earliest if is_whole and sites == _sites(names, stages, latest) else None


def _configured(names: MegatronNames, stages: Sequence[Stage], settings: Mapping[str, Any]) -> list[int] | None:
    """The starts that the settings give, if they give any and the keys agree."""
    lengths = settings.get(LAYERS_PER_STAGE) or _megatrons_split(names, len(stages), settings)
    if not lengths or sum(lengths) != len(names.positions):
        return None
    ends = list(accumulate(lengths))
    layers = [range(start, end) for start, end in zip([0, *ends], ends, strict=False)]
    agree = all(_fits(names, stage, stage_layers) for stage, stage_layers in zip(stages, layers, strict=True))
    return [stage_layers.start for stage_layers in layers] if agree else None


def _megatrons_split(names: MegatronNames, count: int, settings: Mapping[str, Any]) -> list[int] | None:
    """An even one, but for the first and the last stage where those are set. None for any rarer kind."""
    first, last = (
        [n] if type(n := settings.get(f"num_layers_in_{end}_pipeline_stage")) is int else [] for end in _ENDS
    )
    is_rare = any(map(settings.get, _RARE_SPLITS)) or "|" in str(settings.get("hybrid_layer_pattern"))
    if SIZE_FIELDS["pp"] not in settings or is_rare or (names.numbering == "hybrid" and first + last):
        return None
    lengths = [*first, *_even(len(names.positions) - sum(first + last), count - len(first + last)), *last]
    return lengths if len(lengths) == count else None


def _even(layers: int, count: int) -> list[int]:
    return [layers // count for _ in range(count)]
