"""Tiny base checkpoints that SGLang can serve, adapters that real PEFT makes for them, and the two compared."""

import copy
import functools
import itertools
import json
import re
import shlex
import tempfile
from pathlib import Path

from safetensors.torch import save_file
from torch.func import functional_call

from tests.checkpoints import published_tensors
from tests.fixtures import make_peft
from tests.judges import peft_loader, sglang_engine, tiny_models
from tests.support import Case, edit_json

_SCRATCH = tempfile.TemporaryDirectory(prefix="sglang-bases-")
_DELTA_NET = {"linear_key_head_dim": 16, "linear_value_head_dim": 16}  # its kernels want powers of two
_QUARTER_ROTARY = tiny_models.CONFIGS["qwen3_5"]["rope_parameters"] | {"partial_rotary_factor": 0.25}
_YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32, "rope_theta": 10000.0}
# Mostly what the published models have, and SGLang's classes take for granted.
_FIELDS = {
    "mixtral": {"hidden_size": 32},  # heads tile the hidden size
    "olmoe": {"num_key_value_heads": 4},
    "deepseek_v3": {"rope_parameters": _YARN | {"mscale": 1.0, "mscale_all_dim": 1.0}},
    "glm4_moe": {"routed_scaling_factor": 2.5, "n_shared_experts": 1},
    "gpt_oss": {"sliding_window": 32},  # here even the bare model decodes wrongly past its window
    "qwen3_next": _DELTA_NET,
    **dict.fromkeys(
        ("qwen3_5", "qwen3_5_vl", "qwen3_5_moe", "qwen3_5_moe_vl"),
        _DELTA_NET | {"head_dim": 32, "rope_parameters": _QUARTER_ROTARY},
    ),
}
_TRITON_ATTENTION = ("deepseek_v3", "gpt_oss")  # torch's has neither latent attention nor sinks


class Base:
    """A model of `tiny_models.CONFIGS`, with other `fields` for its language model, saved under `root`."""

    def __init__(self, name, root, **fields):
        self.name, self.root, self.folder = name, root, root / "base"
        self.config = copy.deepcopy(tiny_models.CONFIGS[name])
        self.config.get("text_config", self.config).update(_FIELDS.get(name, {}) | fields)
        self.model = tiny_models.build(self.config)
        self.flags = " --attention-backend triton" if name in _TRITON_ATTENTION else ""
        self._numbers = itertools.count()
        self.model.save_pretrained(self.folder)
        if name == "qwen3_vl_moe":
            save_file(published_tensors(self.train()), self.folder / "model.safetensors", {"format": "pt"})
        if name == "deepseek_v3":  # the published config has these, and transformers ignores them
            edit_json(self.folder / "config.json", topk_method="noaux_tc", scoring_func="sigmoid", moe_layer_freq=1)

    def train(self, modules=None, parameters=None):
        """An adapter from real PEFT, laid out like a fixture. With no targets, it adapts the whole decoder."""
        folder, whole = self.root / f"adapter-{next(self._numbers)}", not (modules or parameters)
        targets = {} if whole else {"target_modules": modules or [], "target_parameters": parameters}
        recipe = make_peft.Case(self.config, "trained", targets, everything=whole)
        make_peft.adapt(recipe).save_pretrained(folder, save_embedding_layers=False)
        save_file(make_peft.merged_update(recipe), folder / "update.safetensors")
        about = {"model": self.name, "experts_held": make_peft.experts_held(self.model)}
        (folder / "about.json").write_text(json.dumps(about))
        (folder / "base").symlink_to(self.folder)
        return Case(folder)

    def line(self, folder):
        """The launch line for an adapter that is not our export."""
        flags = ["--model-path", str(self.folder), "--enable-lora", "--disable-shared-experts-fusion"]
        return shlex.join([*sglang_engine.COMMAND, *flags, "--lora-paths", f"adapter={folder}"])

    def serve(self, line, adapted=True):
        """SGLang's log-probabilities."""
        return sglang_engine.log_probabilities(line + self.flags, adapted)

    def from_peft(self, folder):
        """The log-probabilities of PEFT's own forward pass, at the steps that SGLang gives."""
        return _last_steps(tiny_models.logits(peft_loader.load(self.model, folder, strict=False)))

    def with_update(self, update):
        """The same for an update that is merged into the weights."""
        weights = {name: self.model.get_parameter(name) + delta for name, delta in update.items()}
        return _last_steps(tiny_models.logits(lambda **inputs: functional_call(self.model, weights, (), inputs)))

    @functools.cached_property
    def gap(self):
        """How far SGLang is from transformers with no adapter in the request, on the kernels that an adapter takes."""
        folder = self.root / "idle"
        self.train(["o_proj"]).copy(folder, target_modules=["o_proj", "gate_proj", "down_proj"])
        return distance(self.serve(self.line(folder), adapted=False), self.with_update({}))

    @property
    def tolerance(self):
        """An adapter moves the activations, and so draws other rounding errors of the same size."""
        return 5 * self.gap + 1e-5

    def assert_same(self, served, expected):
        """In prefill and in decoding, within a tolerance that is far below what the adapter does in each."""
        effect = (expected - self.with_update({})).abs().amax((0, 2)).min().item()
        error = distance(served, expected)
        print(f"{self.name}: error {error:.1e}, bare gap {self.gap:.1e}, effect {effect:.1e}")
        assert effect > 10 * self.tolerance
        assert error < self.tolerance

    def outcome(self, folder, update):
        """What SGLang does with this folder, in a verdict's words, if the adapter in it means this update."""
        whole = self.with_update(update)
        assert distance(whole, self.with_update({})) > 10 * self.tolerance
        try:
            served = self.serve(self.line(folder))
        except sglang_engine.Refusal as refusal:
            print(refusal)
            return "refused"
        if distance(served, whole) < self.tolerance:
            return "applied"
        is_a_part = any(distance(served, self.with_update(part)) < self.tolerance for part in _parts(update))
        return "dropped" if is_a_part else "misread"


def distance(one, other):
    """The largest difference between log-probabilities. It is NaN, and so below nothing, if either has a NaN."""
    return (one - other).abs().max().item()


def _last_steps(logits):
    return logits[:, sglang_engine.PROMPT_LENGTH - 1 :].log_softmax(-1)


def _parts(update):
    """The update without one of its kinds of module, then without two, and so on."""
    kind_of = {name: re.sub(r"layers\.\d+", "layers", name) for name in update}
    kinds = sorted(set(kind_of.values()))
    for count in range(1, len(kinds) + 1):
        for left_out in itertools.combinations(kinds, count):
            yield {name: delta for name, delta in update.items() if kind_of[name] not in left_out}


@functools.cache
def base_of(name, **fields):
    """One for each test session, since measuring its gap takes a launch."""
    return Base(name, Path(tempfile.mkdtemp(prefix=name, dir=_SCRATCH.name)), **fields)
