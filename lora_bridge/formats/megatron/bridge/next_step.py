"""The lines to paste into one of Bridge's recipes. Each is a whole statement."""

from __future__ import annotations

from collections.abc import Iterator

from ....common import shell
from ....common.spelling import flag
from ....conversion.options import WriteOptions
from ..names import module_name
from ..topology import PARALLEL_OPTIONS
from .recipe import Recipe, has_router_biases
from .releases import RELEASES, chosen_release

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
    for release in (release for release in RELEASES.values() if release is not recipe.release):
        words = ["lora-bridge", "convert", path, f"{path}-{release.name}"]
        for keyword, value in {"to": "megatron-bridge", **kept, "bridge_version": release.name}.items():
            words += [flag(keyword), str(value)]
        yield f"# For {release.name}: {shell.shell_line(words)}"


def _layout(recipe: Recipe, options: WriteOptions) -> Iterator[str]:
    if recipe.depends_on_tp:
        yield f"assert {_TP} == {options.get('tp')}, 'the rows of DeltaNet are in order only at this TP'"
    else:
        yield f"assert {recipe.choice.dim} % {_TP} == 0, 'convert again, with {flag('tp')}'"
    if recipe.most_tp:
        yield f"assert {_TP} <= {recipe.most_tp}, 'CanonicalLoRA needs a key-value head for each rank'"
    if site := recipe.mixing_site:
        reason = f"the LoRA on {module_name(site)} would mix different tokens"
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
