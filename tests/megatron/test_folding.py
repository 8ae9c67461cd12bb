"""Plain megatron-core on gloo ranks, with the update folded into its weights."""

import copy

import pytest
import torch

import lora_bridge
from lora_bridge import LoraBridgeError, refit
from tests.checkpoints import load_checkpoint, published_tensors, save_checkpoint
from tests.judges import megatron_model, peft_loader, peft_training, ranks, tiny_models
from tests.support import assert_identical, case, deepened, save_adapter

IDS = torch.tensor(tiny_models.TOKENS)
QWEN = case("qwen3_moe-all")


@pytest.mark.sweep
@pytest.mark.parametrize(
    ("name", "layout"),
    [
        ("qwen3_moe-all", {"tp": 2}),
        ("qwen3_moe-all", {"ep": 2, "grouped": True}),
        ("qwen3_moe-all", {"pp": 2}),
        ("qwen3_moe-all", {"tp": 2, "ep": 2, "pp": 2}),
        ("qwen3_moe-all", {"pp": 2, "vpp": 2}),
        ("qwen3_moe-all", {"tp": 2, "etp": 2}),
        ("qwen3_moe-all_linear", {"tp": 4}),
        ("qwen3_moe-embeddings", {"tp": 2, "padded_vocab": 80}),
        ("qwen3_5_moe-all", {"tp": 2, "ep": 2}),
        ("qwen3_5_moe-all_linear", {"tp": 2}),
        *((f"{name}-all", {"tp": 2}) for name in ("qwen3", "qwen3_next", "deepseek_v3", "glm4_moe", "mixtral")),
    ],
    ids=str,
)
def test_megatrons_logits_equal_pefts(name, layout, tmp_path):
    folder = deepened(case(name), tmp_path) if "vpp" in layout else case(name).copy(tmp_path)
    base = tiny_models.build(folder / "base" if "vpp" in layout else case(name).base)
    expected = tiny_models.logits(peft_loader.load(base, folder, strict=False))

    def run():
        chunks = megatron_model.build(base, **layout)
        assert lora_bridge.load_into_megatron(chunks, folder, fold=True).kept == "folded"
        return megatron_model.logits(chunks, IDS).detach()

    for logits in ranks.launch(run, megatron_model.world_size(**layout)):
        assert (logits - expected).abs().max() < 1e-4
    assert (tiny_models.logits(base) - expected).abs().max() > 0.05


@pytest.mark.parametrize(
    ("name", "dtype", "layout"),
    [
        ("qwen3_moe-all", torch.float32, {"tp": 2, "ep": 2, "etp": 2}),
        ("qwen3_moe-all", torch.bfloat16, {"tp": 2, "ep": 2, "etp": 2}),
        ("qwen3_moe-embeddings", torch.float16, {"tp": 2, "padded_vocab": 80}),
        ("qwen3_5_moe-all_linear", torch.bfloat16, {"tp": 2}),
    ],
    ids=str,
)
def test_folding_at_any_layout_gives_the_bytes_of_an_offline_merge(name, dtype, layout):
    found = case(name)
    base, merged = (tiny_models.build(found.base).to(dtype) for _ in range(2))
    stream = refit.WeightStream(base.state_dict(), found, model=found.base)
    refit.LiveWeights(merged.state_dict(), model=found.base).load(stream)

    def run():
        folded, expected = (
            megatron_model.build(copy.deepcopy(model).float(), **layout)[0].to(dtype) for model in (base, merged)
        )
        assert not all(map(torch.equal, folded.parameters(), expected.parameters()))
        lora_bridge.load_into_megatron([folded], found, model=found.base, fold=True)
        assert_identical(dict(folded.named_parameters()), dict(expected.named_parameters()))

    ranks.launch(run, megatron_model.world_size(**layout))


@pytest.mark.parametrize(
    ("fault", "message"),
    [("NaN", r"(?s)NaN.*rank 1 of 2.*untouched"), ("no fold", "fold=True"), ("one chunk", r"layers\.2.* no place")],
)
def test_a_failure_on_one_rank_raises_on_all_and_changes_nothing(fault, message, tmp_path):
    from safetensors.torch import load_file

    folder = deepened(QWEN, tmp_path)
    base = tiny_models.build(folder / "base")
    if fault == "NaN":  # in a layer that only the second stage reads
        tensors = {key: value.clone() for key, value in load_file(folder / "adapter_model.safetensors").items()}
        tensors["base_model.model.model.layers.3.self_attn.o_proj.lora_A.weight"][0, 0] = torch.nan
        save_adapter(folder, tensors, QWEN.config, folder / "base")

    def run():
        chunks = megatron_model.build(base, pp=2, vpp=2)
        before = [parameter.clone() for chunk in chunks for parameter in chunk.parameters()]
        with pytest.raises(LoraBridgeError, match=message):
            lora_bridge.load_into_megatron(
                chunks[:1] if fault == "one chunk" else chunks, folder, fold=fault != "no fold"
            )
        return all(map(torch.equal, before, (parameter for chunk in chunks for parameter in chunk.parameters())))

    assert ranks.launch(run, 2, timeout=60) == [True, True]


