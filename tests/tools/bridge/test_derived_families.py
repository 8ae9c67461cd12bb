"""What only the models with no hand-written family have. `test_families.py` takes each in and out."""

import pytest
import torch

import lora_bridge
from lora_bridge import LoraBridgeError
from tests.judges import bridge_lora, bridge_model, derived_models, megatron_model, ranks
from tests.tools.bridge.test_families import IDS, RELEASE, adapted, assert_logits, build, resume, without_asserts

pytestmark = pytest.mark.suite("bridge")


def converted(folder, **options):
    options = {"to": "megatron-bridge", "bridge_version": RELEASE} | options
    return lora_bridge.convert(folder / "adapter", folder / "start", **options)


@pytest.mark.parametrize(
    ("name", "modules", "layout"),
    [
        ("glm_moe_dsa", "indexer", {"pp": 2}),
        ("glm_moe_dsa", r"gate\.weight|\.experts", {"ep": 2}),
        ("nemotron_h", "in_proj|latent", {"tp": 2, "sequence_parallel": True}),  # written for TP 1
        ("nemotron_h", r"[qv]_proj|\.experts", {"pp": 2}),  # CanonicalLoRA
    ],
    ids=str,
)
def test_some_modules_alone_at_other_layouts(name, modules, layout, tmp_path):
    expected = adapted(name, tmp_path, **derived_models.targets(name, modules))
    done = converted(tmp_path)

    def run():
        chunks, checkpoint = build(tmp_path, done.next_step, layout)
        resume(chunks, checkpoint)
        resumed = megatron_model.logits(chunks, IDS).detach()
        if gathered := lora_bridge.from_megatron(chunks, model=tmp_path / "base"):
            assert lora_bridge.diff(gathered, tmp_path / "adapter").same
        return resumed

    assert_logits(ranks.launch(run, 2)[0], expected, derived_models.build(name))


@pytest.mark.parametrize("name", ["glm_moe_dsa", "nemotron_h"])
def test_folding(name, tmp_path):
    expected = adapted(name, tmp_path, **derived_models.targets(name, ""))

    def run():
        chunks = bridge_model.Recipe(tmp_path / "base", tp=2, ep=2).build()
        lora_bridge.load_into_megatron(chunks, tmp_path / "adapter", fold=True)
        return megatron_model.logits(chunks, IDS).detach()

    assert_logits(ranks.launch(run, 2)[0], expected, derived_models.build(name))


def test_under_sequence_parallelism_a_routers_lora_is_as_wrong_as_we_say(tmp_path):
    name = "glm_moe_dsa"
    expected = adapted(name, tmp_path, **derived_models.targets(name, r"gate\.weight|kv_a_proj"))
    with pytest.raises(LoraBridgeError, match=r"(?s)router mixes different tokens.*merge_rest"):
        converted(tmp_path, tp=2)
    done = converted(tmp_path)

    def run():
        with pytest.raises(AssertionError, match="would mix different tokens"):
            build(tmp_path, done.next_step, {"tp": 2, "sequence_parallel": True})
        chunks, checkpoint = build(tmp_path, without_asserts(done.next_step), {"tp": 2})
        resume(chunks, checkpoint)
        assert not torch.allclose(megatron_model.logits(chunks, IDS), expected, atol=0.05)
        with pytest.raises(LoraBridgeError, match="router mixes different tokens"):
            lora_bridge.load_into_megatron(chunks, tmp_path / "adapter")
        with pytest.raises(LoraBridgeError, match="mixed-tokens"):
            lora_bridge.from_megatron(chunks, model=tmp_path / "base")
        bridge_lora.save(chunks, tmp_path / "run")
        gathered = lora_bridge.from_megatron(chunks, model=tmp_path / "base", allow=["mixed-tokens"])
        return gathered and lora_bridge.diff(gathered, tmp_path / "adapter").same

    assert ranks.launch(run, 2)[0]
    with pytest.raises(LoraBridgeError, match=r"(?s)mlp.router mixes different tokens.*mixed-tokens"):
        lora_bridge.open_adapter(tmp_path / "run")
    assert lora_bridge.diff(tmp_path / "run", tmp_path / "adapter", allow=["mixed-tokens"]).same
