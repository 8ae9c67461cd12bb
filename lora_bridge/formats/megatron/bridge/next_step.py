"""The lines to paste into a recipe. The trainer reads no LoRA settings from a checkpoint, and takes any alpha."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

from ....common import shell
from ....common.spelling import flag
from ....conversion.options import WriteOptions
from ....models.site import Role
from ....models.spec import ModelSpec
from ..names import WITH_EXPERT_BIAS
from ..topology import OPTIONS
from . import expert_rows
from .ranks import LoraChoice
from .releases import RELEASES, Release, release_of


def next_step(spec: ModelSpec, choice: LoraChoice, lora: Mapping[str, Any], options: WriteOptions, path: str) -> str:
    """The settings that the checkpoint at this path needs, and which releases load it."""
    arguments = ", ".join(f"{name}={value!r}" for name, value in lora.items())
    lines = [f"cfg.peft = {choice.kind}({arguments})", f"cfg.checkpoint.load = {path!r}"]
    return "\n".join([*lines, *_model_settings(spec, choice, options), *_releases(spec, choice, options, path)])


def _model_settings(spec: ModelSpec, choice: LoraChoice, options: WriteOptions) -> Iterator[str]:
    sites = {slot.site.role: slot.site for slot in choice.slots}
    swapped = any(map(expert_rows.touches, sites.values())) and release_of(options.bridge_version).swaps_expert_rows
    if Role.DELTA_NET_IN in sites:
        yield f"cfg.model.tensor_model_parallel_size = {options.tp or 1}  # DeltaNet's rows are ordered for this TP"
    if choice.canonical:
        yield f"assert cfg.model.tensor_model_parallel_size <= {sites[Role.QKV].groups}  # or CanonicalLoRA is wrong"
    if swapped or (choice.canonical and Role.EXPERTS_IN in sites):
        yield "cfg.model.moe_grouped_gemm = True"
    if swapped or Role.EXPERTS_OUT in sites:
        yield "cfg.model.expert_tensor_parallel_size = 1"
    if Role.SHARED_EXPERT_OUT in sites:
        yield "cfg.model.moe_shared_expert_overlap = False"
    if spec.family in WITH_EXPERT_BIAS and spec.experts:
        yield 'cfg.checkpoint.dist_ckpt_strictness = "log_unexpected"  # keeps the base\'s expert_bias'


def _releases(spec: ModelSpec, choice: LoraChoice, options: WriteOptions, path: str) -> Iterator[str]:
    """The command for each other release has the result itself as its source."""
    target = release_of(options.bridge_version)
    has_expert_rows = any(expert_rows.touches(slot.site) for slot in choice.slots)
    lacks_a_part = choice.canonical and len(set(filter(None, map(choice.part_of, choice.slots)))) < 3

    def misorders(release: Release) -> bool:
        return has_expert_rows and release.swaps_expert_rows != target.swaps_expert_rows

    def loads(release: Release) -> bool:
        lacks_metadata = release.needs_content_metadata and not target.needs_content_metadata
        fails = lacks_metadata or (release.needs_all_of_qkv and lacks_a_part)
        return release.numbering(spec) == target.numbering(spec) and not fails and not misorders(release)

    yield f"# This is for Megatron-Bridge {' and '.join(r.name for r in RELEASES.values() if loads(r))}."
    kept = {keyword: value for keyword, value in options.given().items() if keyword in (*OPTIONS, "layer_keys")}
    for release in (release for release in RELEASES.values() if not loads(release)):
        words = ["lora-bridge", "convert", path, f"{path}-{release.name}"]
        for keyword, value in {"to": "megatron-bridge", **kept, "bridge_version": release.name}.items():
            words += [flag(keyword), str(value)]
        is_silent = misorders(release) and release.numbering(spec) == target.numbering(spec)
        warning = ", which would misorder the experts' rows in silence" if is_silent else ""
        yield f"# For {release.name}{warning}: {shell.join(words)}"
