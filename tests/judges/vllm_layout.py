"""Turns the packed matrices of vLLM, and of SGLang, which packs alike, back into transformers' parameters."""

import json
import re
from pathlib import Path

import torch
import transformers
from torch import Tensor

PACKED = {
    "qkv_proj": ("q_proj", "k_proj", "v_proj"),
    "gate_up_proj": ("gate_proj", "up_proj"),
    "in_proj_qkvz": ("in_proj_qkv", "in_proj_z"),
    "in_proj_ba": ("in_proj_b", "in_proj_a"),
    "fused_qkv_a_proj": ("q_a_proj", "kv_a_proj_with_mqa"),
    "fused_qkv_a_proj_with_mqa": ("q_a_proj", "kv_a_proj_with_mqa"),
}
_RENAMED = {"attn": "self_attn", "block_sparse_moe": "mlp", "embedding": "embed_tokens"}
_EXPERTS_HELD_INPUT_FIRST = ("gpt_oss", "llama4_text")
_TOWERS = re.compile("visual|vision|audio|multi_modal")


def _local(name: str) -> str:
    """A module's path within the language model, which the servers and transformers mount under different prefixes."""
    inner = re.sub(r"^((language_)?model\.)+", "", name)
    return ".".join(_RENAMED.get(part, part) for part in inner.split("."))


class Layout:
    """The names and shapes of a language model's matrices, taken from transformers itself."""

    def __init__(self, model_folder: str | Path) -> None:
        self.architecture: str = json.loads((Path(model_folder) / "config.json").read_text())["architectures"][0]
        # Not the auto classes: vLLM registers configs of its own with them.
        model_class = getattr(transformers, self.architecture)
        self.config = model_class.config_class.from_pretrained(model_folder)
        self.text_config = self.config.get_text_config()
        with torch.device("meta"):
            model = model_class(self.config)
        self._names: dict[str, str] = {}
        self.shapes: dict[str, torch.Size] = {}
        for name, parameter in model.named_parameters(remove_duplicate=False):
            if parameter.ndim > 1 and not _TOWERS.search(name) and not name.endswith(("bias", "conv1d.weight")):
                path = _local(name.removesuffix(".weight"))
                self._names[path] = name
                self.shapes[path] = parameter.shape

    def linear(self, module: str, matrix: Tensor) -> dict[str, Tensor]:
        """The parameters in a served module's `[out, in]` matrix. Empty for aliases and vision towers."""
        path = _local(module)
        if path in self.shapes:
            # The servers pad the vocabulary.
            return {self._names[path]: matrix[: self.shapes[path][0]]}
        parent, _, leaf = path.rpartition(".")
        parts = [part for name in PACKED.get(leaf, ()) if (part := f"{parent}.{name}") in self.shapes]
        if not parts:
            return {}
        rows = [self.shapes[part][0] for part in parts]
        names = [self._names[part] for part in parts]
        if leaf != "qkv_proj" or len(parts) == 3:
            return dict(zip(names, matrix.split(rows), strict=True))
        # Gemma 4 uses k_proj for the values too. Values that stray from it get a name that the model lacks.
        q, k, v = matrix.split([*rows, rows[1]])
        strayed = {} if v.allclose(k, equal_nan=True) else {names[1].replace("k_proj", "v_proj"): v - k}
        return {names[0]: q, names[1]: k, **strayed}

    def experts(self, module: str, gate_up: Tensor, down: Tensor) -> dict[str, Tensor]:
        """The parameters in a served expert module's `[E, out, in]` tensors. Empty for aliases."""
        path = _local(module)
        if f"{path}.down_proj" not in self.shapes:
            return {}
        if self.text_config.model_type in _EXPERTS_HELD_INPUT_FIRST:
            gate_up, down = gate_up.mT, down.mT
        return {self._names[f"{path}.gate_up_proj"]: gate_up, self._names[f"{path}.down_proj"]: down}
