"""A varied sample of what `./dev zoo` runs on every type."""

import pytest

from lora_bridge.pairs.model_types import PeftFacts, peft_facts
from tests.zoo.judging import judge

SAMPLE = {
    "gpt2": "Conv1D, under another path than model.layers",
    "phi3": "fused QKV and gate-up",
    "nemotron_h": "Mamba mixers, and experts with no gate",
    "glm_moe_dsa": "latent attention, dense layers among sparse ones, and targets that PEFT rewrites",
    "granitemoe": "experts that checkpoints stack under other names",
    "minimax_m2": "experts named as Mixtral's",
    "gemma3n_text": "layers that share keys",
    "mistral3": "a vision tower, and a checkpoint with other prefixes",
    "qwen2_audio": "an audio tower",
    "kimi_k25": "a checkpoint with q, k and v joined and permuted",
    "laguna": "keys that PEFT loses",
    "jetmoe": "experts whose layout nothing declares",
}


@pytest.mark.stress
@pytest.mark.sweep
@pytest.mark.parametrize("model_type", SAMPLE)
def test_it_fares_as_is_on_record(model_type, tmp_path):
    on_record = peft_facts()[model_type]
    result = judge(model_type, tmp_path)
    assert PeftFacts(**result.facts) == on_record
    assert bool(result.refusals) == (model_type == "jetmoe")
