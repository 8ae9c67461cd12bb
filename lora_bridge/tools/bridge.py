"""Megatron-Bridge's own trainer: the lines that start a recipe from our checkpoint, and its live LoRA modules.

Other trainers are built on Bridge, so its checkpoints and its LoRA's settings are in `megatron/`.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

from ..adapter.adapter import Adapter
from ..common.errors import LiveModelError
from ..common.lazy import torch
from ..common.messages import flag, shell_line
from ..conversion.options import ExpertFc2, WriteOptions
from ..conversion.plan import Plan
from ..megatron.bridge.predict import predict
from ..megatron.bridge.recipe import Recipe, recipe_for, trainer
from ..megatron.bridge.releases import OLDER_RELEASES, RELEASES, chosen_release
from ..megatron.bridge.write import CHECKPOINT_KEYWORDS, plan_checkpoint, trainer_of_checkpoint
from ..megatron.checkpoint import read_iteration
from ..megatron.live.lora_modules import LiveLora, LoraModule, LoraSignature, checked_module, padded_rows
from ..megatron.live.model import LocalModel, SiteModule
from ..megatron.model_types import has_router_biases, megatron_support
from ..megatron.modules import SEQUENCE_PARALLEL, fault_of, follows_fc2_fault, rows_of
from ..megatron.names import FACTOR_PARAMETERS
from ..megatron.runs import RUN_CONFIG, find_iteration
from ..megatron.topology import PARALLEL_OPTIONS
from ..storage.file_kinds import RECIPE_LINES
from ..storage.torch_dist import TORCH_DIST_FILES
from .tool import Format, Reader, Tool, beside

_TP = "cfg.model.tensor_model_parallel_size"


def next_step(recipe: Recipe, options: WriteOptions, path: str) -> str:
    """They start a new job from the checkpoint at this path, and resume any other from its own last step."""
    arguments = ", ".join(f"{name}={value!r}" for name, value in recipe.lora.items())
    lines = [
        "# Run these lines on the recipe's cfg, after all other changes to it.",
        "from megatron.bridge.package_info import __version__ as bridge_version",
        f"from {recipe.choice.module} import {recipe.choice.kind}",
        "from megatron.bridge.training.utils.checkpoint_utils import checkpoint_exists",
        *_releases(recipe, options, path),
        *_layout(recipe, options),
        f"cfg.peft = {recipe.choice.kind}({arguments})",
        *(f"cfg.model.{name} = {value!r}" for name, value in recipe.model.items()),
        *_base(recipe),
        *_start(recipe, path),
    ]
    return "\n".join(lines)


def _releases(recipe: Recipe, options: WriteOptions, path: str) -> Iterator[str]:
    """The command for each other release has the result itself as its source."""
    line = "{}.{}".format(*chosen_release(options).version)
    yield f"assert bridge_version.startswith({f'{line}.'!r}), 'this checkpoint is for Megatron-Bridge {line}'"
    kept = {keyword: value for keyword, value in options.items() if keyword in (*PARALLEL_OPTIONS, "layer_keys")}
    others = (release for release in RELEASES.values() if release is not recipe.release)
    for release in (release for release in others if release.has(recipe.adapter.spec)):
        words = ["lora-bridge", "convert", path, f"{path}-{release.name}"]
        for keyword, value in {"to": "megatron-bridge", **kept, "bridge_version": release.name}.items():
            words += [flag(keyword), str(value)]
        yield f"# For {release.name}: {shell_line(words)}"


def _layout(recipe: Recipe, options: WriteOptions) -> Iterator[str]:
    if recipe.depends_on_tp:
        yield f"assert {_TP} == {options.get('tp')}, 'the rows of DeltaNet are in order only at this TP'"
    else:
        yield f"assert {recipe.choice.dim} % {_TP} == 0, 'convert again, with {flag('tp')}'"
    if recipe.most_tp:
        yield f"assert {_TP} <= {recipe.most_tp}, 'CanonicalLoRA needs a key-value head for each rank'"
    if module := recipe.mixing_module:
        reason = f"the LoRA on {module.name} would mix different tokens"
        yield f"assert {_TP} == 1 or not cfg.model.sequence_parallel, {reason!r}"


def _base(recipe: Recipe) -> Iterator[str]:
    if (base := recipe.new_base) is None:
        return
    if not recipe.release.loads_hf_base:
        yield f"# First run this once: AutoBridge.import_ckpt({base!r}, {recipe.pretrained_checkpoint!r})"
    yield f"cfg.checkpoint.pretrained_checkpoint = {recipe.pretrained_checkpoint!r}"
    yield "record = getattr(cfg.model, 'extra_checkpoint_metadata', None) or vars(cfg.model)"
    yield f"record.update(hf_model_id={base!r}, hf_model_revision=None)"


def _start(recipe: Recipe, path: str) -> Iterator[str]:
    yield "is_new = not checkpoint_exists(cfg.checkpoint.save)"
    yield f"cfg.checkpoint.load = {path!r} if is_new else cfg.checkpoint.save"
    yield "if is_new: cfg.checkpoint.load_optim = False"
    if has_router_biases(recipe.adapter.spec) and recipe.release.saves_router_biases:
        yield "if is_new: cfg.checkpoint.dist_ckpt_strictness = 'log_unexpected'  # a router may keep the base's bias"


def plan(adapter: Adapter, options: WriteOptions) -> Plan:
    """The checkpoint, and the lines that start Bridge's trainer from it."""
    recipe = recipe_for(adapter, options, trainer(options).holds(adapter))
    lines = partial(next_step, recipe, options)
    return replace(plan_checkpoint(recipe, options), next_step=lines, next_step_file=RECIPE_LINES)


