"""A merged model's folder: the base's files, with each tensor where the base has it as far as that can be."""

from __future__ import annotations

import copy
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from ..adapter.adapter import Adapter, files_of
from ..adapter.extras import ExtraKind
from ..architectures.config import apply_changes, changes_between
from ..architectures.site import Site
from ..common.errors import AdapterError, RanksError
from ..common.messages import listing
from ..conversion.side_files import laid_over, side_files
from ..storage.blocks import Block, Stack, whole_file, write_blocks, writing
from ..storage.checkpoint import INDEX, Checkpoint
from ..storage.documents import read_config, read_table, to_json
from ..storage.file_kinds import CARD, GENERATION_CONFIG, MERGE_RECORD, TOKENIZER_CONFIG, files_of_model
from ..storage.files import SourceFile
from ..storage.places import files_under
from ..storage.safetensors import SafetensorsFile, lay_out
from ..storage.staging import Stage
from ..storage.tasks import Progress, usable_cores
from ..storage.tensors import Info
from .identity import merge_record
from .plan import WeightPlan
from .trained_model import TrainedModel

_WORKERS_BYTES = 2**32
_MODELOPT_CONFIG = "hf_quant_config.json"


class MergedFolder:
    """Writers may share out its files.

    Attributes:
        notes: On the files that are left out or replaced.
    """

    def __init__(self, base: Checkpoint, plan: WeightPlan, adapters: Sequence[Adapter], dtype: str | None) -> None:
        self._plan, self._tensors = plan, {file.path.name: dict[str, Info]() for file in base.files}
        for key, info in (output for outputs in plan.outputs.values() for output in outputs.items()):
            self._tensors[plan.file_name(key)][key] = info
        self._files = [file for file in base.files if self._tensors[file.path.name]]
        others = [file for file in files_under(base.folder) if str(file) not in self._tensors]
        related = files_of_model(others, lambda file: read_config(base.folder / file))
        of_base = {str(file): base.folder / file for file in related if (base.folder / file).is_file()}
        skipped = [file for file in others if str(file) not in of_base and not file.parts[0].startswith(".")]
        self.notes = [f"left out, as they are no part of the merged model: {listing(skipped)}"] if skipped else []
        of_adapter = next(filter(None, map(side_files, reversed(adapters))), {})
        of_adapter |= {extra.name: extra.path for one in adapters for extra in files_of(one, ExtraKind.VALUE_HEAD)}
        if of_adapter:
            self.notes.append(f"took the source's own {listing(of_adapter, 3)}")
        copied = laid_over(of_base, of_adapter)
        configs = changed_configs(plan.model, adapters, copied, TOKENIZER_CONFIG in of_adapter, dtype)
        self._documents = {name: to_json(fields) for name, fields in configs.items()}
        if INDEX in copied and any(self._tensors[file.path.name] != file.infos for file in base.files):
            self._documents[INDEX] = _index(copied[INDEX], self._tensors)
        gone = {*self._documents, MERGE_RECORD, _MODELOPT_CONFIG if dtype else None}
        self._copied = {name: path for name, path in copied.items() if name not in gone}
        written = [*(file.path.name for file in self._files), *self._copied, *self._documents]
        self._documents[MERGE_RECORD] = merge_record(base.folder, adapters, written)

    def replace_card(self, card: bytes) -> None:
        """Write this model card in the place of the base's."""
        self._copied.pop(CARD, None)
        self._documents[CARD] = card

    def create(self, stage: Stage) -> None:
        """Make every file. Those that the writers fill are empty."""
        for name in (*(file.path.name for file in self._files), *self._copied):
            stage.create(name)
        for name, data in self._documents.items():
            stage.create(name, data)

    def write(self, folder: Path, writer: int, writers: int, jobs: int | None, progress: Progress | None) -> None:
        """Fill the share of the files that falls to this one of several writers."""
        if not folder.is_dir():
            raise RanksError(
                f"this rank cannot see {folder}", "The ranks must share a file system. For a URL, that is TMPDIR."
            )
        files, starts = self._files[writer::writers], dict[str, int]()
        for file in files:
            header, in_file = self._header(file)
            starts |= in_file
            with writing(folder / file.path.name) as descriptor, open(descriptor, "wb", closefd=False) as stream:
                stream.write(header)
        verbatim = [whole_file(SourceFile(path), name) for name, path in self._copied.items()] if writer == 0 else []
        # One thread takes a whole site, so that its block of the adapter is loaded once.
        together, others = dict[Site, list[Block]](), list[Block]()
        for key, outputs in self._plan.outputs.items():
            # A weight and its scales may be in two writers' files. Then both merge it, to the same result.
            if not starts.keys().isdisjoint(outputs):
                matrix = self._plan.model.changed.get(key)
                (together.setdefault(matrix.site, []) if matrix else others).extend(self._plan.blocks(key))
        tensors = [*map(Block.joined, together.values()), *others]  # short copies come last, and even out the threads
        offsets = {block.stacks[0]: 0 for block in verbatim}
        for stack in (stack for block in tensors for stack in block.stacks if stack.names[0] in starts):
            offsets[stack] = starts[stack.names[0]] + (stack.entry.number * stack.nbytes if stack.entry else 0)
        write_blocks(folder, offsets, verbatim + tensors, progress, jobs or self._default_jobs())
        for file in files if writer else ():  # the first writer syncs the folder, but may be on another node
            with writing(folder / file.path.name) as descriptor:
                os.fsync(descriptor)

    def _default_jobs(self) -> int:
        """One for each core, within a bound on their memory. At least two, so that one can wait for the disk."""
        return max(min(usable_cores(), _WORKERS_BYTES // self._plan.working_bytes), 2)

    def _header(self, file: SafetensorsFile) -> tuple[bytes, Mapping[str, int]]:
        """With each tensor's offset. It is the base's own, unless a tensor has another name, shape or dtype."""
        infos = self._tensors[file.path.name]
        if infos == file.infos:
            return bytes(file.file.bytes_at(0, file.data_start)), file.offsets
        header, placed = lay_out([Stack([key], info) for key, info in infos.items()], file.metadata or {"format": "pt"})
        return header, {stack.names[0]: len(header) + offset for stack, offset in placed.items()}


def _index(before: Path, tensors: Mapping[str, Mapping[str, Info]]) -> bytes:
    size = sum(info.nbytes for infos in tensors.values() for info in infos.values())
    weight_map = {key: name for name, infos in tensors.items() for key in infos}
    return to_json(read_table(before) | {"metadata": {"total_size": size}, "weight_map": weight_map})


CONFIG = "config.json"
_TASKS = {
    "SEQ_CLS": "SEQUENCE_CLASSIFICATION",
    "TOKEN_CLS": "TOKEN_CLASSIFICATION",
    "QUESTION_ANS": "QUESTION_ANSWERING",
}


def changed_configs(
    model: TrainedModel,
    adapters: Sequence[Adapter],
    files: Mapping[str, Path],
    has_own_tokenizer: bool,
    dtype: str | None,
) -> dict[str, dict[str, Any]]:
    """Those that differ from the ones among `files`, by their names."""
    before = {
        name: read_config(files[name])
        for name in (CONFIG, GENERATION_CONFIG)
        if name in files and (name == CONFIG or has_own_tokenizer)
    }
    after = copy.deepcopy(before)
    config = after[CONFIG]
    for adapter in adapters:
        for extra in files_of(adapter, ExtraKind.MODEL_CONFIG):
            apply_changes(config, extra.changes)
        if adapter.origin.live_config:
            apply_changes(config, changes_between(before[CONFIG], adapter.origin.live_config))
    if model.spec.resized_from and model.spec.embedding:
        _set(config, "vocab_size", model.spec.embedding.inputs)
    if model.is_untied or (model.task_head and model.spec.tied):
        _set(config, "tie_word_embeddings", False)
        config["tie_word_embeddings"] = False
    if dtype:
        _make_plain(config, dtype)
        config["dtype"] = dtype
    if model.task_head:
        config |= _task_fields(model, adapters)
    if has_own_tokenizer:
        _align_with_tokenizer(model, config, after.get(GENERATION_CONFIG, {}), files)
    return {name: fields for name, fields in after.items() if fields != before[name]}


def _text(config: dict[str, Any]) -> dict[str, Any]:
    return text if isinstance(text := config.get("text_config"), dict) else config


def _set(config: dict[str, Any], name: str, value: Any) -> None:
    """For the language model, and at the top if that repeats it."""
    _text(config)[name] = value
    if name in config:
        config[name] = value


def _make_plain(fields: dict[str, Any], dtype: str) -> None:
    fields.pop("quantization_config", None)
    fields.update({name: dtype for name in ("dtype", "torch_dtype") if name in fields})
    for inner in (value for value in fields.values() if isinstance(value, dict)):
        _make_plain(inner, dtype)


def _task_fields(model: TrainedModel, adapters: Sequence[Adapter]) -> dict[str, Any]:
    """PEFT does not save the labels' names. A config beside the adapter, or the base's own, may have them."""
    from transformers.models.auto import modeling_auto

    adapter = next((one for one in adapters if one.config.get("task_type") in _TASKS), None)
    if adapter is None:
        problem = f"the adapter has {next(iter(model.task_head))}, but its task_type does not say what that is for"
        raise AdapterError(problem, f"Set it in adapter_config.json to one of {', '.join(_TASKS)}.")
    task, family = adapter.config["task_type"], model.spec.family
    name = getattr(modeling_auto, f"MODEL_FOR_{_TASKS[task]}_MAPPING_NAMES").get(family)
    if name is None:
        raise AdapterError(f"transformers has no class for {task} on a {family} model", "Merge it with PEFT.")
    count = min(info.shape[0] for info in model.task_head.values() if info.shape)  # the others are hidden layers
    beside = adapter.origin.folder / CONFIG if adapter.origin.folder else None
    recorded = [*([read_config(beside)] if beside and beside.is_file() else []), model.spec.config]
    named = (
        labels for fields in recorded if isinstance(labels := fields.get("id2label"), dict) and len(labels) == count
    )
    labels = next(named, {str(number): f"LABEL_{number}" for number in range(count)})
    numbers = {
        str(label): number for number, (_, label) in enumerate(sorted(labels.items(), key=lambda x: (len(x[0]), x[0])))
    }
    return {"architectures": [name], "id2label": labels, "label2id": numbers} | (
        {"num_labels": count} if "num_labels" in model.spec.config else {}
    )


def _align_with_tokenizer(
    model: TrainedModel, config: dict[str, Any], generation: dict[str, Any], files: Mapping[str, Path]
) -> None:
    """As transformers' Trainer does before it trains. PEFT saves neither config, so that would be lost."""
    tokens = model.spec.embedding.inputs if model.spec.embedding else 0
    for field, number in _special_tokens(files).items():
        for fields in (_text(config), generation) if number < tokens else ():
            listed = fields[field] if isinstance(fields.get(field), list) else [fields.get(field)]
            if number in listed:
                continue
            others = [other for other in listed if other is not None]
            stops_too = fields is generation and field == "eos_token_id" and others
            fields[field] = [number, *others] if stops_too else number


def _special_tokens(files: Mapping[str, Path]) -> dict[str, int]:
    """The numbers of the tokens that end and pad a text, by the configs' fields for them."""
    settings = read_table(files[TOKENIZER_CONFIG])
    listed = read_table(files["tokenizer.json"]).get("added_tokens") if "tokenizer.json" in files else None
    decoder = settings.get("added_tokens_decoder")
    tokens = [
        (token.get("id"), token) for token in (listed if isinstance(listed, list) else ()) if isinstance(token, dict)
    ]
    tokens += decoder.items() if isinstance(decoder, dict) else ()
    numbers = {
        str(token.get("content")): int(str(n)) for n, token in tokens if isinstance(token, dict) and str(n).isdecimal()
    }
    texts = {f"{name}_id": settings.get(name) for name in ("eos_token", "pad_token")}
    texts = {field: text.get("content") if isinstance(text, dict) else text for field, text in texts.items()}
    return {field: numbers[text] for field, text in texts.items() if isinstance(text, str) and text in numbers}
