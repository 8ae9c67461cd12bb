"""ms-swift's Megatron trainer: its export, its checkpoints, and its live LoRA modules, which are not Bridge's.

A step has the export and the run's `args.json` in `checkpoint-N`, and the checkpoint in `checkpoint-N/iter_N`.
"""

import os
import re
from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from einops import rearrange

from ..adapter.adapter import Adapter
from ..adapter.permutations import Permutation
from ..algebra.layout import Layout
from ..architectures.config import Config
from ..architectures.site import UNCOMMON, Role, Site
from ..architectures.spec import ModelSpec
from ..common import limits
from ..common.errors import FindingKind, LiveModelError, LoraBridgeError
from ..common.lazy import numpy
from ..common.messages import option
from ..conversion.options import ExpertFc2
from ..conversion.reading import Source
from ..megatron.checkpoint import read_torch_dist
from ..megatron.live.lora_modules import LiveLora, LoraModule, LoraSignature, checked_module, padded_rows
from ..megatron.live.model import LocalModel, SiteModule
from ..megatron.modules import LoraStyle
from ..megatron.names import FACTOR_PARAMETERS, FactorKey, MegatronModule, parse_key
from ..megatron.runs import RUN_CONFIG, RunSettings, read_run, scalars
from ..megatron.topology import SIZE_FIELDS
from ..pairs.names import is_megatron_trainers_key
from ..pairs.read import open_weights, read_tensors
from ..storage.documents import read_bounded, read_config
from ..storage.file_kinds import WEIGHTS_FILE
from ..storage.places import Place
from ..storage.torch_dist import METADATA, TORCH_DIST_FILES
from .tool import Reader, Tool, beside

_ARGUMENTS = "args.json"
_ITERATION = re.compile(r"iter_\d+")
_A, _B = "lora_A.default.weight", "lora_B.default.weight"
# It has a bridge of its own, so what Megatron-Bridge's table says of another type need not hold for it.
_MODEL_TYPES = {
    *("deepseek_v3", "deepseek_v32", "glm4_moe", "glm_moe_dsa", "gpt_oss", "llama", "minimax_m2", "mistral", "mixtral"),
    *("nemotron_h", "olmoe", "qwen2", "qwen2_moe", "qwen3", "qwen3_moe", "qwen3_next", "qwen3_vl", "qwen3_vl_moe"),
    *("llama4", "llama4_text", "qwen3_5", "qwen3_5_moe", "qwen3_5_moe_text", "qwen3_5_text"),
}


def _find_export(place: Place) -> Place | None:
    """The weights file, if the run's arguments lie beside it."""
    file = place / WEIGHTS_FILE if place.is_dir() else place
    return file if file.name == WEIGHTS_FILE and file.exists() and (file.parent / _ARGUMENTS).exists() else None


def _read_export(source: Source) -> Adapter:
    """Where an expert has one module for gate and up, it leaves their rows in Megatron's order."""
    with source.adapter_config() as config:
        reading = source.start_reading(config)
        tensors, marker = open_weights(source.path, config)
    fuses = any(map(is_megatron_trainers_key, tensors.infos))
    if fuses and "tensor_model_parallel_size" in read_config(source.folder / _ARGUMENTS):
        reading.by_trainer["row_order"] = "megatron", f"ms-swift's {_ARGUMENTS}"
    return read_tensors(reading, tensors, config, marker)


def _find_checkpoint(place: Place) -> Place | None:
    """A step's one iteration, if it has tensors. Or an iteration that has been copied out of its step."""
    iterations = list(place.matching(_ITERATION))
    if len(iterations) == 1 and _is_in_a_step(iterations[0]) and iterations[0].glob("*.distcp"):
        return iterations[0]
    return place if _has_its_keys(place) else None


def _is_in_a_step(iteration: Place) -> bool:
    return (iteration.parent / _ARGUMENTS).is_file() and not (iteration / RUN_CONFIG).exists()


def _has_its_keys(iteration: Place) -> bool:
    metadata = iteration / METADATA
    return metadata.is_file() and f".{_A}".encode() in read_bounded(metadata.fetched(), limits.DOCUMENT_BYTES)


def _read_checkpoint(source: Source) -> Adapter:
    run = _run_of(source.place.parent.path / _ARGUMENTS) if _is_in_a_step(source.place) else read_run(source.path)
    if _has_its_keys(source.place):
        run = replace(run, style=LoraStyle(_parse_key, _rows_of, _GATE_AFTER_HEAD, is_bridges=False))
        if "use_rslora" not in run.peft:
            source = source.noting(
                f"without ms-swift's {_ARGUMENTS}, nothing says whether it used rsLoRA: the scale is taken as alpha / r"
            )
    return read_torch_dist(source, run)


