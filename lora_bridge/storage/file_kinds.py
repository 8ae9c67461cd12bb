"""The names of the files in the folders of adapters, models and runs, and which of them belong to a model."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Mapping
from fnmatch import fnmatchcase
from pathlib import PurePosixPath
from typing import Any

from ..common.errors import LoraBridgeError

CONFIG_FILE = "adapter_config.json"
WEIGHTS_FILE = "adapter_model.safetensors"
MISTRAL_WEIGHTS = "lora.safetensors"
CARD = "README.md"

MODEL_CONFIG = "config.json"
MERGE_RECORD = "lora_bridge_merges.json"
RECIPE_LINES, VERL_OVERRIDES = "recipe_lines.py", "verl_overrides.txt"  # what starts a trainer from our checkpoint
TOKENIZER_CONFIG = "tokenizer_config.json"
GENERATION_CONFIG = "generation_config.json"
CHAT_TEMPLATE = "chat_template.jinja"

VOCABULARY = (
    *("tokenizer.json", "tokenizer.model*", "vocab.*", "merges.txt"),
    *("*.tiktoken", "*piece*.model", "tekken.json"),
)
TOKENIZER_SETTINGS = (
    *(TOKENIZER_CONFIG, "special_tokens_map.json", "added_tokens.json"),
    *("chat_template.*", "additional_chat_templates/*.jinja"),
)
SIDE_FILES = (*VOCABULARY, *TOKENIZER_SETTINGS, "*processor_config.json", GENERATION_CONFIG)

TENSOR_FILES = ("*.safetensors", "*.bin", "*.pt", "*.pth", "*.ckpt", "*.distcp")
WHOLE_MODEL = ("model*", "pytorch_model*", "consolidated*")  # how the names of a model's own weights begin
VALUE_HEADS = ("value_head.safetensors", "value_head.bin", "custom_tensors.safetensors")  # LLaMA-Factory's and ART's
# What trainers save to resume from, as files or as folders.
TRAINER_STATE = (
    *("optim*", "*_optim_states.pt", "*_model_states.pt", "distrib_optim*", "*scheduler*", "scaler*"),
    *("rng*", "random_states*", "sampler*", "dataloader*", "*_dataloader_*", "data.pt", "data_*.pt", "extra_state*"),
    *("*train*_state*", "recipe_state*", "training_args*", "common.pt", "custom_checkpoint*", "pytorch_model_fsdp*"),
    *("checkpoint-*", "checkpoints", "global_step*", "iter_[0-9]*", "latest", "zero_to_fp32.py", "args.json"),
)
_LOGS = (
    *("*.log", "*.out", "*.err", "*.jsonl", "*_results.json", "events.out.*"),
    *("logs", "runs", "wandb", "mlruns", "tensorboard", "__pycache__"),
)
_OTHER_RUNTIMES = (
    *("*.gguf", "*.h5", "*.msgpack", "*.onnx", "*.onnx_data", "*.ot", "*.tflite", "*.mlpackage", "openvino_model*"),
)
_PUBLISHERS_FORMAT = "original"  # the folder in which Meta and OpenAI publish the same model again


def is_named(name: object, patterns: Iterable[str]) -> bool:
    """Whether a name or a relative path matches one of these patterns."""
    return any(fnmatchcase(str(name), pattern) for pattern in patterns)


def files_of_model(
    files: Collection[PurePosixPath], config_at: Callable[[PurePosixPath], Mapping[str, Any]]
) -> list[PurePosixPath]:
    """Of the files in a model's folder, those that belong to it, besides the weights that its index lists.

    A subfolder with a config of its own is another part of the model, such as a pooling head, and keeps its weights.
    Any other copy of the weights would be unmerged, and an adapter would make loaders add it again.
    """

    def type_in(config: PurePosixPath) -> object:
        try:
            return config_at(config).get("model_type")
        except LoraBridgeError:  # it is only copied
            return None

    unrelated = (".*", "adapter_*", *TRAINER_STATE, *_LOGS, *_OTHER_RUNTIMES)
    related = [file for file in files if not any(is_named(part, unrelated) for part in file.parts)]
    types = {file.parent: type_in(file) for file in related if file.name == MODEL_CONFIG}
    root_type = types.pop(PurePosixPath(), None)
    others = {file.parent for file in files if file.name == "adapter_config.json" and file.parent.name}
    others |= {folder for folder, model_type in types.items() if model_type and model_type == root_type}
    parts = {folder for folder in types if folder.name != _PUBLISHERS_FORMAT}

    def is_copy(file: PurePosixPath) -> bool:
        endings = (*TENSOR_FILES, "*.index.json" if file.parent.name else "*.bin.index.json")
        return is_named(file.name, WHOLE_MODEL) and is_named(file.name, endings) and file.parent not in parts

    return [file for file in related if others.isdisjoint(file.parents) and not is_copy(file)]
