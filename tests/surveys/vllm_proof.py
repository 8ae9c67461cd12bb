"""A derived model type in vLLM's engine: our export of an adapter that real PEFT saves, against PEFT's forward pass."""

import copy
import warnings
from typing import NamedTuple
from unittest.mock import patch

import peft
import torch

from tests.judges.vllm_engine import Engine, lora_flags

# isort: split
import lora_bridge
from lora_bridge.architectures.site import EMBEDDINGS, Role
from lora_bridge.tools.vllm.model_types import PROVED, EngineFacts
from lora_bridge.tools.vllm.support import unsupported
from tests.judges import tiny_models
from tests.surveys.bases import save_base

PROMPT = tiny_models.TOKENS[0]
# Each is judged alone, since the share of one in the logits can hide a fault in another.
_PARTS = {
    "layers": lambda site: not site.tower and site.role not in (Role.ROUTER, *EMBEDDINGS),
    "experts": lambda site: site.experts,
    "router": lambda site: site.role is Role.ROUTER,
    "embeddings": lambda site: site.role in EMBEDDINGS,
}


class Run(NamedTuple):
    """The largest differences in log-probability.

    Attributes:
        error: Between vLLM with our export, and PEFT.
        change: Between vLLM with our export, and the bare model.
        effect: Between PEFT and the bare model.
    """

    error: float
    change: float
    effect: float


def run(model_type, folder):
    """How far vLLM is from transformers with no adapter, and a run for each part that its loader takes.

    The exports assume that the forward pass uses all that is loaded, so that the runs show where it does not.
    """
    base, runs = save_base(model_type, folder / "base"), {}
    with patch.dict(PROVED, {model_type: EngineFacts()}), warnings.catch_warnings(action="ignore"):
        exports = {part: _export(base, chosen, folder / part) for part, chosen in _PARTS.items()}
    by_flags = {}
    for part, (done, adapted) in ((part, own) for part, own in exports.items() if own):
        by_flags.setdefault(tuple(lora_flags(done.next_step).items()), []).append((part, done.path, adapted))
    gap = None
    for flags, members in by_flags.items():
        with Engine(base.checkpoint, **dict(flags)) as engine:
            gap = engine.score(PROMPT).distance(base.model) if gap is None else gap
            for part, path, adapted in members:
                scores = engine.score(PROMPT, engine.load(path))
                effect = float((scores.of(adapted) - scores.of(base.model)).abs().max())
                runs[part] = Run(scores.distance(adapted), scores.distance(base.model), effect)
    return gap, runs


def adapt(base, modules, folder):
    """PEFT's model with a seeded adapter on these (site, leaf), which PEFT also saves to the folder."""
    held, layers, parameters = dict(base.model.named_modules()), [], []
    for site, leaf in modules:
        name = base.spec.names.name(site, leaf)
        if site.experts:
            parameters.append(name)
        elif site.role is Role.ROUTER and type(held[name]) is not torch.nn.Linear:
            parameters.append(f"{name}.weight")
        else:
            layers.append(name)
    config = peft.LoraConfig(r=3, lora_alpha=5, target_modules=layers, target_parameters=parameters or None)
    # PEFT refuses a Mamba mixer's output, which the kernels for GPUs read as a weight. Here it is called as a module.
    with patch("peft.tuners.tuners_utils._check_lora_target_modules_mamba"):
        adapted = peft.get_peft_model(copy.deepcopy(base.model), config).eval()
    with torch.no_grad():
        for name, parameter in adapted.named_parameters():
            if "lora_" in name:
                parameter.copy_(0.15 * tiny_models.seeded(name, parameter.shape))
    adapted.save_pretrained(folder, save_embedding_layers=False)
    return adapted


def _export(base, chosen, folder):
    spec, source, given = base.spec, folder / "source", {"model": base.checkpoint}
    modules = [(site, leaf) for site in filter(chosen, spec.sites) for leaf in site.modules]
    if not (taken := [module for module in modules if not unsupported(spec, *module)]):
        return None
    adapted = adapt(base, taken, source)
    done = lora_bridge.convert(source, folder / "served", to="vllm", **given)
    assert lora_bridge.diff(source, done.path, **given).same
    report = lora_bridge.check(done.path, consumer="vllm", **given)
    assert report.verdict == "applied", report.findings
    return done, adapted
