"""What vLLM needs to build a tiny Qwen with its vision tower."""

import json

import tokenizers
import transformers

from tests.judges.vllm_engine import Engine, lora_flags, parse

SPECIAL = {59: "<|endoftext|>", 60: "<|image_pad|>", 61: "<|video_pad|>", 62: "<|vision_start|>", 63: "<|vision_end|>"}
PATCHES = {
    "patch_size": 2,
    "merge_size": 2,
    "temporal_patch_size": 2,
    "size": {"shortest_edge": 16, "longest_edge": 64},
    "image_mean": [0.5] * 3,
    "image_std": [0.5] * 3,
}


def without_torchvision(monkeypatch):
    """Qwen's processor must have one, though no video is given to it."""
    from transformers.models.auto import video_processing_auto
    from transformers.models.qwen3_vl.video_processing_qwen3_vl import Qwen3VLVideoProcessor

    monkeypatch.setattr(video_processing_auto, "video_processor_class_from_name", lambda _: Qwen3VLVideoProcessor)
    monkeypatch.setattr(transformers.Qwen3VLProcessor, "check_argument_for_proper_class", lambda *_: None)


def add_processor(base):
    """And a tokenizer."""
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({SPECIAL.get(n, f"t{n}"): n for n in range(64)}, "t0"))
    words.add_special_tokens(list(SPECIAL.values()))
    transformers.PreTrainedTokenizerFast(tokenizer_object=words, eos_token=SPECIAL[59]).save_pretrained(base)
    for name, kind in (
        ("preprocessor_config.json", {"image_processor_type": "Qwen2VLImageProcessor"}),
        ("video_preprocessor_config.json", {"video_processor_type": "Qwen3VLVideoProcessor"}),
    ):
        (base / name).write_text(json.dumps(PATCHES | kind | {"processor_class": "Qwen3VLProcessor"}))


def engine_of(line):
    return Engine(
        parse(line).model_tag,
        **lora_flags(line),
        enable_tower_connector_lora=parse(line).enable_tower_connector_lora,
        skip_tokenizer_init=False,
        language_model_only=False,
        limit_mm_per_prompt={"image": 1, "video": 0},
        mm_device_do_normalize=False,
    )