def _is_lora(module: Any) -> bool:
    return hasattr(module, "to_wrap") and hasattr(module, "adapter")


def _find_modules(model: LocalModel, expert_fc2: ExpertFc2 | None) -> Iterator[tuple[Any, Iterable[LoraModule]]]:
    return ((place.module, _loras_in(model, place, expert_fc2)) for place in model.places() if _is_lora(place.module))


def _loras_in(model: LocalModel, place: SiteModule, expert_fc2: ExpertFc2 | None) -> Iterator[LoraModule]:
    site, holder, group = place.site, place.module.adapter, model.tensor_group(place.site)
    adapters: dict[str, Any] = dict(holder.items()) if isinstance(holder, torch.nn.ModuleDict) else {"": holder}
    for key, adapter in adapters.items():
        if adapter is None:
            continue
        name, parameters = f"{place.name}.adapter.{key}".rstrip("."), dict(adapter.named_parameters())
        if parameters.keys() != set(FACTOR_PARAMETERS):
            problem = f"{name} is a {type(adapter).__name__}, not a plain LoRA"
            raise LiveModelError(problem, "Use LoRA or CanonicalLoRA.")
        overlaps = getattr(model.config, "moe_shared_expert_overlap", False)
        faulty = follows_fc2_fault(place.held, group.size, overlaps, expert_fc2)
        layout = rows_of(place.held, key.removeprefix("adapter_") or None, group.size)
        a, b = (parameters[parameter].data for parameter in FACTOR_PARAMETERS)
        signature = LoraSignature(
            site=site,
            layout=layout,
            rows=padded_rows(site, layout, b, group),
            rank=adapter.dim,
            scale=float(getattr(adapter, "scale", None) or adapter.alpha / adapter.dim),
            fc2_fault_ranks=group.size if faulty else None,
            fault=fault_of(place.held, layout.rows // b.shape[-2], getattr(model.config, SEQUENCE_PARALLEL, False)),
        )
        yield checked_module(name, signature, place.experts, (a, b), group, place.grouped)


TOOL = Tool(
    format=Format(
        plan=plan,
        write_options=CHECKPOINT_KEYWORDS,
        predict=predict,
        for_training=True,
        carries_mtp=True,
        trainer=trainer_of_checkpoint,
        support=partial(megatron_support, release=RELEASES[max(RELEASES)].name),
        older_support={release.name: partial(megatron_support, release=release.name) for release in OLDER_RELEASES},
    ),
    reader=Reader(find_iteration, read_iteration, "Bridge's iter_N folder", beside(*TORCH_DIST_FILES, RUN_CONFIG)),
    live=LiveLora(_is_lora, _find_modules),
)
