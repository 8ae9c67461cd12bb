"""What SGLang's own classes, and its own loader of adapters, take. Nothing here runs a forward pass."""

import shlex
from unittest.mock import patch

from tests.judges import sglang_engine

# isort: split
from sglang.srt.lora import layers
from sglang.srt.lora.lora_registry import LoRARef
from sglang.srt.model_executor import model_runner

from lora_bridge.architectures.families import FAMILIES
from lora_bridge.conversion.survey import Survey
from lora_bridge.tools.sglang.support import DELTA_NET_GATES, companions, entry_for, modules_of
from tests.surveys import probes
from tests.surveys.bases import save_base
from tests.surveys.children import Failed, in_a_child
from tests.surveys.probes import RANK, Held

ROW = Survey
_FLAGS = f"--enable-lora --disable-shared-experts-fusion --max-lora-rank {RANK} --lora-target-modules o_proj"
_FLAGS += " --attention-backend triton"  # which every class accepts


class _Surveyed(BaseException):
    """Ends a launch once the model is loaded, and carries the row."""


def architectures():
    """A class declares nothing about LoRA, so only one that is built has a row."""
    return []


def of_model_type(model_type, folder):
    if model_type in FAMILIES:  # its engine judges these, at sizes that it is particular about
        return None, None
    try:
        return in_a_child(_launch, model_type, folder), None
    except Failed as failure:
        return None, str(failure)


def _launch(model_type, folder):
    base = save_base(model_type, folder / "base")

    def survey(runner):
        raise _Surveyed(_survey(base, runner, folder / "probe"))

    line = f"{shlex.join([*sglang_engine.COMMAND, '--model-path', str(base.checkpoint)])} {_FLAGS}"
    try:
        with patch.object(model_runner.ModelRunner, "init_lora_manager", survey), sglang_engine.launched(line):
            raise AssertionError("it made no LoRA manager")
    except _Surveyed as done:
        return done.args[0]


def _survey(base, runner, folder):
    """It matches parts of names, so one module may take another's factors. Each is probed beside all that it took."""
    spec, groups = base.spec, {}
    for site in (site for site in spec.sites if not site.tower and not site.kernel):
        first = companions(spec, site)[0]
        groups.setdefault(first.name_in_layer(first.leaf), []).append(site)

    def load(sites):
        try:
            return in_a_child(_load, base, runner, sites, folder)
        except Failed:
            return "refused"

    outcomes, taken = {}, []
    for sites in groups.values():
        outcome = load(sites)
        if outcome == "applied" and taken:
            outcome = load(taken + sites)
        taken += sites if outcome == "applied" else []
        modules = (site.name_in_layer(leaf) for site in sites for leaf in site.modules if leaf not in DELTA_NET_GATES)
        outcomes |= dict.fromkeys(modules, outcome)
    if not taken:
        return {"takes_lora": False}
    return probes.as_fields(spec, outcomes)


def _load(base, runner, sites, folder):
    """A manager wraps the model for good, so this needs a process of its own."""
    tensors, entries = {}, []
    for site in sites:
        for leaf, rows in modules_of(site).items():
            tensors |= probes.pairs(site, base.spec.names.name(site, leaf), *probes.factors(base, site, rows))
            entries.append(entry_for(leaf))
    adapter = LoRARef(lora_name="probe", lora_path=str(probes.save(folder, tensors, entries)), pinned=False)
    manager = model_runner.LoRAManager(
        base_model=runner.model,
        base_hf_config=runner.model_config.hf_config,
        max_device_loras=1,
        load_config=runner.load_config,
        dtype=runner.dtype,
        server_args=runner.server_args,
        lora_backend=model_runner.get_lora().lora_backend,
        lora_paths=[adapter],
    )
    manager.fetch_new_loras({adapter.lora_id})
    wrappers = [module for module in runner.model.modules() if getattr(module, "set_lora", False)]
    return probes.outcome_of(tensors, [own for wrapper in wrappers for own in _held(wrapper)])


def _held(wrapper):
    if isinstance(wrapper, layers.VocabParallelEmbeddingWithLoRA):
        return [Held(None, wrapper.embedding_A_buffer[0], wrapper.embedding_B_buffer[0])]
    if isinstance(wrapper, layers.ParallelLMHeadWithLoRA):
        return [Held(None, wrapper.lm_head_A_buffer[0], wrapper.lm_head_B_buffer[0])]
    if isinstance(wrapper, layers.FusedMoEWithLoRA):
        experts = wrapper.base_layer
        gate_up = (experts.w13_weight.data, wrapper.gate_up_lora_a_weights[0], wrapper.gate_up_lora_b_weights[0])
        down = (experts.w2_weight.data, wrapper.down_lora_a_weights[0], wrapper.down_lora_b_weights[0])
        return [
            Held(*own)
            for stacks in (gate_up, down)
            for base, a, b in zip(*stacks, strict=True)
            for own in zip(base.chunk(len(a) // RANK), a.split(RANK), b.chunk(len(a) // RANK), strict=True)
        ]
    base, a, b, ends = wrapper.base_layer.weight.data, wrapper.lora_a[0], wrapper.lora_b[0], wrapper.lora_offsets
    return [
        Held(base[start:end], own, b[start:end]) for start, end, own in zip(ends, ends[1:], a.split(RANK), strict=False)
    ]