@pytest.mark.parametrize("layout", [{}, {"tp": 2, "ep": 2}], ids=str)
def test_a_fold_reports_what_rounding_lost(layout, tmp_path):
    faint, before = QWEN.copy(tmp_path / "faint", lora_alpha=0.05), published_tensors(QWEN, torch.bfloat16)
    merged = lora_bridge.merge(faint, tmp_path / "out", model=save_checkpoint(tmp_path / "base", before, QWEN.base))
    after, errors = load_checkpoint(merged.path), []
    for name, update in peft_loader.updates(QWEN.base, faint, strict=False).items():
        matrices = 1 if update.ndim == 2 else 8 if "gate_up" in name else 4
        wanted, got = (side.reshape(matrices, -1) for side in (update, after[name].float() - before[name].float()))
        errors.append(((got - wanted).norm(dim=1) / torch.maximum(got.norm(dim=1), wanted.norm(dim=1))).max())

    def run():
        chunks = [chunk.bfloat16() for chunk in megatron_model.build(tiny_models.build(QWEN.base), **layout)]
        return lora_bridge.load_into_megatron(chunks, faint, fold=True)

    for done in ranks.launch(run, megatron_model.world_size(**layout)):
        assert (done.lost, done.error) == pytest.approx((merged.lost, float(max(errors))), rel=1e-3)
        assert done.share_kept == pytest.approx(merged.share_kept, rel=1e-3)
        assert done.shares_kept["self_attn.q_proj"] == pytest.approx(merged.shares_kept["self_attn.q_proj"], rel=1e-3)


def test_a_fold_whose_noise_drowns_the_update_is_refused(tmp_path):
    faint = QWEN.copy(tmp_path / "faint", lora_alpha=5e-5)

    def run():
        chunks = [chunk.bfloat16() for chunk in megatron_model.build(tiny_models.build(QWEN.base))]
        before = [parameter.clone() for parameter in chunks[0].parameters()]
        with pytest.raises(LoraBridgeError, match="lossy=True"):
            lora_bridge.load_into_megatron(chunks, faint, fold=True)
        assert all(map(torch.equal, before, chunks[0].parameters()))
        return lora_bridge.load_into_megatron(chunks, faint, fold=True, lossy=True).lost

    assert ranks.launch(run, 1)[0] > 15


def test_a_fold_that_would_overflow_changes_nothing(tmp_path):
    def run():
        (chunk,) = [chunk.half() for chunk in megatron_model.build(tiny_models.build(QWEN.base))]
        before = [parameter.clone() for parameter in chunk.parameters()]
        with pytest.raises(LoraBridgeError, match=r"(?s)not finite.*untouched"):
            lora_bridge.load_into_megatron(chunk, QWEN.copy(tmp_path, lora_alpha=1e8), fold=True)
        return all(map(torch.equal, before, chunk.parameters()))

    assert ranks.launch(run, 1) == [True]


@pytest.mark.parametrize(
    "settings",
    [
        {
            "use_dora": True,
            "init_lora_weights": "pissa",
            "target_modules": ["q_proj", "o_proj", "up_proj", "embed_tokens"],
        },
        {"modules_to_save": ["lm_head", "down_proj", "k_proj"], "trainable_token_indices": [17, 42]},
        {"bias": "all", "lora_bias": True, "target_modules": ["v_proj"]},
        {"trainable_token_indices": [17, 42], "tied": True},
    ],
    ids=str,
)
def test_a_fold_takes_edits_too(settings, tmp_path):
    settings = dict(settings)
    config = tiny_models.CONFIGS["qwen2"] | {"tie_word_embeddings": settings.pop("tied", False)}
    trained = peft_training.train(config, tmp_path, **settings)
    base = trained.base_as_trained()
    expected = tiny_models.logits(peft_loader.load(base, trained.adapter, strict=False))

    def run():
        chunks = megatron_model.build(base, tp=2)
        assert lora_bridge.load_into_megatron(chunks, trained.adapter, fold=True).lost < 1e-5
        return megatron_model.logits(chunks, IDS)

    for logits in ranks.launch(run, 2):
        torch.testing.assert_close(logits, expected, atol=1e-4, rtol=0)
