"""The tokenizer that was saved with an adapter is the one that it is served and merged with."""

import shlex

import pytest
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import AutoTokenizer, GenerationConfig, PreTrainedTokenizerFast

import lora_bridge
from lora_bridge.tools.table import formats
from tests.judges.peft_training import train
from tests.judges.tiny_models import CONFIGS
from tests.support import read_json


def tokenizer(template):
    words = Tokenizer(models.WordLevel({word: number for number, word in enumerate(["?", "a", "</s>", "b"])}, "?"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return PreTrainedTokenizerFast(tokenizer_object=words, eos_token="</s>", chat_template=template)


@pytest.fixture
def run(tmp_path):
    run = train(CONFIGS["llama"], tmp_path)
    tokenizer("base").save_pretrained(run.base)
    (run.base / "special_tokens_map.json").write_text('{"eos_token": "</s>"}')
    (run.base / "preprocessor_config.json").write_text("{}")
    trained = tokenizer({"default": "trained", "tool_use": "with tools"})
    trained.add_special_tokens({"eos_token": "<done>"})
    trained.save_pretrained(run.adapter)
    return run


def assert_is_the_trained_one(folder):
    found = AutoTokenizer.from_pretrained(folder)
    assert (found.encode("b <done>"), found.eos_token) == ([3, 4], "<done>")
    assert found.chat_template == {"default": "trained", "tool_use": "with tools"}


@pytest.mark.parametrize("to", [name for name in formats() if name != "gguf"])  # which is not read
def test_it_travels_through_every_format_into_a_merge(to, run, tmp_path):
    options = {"art_version": "0.5.23"} if to == "art" else {}
    for _ in range(2):
        between = lora_bridge.convert(run.adapter, tmp_path / to, to=to, force=True, **options).path
    merged = lora_bridge.merge(between, tmp_path / "merged", model=run.base).path
    assert_is_the_trained_one(merged)
    assert GenerationConfig.from_pretrained(merged).eos_token_id == [4, 2]
    assert read_json(merged / "config.json")["eos_token_id"] == 4
    assert (merged / "preprocessor_config.json").exists()


@pytest.mark.parametrize(("to", "flag"), [("vllm", "--tokenizer"), ("sglang", "--tokenizer-path")])
def test_the_serve_line_names_it(to, flag, run, tmp_path):
    done = lora_bridge.convert(run.adapter, tmp_path / "a b", to=to)
    assert shlex.split(done.next_step)[-2:] == [flag, str(done.path)]
    assert_is_the_trained_one(done.path)
    (run.adapter / "tokenizer.json").unlink()
    done = lora_bridge.convert(run.adapter, tmp_path / "template", to=to)
    assert shlex.split(done.next_step)[-2:] == ["--chat-template", str(done.path / "chat_template.jinja")]
