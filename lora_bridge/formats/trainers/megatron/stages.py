"""Which layers each pipeline stage held. In memory, every stage numbers its layers from 0."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping, Sequence
from itertools import accumulate
from pathlib import Path
from typing import Any

from ....common.spelling import option
from ....conversion.reading import Reading
from ....errors import FindingKind, LoraBridgeError, wrong_model
from ...megatron.bridge.run import scalars
from ...megatron.names import HYBRID_FAMILIES, MegatronNames, numbering_of
from .sizes import FIELDS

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
    stated = reading.options.layer_numbering or numbering_of(reading.spec, settings.get)
    tables = [MegatronNames(reading.spec, stated or "hf")]
    if stated is None and reading.spec.family in HYBRID_FAMILIES:
        tables.append(MegatronNames(reading.spec, "hybrid"))
    fitting = [(names, starts) for names in tables if (starts := _packed(names, stages))]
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
    if len(fitting) > 1 and len(stages) > 1:
        raise LoraBridgeError(
            "nothing settles how the pipeline stages number their layers",
            f"Pass {option('layer_numbering', 'hybrid')} if Megatron-Bridge 0.8 or later trained it, and otherwise "
            f"{option('layer_numbering', 'hf')}.",
            kind=FindingKind.LAYER_NUMBERING,
        )
    for names, earliest in fitting:
        latest = _packed(names, stages, to_end=True) or ()
        is_proved = all(early == late for stage, early, late in zip(stages, earliest, latest, strict=True) if stage)
        if is_proved and (FIELDS["pp"] in settings or _reaches_the_end(names, stages, earliest)):
            return earliest
        if starts := _configured(names, stages, settings):
            return starts
    raise LoraBridgeError(
        f"the files in {next_file.parent} do not adapt all of the model's layers, and nothing says which they are for",
        *([] if FIELDS["pp"] in settings else [f"Is {next_file.name} missing, or still being written?"]),
        f"If only some layers were adapted, write {LAYOUT_FILE} in that folder with how many layers each pipeline "
        f'stage had, as in {{"{LAYERS_PER_STAGE}": {_even(len(fitting[0][0].positions), len(stages))}}}.',
        "With virtual pipeline stages, such files have lost layers: use from_megatron in the running job.",
        kind=FindingKind.LAYER_COUNT,
    )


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


def _reaches_the_end(names: MegatronNames, stages: Sequence[Stage], starts: Sequence[int]) -> bool:
    """Whether no later layer has any of the adapted modules, so that no further stage can be missing."""
    end = max((start + _length(stage) for start, stage in zip(starts, stages, strict=True) if stage), default=None)
    modules = {module for stage in stages for _, module in stage}
    return end is None or not any(names.parse(later, module) for later in names.positions[end:] for module in modules)


def _configured(names: MegatronNames, stages: Sequence[Stage], settings: Mapping[str, Any]) -> list[int] | None:
    """The starts that the settings give, if they give any and the keys agree."""
    lengths = settings.get(LAYERS_PER_STAGE) or _megatrons_split(names, len(stages), settings)
    if not lengths or sum(lengths) != len(names.positions):
        return None
    ends = list(accumulate(lengths))
    layers = [range(start, end) for start, end in zip([0, *ends], ends, strict=False)]
    agree = all(_fits(names, stage, own) for stage, own in zip(stages, layers, strict=True))
    return [own.start for own in layers] if agree else None


def _megatrons_split(names: MegatronNames, count: int, settings: Mapping[str, Any]) -> list[int] | None:
    """An even one, but for the first and the last stage where those are set. None for any rarer kind."""
    first, last = (
        [n] if type(n := settings.get(f"num_layers_in_{end}_pipeline_stage")) is int else [] for end in _ENDS
    )
    is_rare = any(map(settings.get, _RARE_SPLITS)) or "|" in str(settings.get("hybrid_layer_pattern"))
    if FIELDS["pp"] not in settings or is_rare or (names.numbering == "hybrid" and first + last):
        return None
    lengths = [*first, *_even(len(names.positions) - sum(first + last), count - len(first + last)), *last]
    return lengths if len(lengths) == count else None


def _even(layers: int, count: int) -> list[int]:
    return [layers // count for _ in range(count)]