def _run_of(path: Path) -> RunSettings:
    arguments = scalars(read_config(path))
    names = {"alpha": "lora_alpha", "dim": "lora_rank", "use_rslora": "use_rslora"}
    peft = {ours: arguments[theirs] for ours, theirs in names.items() if theirs in arguments}
    # `model` may be an id on ModelScope, and `model_dir` is where it was downloaded to.
    folder = arguments.get("model_dir")
    base = folder if isinstance(folder, str) and os.path.isdir(folder) else arguments.get("model")
    model = {**arguments, SIZE_FIELDS["etp"]: 1, "hf_model_id": base}  # its LoRA allows no other expert TP
    return RunSettings(peft, scalars(model), peft_file=path, model_file=_ARGUMENTS)


def _parse_key(key: str) -> FactorKey | None:
    module = key.removesuffix(f".{_A}").removesuffix(f".{_B}")
    pair = parse_key(f"{module}.adapter.{FACTOR_PARAMETERS[0]}") if module != key else None
    return pair and pair._replace(a=f"{module}.{_A}", b=f"{module}.{_B}")


def _rows_of(spec: ModelSpec, module: MegatronModule, part: str | None, ranks: int) -> Layout:
    """B's rows over all ranks. ms-swift's DeltaNet has them by key head, whatever the TP."""
    site = module.site
    if spec.family not in _MODEL_TYPES:
        problem = f"how ms-swift's own bridge holds {spec.family} is not established"
        raise LoraBridgeError(problem, "Give the adapter that it exports for PEFT.", kind=FindingKind.UNSUPPORTED)
    if site.role in UNCOMMON:
        raise LoraBridgeError(
            f"the order in which ms-swift holds the rows of {module.name} is unproved",
            f"Train without it, or do without what it learnt: {option('exclude', module.name)}.",
            kind=FindingKind.UNSUPPORTED,
        )
    if site.role is Role.DELTA_NET_IN:
        return site.outputs.interleaved(Config(spec.config).integer("linear_num_key_heads"))
    return module.rows(ranks)


def _has_gated_queries(site: Site, rows: Layout) -> bool:
    return "q_gate" in rows.parts


def _gate_after_head(site: Site, rows: int) -> Any:
    sizes = dict(site.grouped_rows.runs)
    queries, others = numpy.split(numpy.arange(rows).reshape(site.groups, -1), [2 * sizes["q"]], 1)
    queries = rearrange(queries, "group (gate head row) -> group (head gate row)", gate=2, row=sizes["k"])
    return numpy.concatenate([queries, others], 1).flatten()


# In gated attention ms-swift has each query head's gate after it, and Megatron a group's gates together.
_GATE_AFTER_HEAD = Permutation(_has_gated_queries, _gate_after_head)


def _is_lora(module: Any) -> bool:
    """ms-swift adds its own layers through PEFT, which itself wraps other towers and the modules to train whole."""
    return hasattr(module, "adapter_layer_names")


def _is_its_layer(module: Any) -> bool:
    return _is_lora(module) and hasattr(module, "is_parallel_a")


def _find_modules(model: LocalModel, expert_fc2: ExpertFc2 | None) -> Iterator[tuple[Any, Iterable[LoraModule]]]:
    places = model.places() if any(_is_its_layer(module) for _, _, module in model.modules) else ()
    return ((place.module, _loras_in(model, place)) for place in places if _is_its_layer(place.module))


def _loras_in(model: LocalModel, place: SiteModule) -> Iterator[LoraModule]:
    site, module, group = place.site, place.module, model.tensor_group(place.site)
    active = [name for name in module.active_adapters if name in module.lora_A]  # another may be the reference policy
    if len(active) != 1:
        raise LiveModelError(f"{place.name} has {len(active)} active adapters", "Choose one with set_adapter.")
    if module.merged:
        raise LiveModelError(f"{place.name} has its adapter merged into the base weights", "Unmerge it first.")
    factors = module.lora_A[active[0]], module.lora_B[active[0]]
    if any(name.startswith("bias") and bias.numel() for factor in factors for name, bias in factor.named_parameters()):
        raise LiveModelError(f"{place.name} has a bias in its factors, and so is not a plain LoRA", "Train without.")
    layout, scale = _rows_of(model.spec, place.held, None, group.size), float(module.scaling[active[0]])
    for index in range(len(place.experts)):
        a, b = (getattr(factor, f"weight{index}" if place.grouped else "weight").data for factor in factors)
        rows = padded_rows(site, layout, b, group)
        permutation = _GATE_AFTER_HEAD if _has_gated_queries(site, layout) else None
        signature = LoraSignature(site, layout, rows, b.shape[-1], scale, permutation=permutation)
        yield checked_module(place.name, signature, place.experts[index : index + 1], (a, b), group, grouped=False)


TOOL = Tool(
    runs=[
        Reader(_find_export, _read_export, "ms-swift's export", beside(_ARGUMENTS)),
        Reader(
            _find_checkpoint,
            _read_checkpoint,
            "ms-swift's Megatron checkpoint",
            beside(*TORCH_DIST_FILES, RUN_CONFIG, f"../{_ARGUMENTS}"),
        ),
    ],
    live=LiveLora(_is_lora, _find_modules),
)
