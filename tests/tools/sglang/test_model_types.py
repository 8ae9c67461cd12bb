"""A sample of the table of SGLang's classes. `./dev servers` writes it all."""

import peft
import pytest

from tests.judges import sglang_engine
from tests.surveys import sglang_survey, tables

# isort: split
import lora_bridge
from lora_bridge.tools.sglang.model_types import table
from tests.surveys.bases import save_base

pytestmark = pytest.mark.suite("sglang")


@pytest.mark.sweep
@pytest.mark.parametrize("model_type", ["phi3", "minimax_m2"])
def test_a_row_is_what_the_survey_gives(model_type):
    assert tables.row(sglang_survey, model_type) == (table()[model_type], None)


def test_an_embedding_that_the_class_also_calls_as_its_head(tmp_path):
    base, source = save_base("gemma", tmp_path / "base"), tmp_path / "source"
    config = peft.LoraConfig(r=4, target_modules=["embed_tokens", "o_proj"], init_lora_weights=False)
    peft.get_peft_model(base.model, config).save_pretrained(source, save_embedding_layers=False)
    with pytest.raises(lora_bridge.LoraBridgeError, match="as the head too"):
        lora_bridge.convert(source, to="sglang", model=base.checkpoint)
    done = lora_bridge.convert(source, tmp_path / "out", to="sglang", model=base.checkpoint, exclude=["embed_tokens"])
    line = done.next_step.replace(str(done.path), str(source)) + " --attention-backend triton"
    with pytest.raises(sglang_engine.Refusal, match="IndexError"):
        sglang_engine.log_probabilities(f"{line} --lora-target-modules embed_tokens o_proj")
