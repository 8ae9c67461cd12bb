"""Model cards, and publishing. The Hub's client and its reader of cards are real, and the Hub is a mock."""

import huggingface_hub
import pytest
from peft import LoraConfig, get_peft_model

import lora_bridge
from lora_bridge import LoraBridgeError
from tests import mock_hub
from tests.judges import tiny_models
from tests.support import CONFIG, WEIGHTS, case, edit_json, files

QWEN, NAME = case("qwen3_moe-all"), "someone/adapter"
CARD = "---\nlicense: mit\nbase_model: /my/base\ntags:\n- base_model:adapter:/my/base\n- lora\n---\nIt rhymes.\n"


@pytest.fixture
def hub(tmp_path):
    huggingface_hub.HfFileSystem.clear_instance_cache()
    with mock_hub.serving(tmp_path / "cache") as hub:
        tiny_models.build(QWEN.base).save_pretrained(tmp_path / "base")
        (tmp_path / "base/README.md").write_text("---\nlicense: apache-2.0\n---\nThe base's own.")
        hub.upload("maker/base", tmp_path / "base")
        yield hub


@pytest.fixture
def adapter(tmp_path):
    folder = QWEN.copy(tmp_path / "adapter")
    edit_json(folder / CONFIG, base_model_name_or_path="maker/base")
    return folder


def published(hub, name=NAME):
    return hub.commits[name, "main"][1]


def test_a_card_is_carried_without_its_local_path_and_never_replaces_one(tmp_path):
    (source := QWEN.copy(tmp_path / "adapter")).joinpath("README.md").write_text(CARD)
    card = lora_bridge.convert(source, tmp_path / "out", to="vllm").path / "README.md"
    assert card.read_text() == "---\nlicense: mit\ntags:\n- lora\n---\nIt rhymes.\n"
    card.write_text("Edited.")
    lora_bridge.convert(source, tmp_path / "out", to="vllm", force=True)
    assert card.read_text() == "Edited."


def test_the_card_that_peft_writes(tmp_path):
    tiny_models.build("llama").save_pretrained(tmp_path / "private-base")
    base = type(tiny_models.build("llama")).from_pretrained(tmp_path / "private-base")
    get_peft_model(base, LoraConfig(target_modules=["q_proj"])).save_pretrained(tmp_path / "adapter")
    assert "private-base" in (tmp_path / "adapter/README.md").read_text()
    card = huggingface_hub.ModelCard.load(
        lora_bridge.convert(tmp_path / "adapter", tmp_path / "out", to="peft").path / "README.md"
    )
    assert card.data.library_name == "peft" and "private-base" not in card.content


@pytest.mark.parametrize(("to", "loading"), [("peft", "PeftModel.from_pretrained"), ("vllm", "vllm serve maker/base")])
def test_a_new_repository_is_private_and_has_a_card(to, loading, hub, adapter, tmp_path):
    (adapter / "README.md").write_text(CARD)
    done = lora_bridge.convert(adapter, f"hf://{NAME}", to=to, model=tmp_path / "base")
    card = huggingface_hub.ModelCard(published(hub)["README.md"].decode())
    assert (card.data.base_model, card.data.library_name, card.data.license) == ("maker/base", to, "mit")
    assert "It rhymes." in card.text and loading in card.text and hub.is_private[NAME]
    assert not any(bytes(tmp_path) in data for data in published(hub).values())
    assert published(hub)[WEIGHTS] == files(lora_bridge.convert(adapter, tmp_path / "local", to=to).path)[WEIGHTS]
    assert lora_bridge.diff(done.path, adapter).same and lora_bridge.diff(NAME, adapter).same


def test_a_repository_is_replaced_in_one_commit_and_only_by_force(hub, adapter, tmp_path):
    lora_bridge.convert(adapter, f"hf://{NAME}", to="megatron", tp=2, public=True)
    assert not hub.is_private[NAME]
    with pytest.raises(LoraBridgeError, match="already exists"):
        lora_bridge.convert(adapter, f"hf://{NAME}", to="peft")
    commits = len(hub.commits)
    lora_bridge.convert(adapter, f"hf://{NAME}", to="peft", force=True)
    assert published(hub).keys() == {".gitattributes", "README.md", CONFIG, WEIGHTS} and len(hub.commits) == commits + 1
    assert "PeftModel" in published(hub)["README.md"].decode()
    with pytest.raises(LoraBridgeError, match="on the Hub"):
        lora_bridge.convert(adapter, tmp_path / "out", to="peft", public=True)


def test_a_merged_model_gets_a_card_of_its_own(hub, adapter):
    lora_bridge.merge(adapter, "hf://someone/merged", model="hf://maker/base")
    card = huggingface_hub.ModelCard(published(hub, "someone/merged")["README.md"].decode())
    assert (card.data.base_model, card.data.library_name, card.data.license) == (
        "maker/base",
        "transformers",
        "apache-2.0",
    )
    assert "someone/merged" in card.text and "base's own" not in card.text
