"""One model type both ways: PEFT's adapter into Bridge's own model, and Bridge's own save into PEFT."""

import copy
import importlib.metadata
import json
import re
from types import SimpleNamespace

import peft
import torch

import lora_bridge
from lora_bridge.architectures.derived import spec_of
from lora_bridge.architectures.site import EMBEDDINGS, Role
from lora_bridge.megatron.bridge.recipe import trainer
from lora_bridge.megatron.bridge.releases import RELEASES
from lora_bridge.megatron.model_types import megatron_model as megatron_row
from lora_bridge.megatron.names import MegatronNames
from tests.fixtures import make_bridge
from tests.judges import bridge_lora, bridge_model, derived_models, megatron_model, peft_loader, ranks, tiny_models
from tests.support import read_json, without
from tests.surveys import bridge_probe
from tests.surveys.bridge_probe import IDS, save_base

# isort: split
from megatron.core import parallel_state

RELEASE = ".".join(importlib.metadata.version("megatron-bridge").split(".")[:2])
IS_NEWEST = RELEASES[max(RELEASES)].name == RELEASE
TOLERANCE = 3e-4  # Gemma 4's bare logits differ by a third of this


class BareLogitsDiffer(Exception):
    """Bridge's model is not transformers', with no adapter at all, so PEFT cannot be its judge."""


def _logits(model):
    with torch.no_grad():
        return getattr(model.eval(), "thinker", model)(input_ids=IDS, use_cache=False).logits


def adapt(model, folder, tp=1, wanted=lambda site: True):
    """Have PEFT save an adapter on all that the trainer is said to take. Returns PEFT's logits."""
    spec, consumer = spec_of(read_json(folder / "base/config.json")), trainer({"tp": tp})
    sites = [site for site in spec.sites if not (site.tower or site.role in EMBEDDINGS) and wanted(site)]
    names = [spec.names.name(s, leaf) for s in sites for leaf in s.modules if not consumer.unsupported(spec, s, leaf)]
    linears = {name for name, module in model.named_modules() if isinstance(module, torch.nn.Linear)}
    stacks = dict(model.named_parameters())
    config = peft.LoraConfig(
        r=2,
        exclude_modules=r".*\.(audio_tower|visual)\..*",  # PEFT shortens some types' targets to their last names
        lora_alpha=5,
        target_modules="|".join(re.escape(name) for name in names if name in linears) or [],
        target_parameters=[name if name in stacks else f"{name}.weight" for name in names if name not in linears]
        or None,
    )
    with derived_models.with_all_of_mamba():
        adapted = peft.get_peft_model(copy.deepcopy(model), config)
    with torch.no_grad():
        for key, factor in adapted.named_parameters():
            if "lora_" in key and factor.requires_grad:
                factor.copy_(0.1 * tiny_models.seeded(key, factor.shape))
    adapted.peft_config["default"].base_model_name_or_path = str(folder / "base")
    adapted.save_pretrained(folder / "adapter", save_embedding_layers=False)
    return _logits(adapted)


def build(folder, lines, **layout):
    """Bridge's model after the printed lines have run on its recipe, and its trainer has resumed as they say."""
    recipe = bridge_model.Recipe(folder / "base", **layout)
    cfg = SimpleNamespace(model=recipe.model, checkpoint=SimpleNamespace(save=str(folder / "run")))
    exec(lines, {"cfg": cfg})
    chunks = bridge_lora.apply_peft(recipe.build(), cfg.peft)
    settings = vars(cfg.checkpoint)
    bridge_lora.resume(chunks, settings["load"], with_optimizer=True, **without(settings, "^load$"))
    return chunks


def prove(config, folder, tp=1, only_experts=False):
    """Raise unless every way in and out gives the other side's logits. Returns the largest error."""
    model = bridge_probe.build(config)
    save_base(model, folder / "base")
    bare = _logits(model)
    start = adapt(
        model, folder, tp, lambda site: site.experts or not (only_experts or (tp > 1 and site.role is Role.ROUTER))
    )
    done = lora_bridge.convert(folder / "adapter", folder / "start", to="megatron-bridge", tp=tp)

    @torch.no_grad()
    def run():
        layout = {"tp": tp, "ep": tp if lora_bridge.open_adapter(done.path).spec.experts else 1}
        chunks, found = bridge_model.Recipe(folder / "base", **layout).build(), {}
        found["bare"] = megatron_model.logits(chunks, IDS)
        lora_bridge.load_into_megatron(chunks, folder / "adapter", fold=True)
        found["folded"] = megatron_model.logits(chunks, IDS)
        chunks = build(folder, done.next_step, **layout)
        found["resumed"] = megatron_model.logits(chunks, IDS)
        make_bridge.fill(chunks)  # with no knowledge of layouts, so a mistake that writing shares cannot cancel
        biases = {name: bias for name, bias in chunks[0].named_buffers() if name.endswith("mlp.router.expert_bias")}
        before = copy.deepcopy(biases)
        for name, bias in biases.items() if IS_NEWEST else ():  # as training moves them
            bias += 0.3 * tiny_models.seeded(name, bias.shape)
        found["trained"] = megatron_model.logits(chunks, IDS)
        bridge_lora.save(chunks, folder / "run")
        _save_as_skyrl_does(chunks, folder / "ranks/global_step_1/policy")
        if gathered := lora_bridge.from_megatron(chunks, model=folder / "base"):
            lora_bridge.convert(gathered, folder / "gathered", to="peft")
        for name, bias in biases.items():
            bias.copy_(before[name])
        lora_bridge.load_into_megatron(chunks, folder / "adapter")
        return found | {"loaded": megatron_model.logits(chunks, IDS)}

    found = ranks.launch(run, tp, timeout=120)[0]
    row = megatron_row(spec := lora_bridge.open_adapter(done.path).spec)
    unplaced = ["expert_bias"] if row.has_expert_bias and "router" not in row.matrices else None
    lora_bridge.convert(folder / "run", folder / "saved", to="peft", model=folder / "base", exclude=unplaced)
    assert min(_gap(found["bare"], found[way]) for way in ("resumed", "trained")) > 10 * TOLERANCE, "no effect"
    errors = {way: _gap(found[way], found["folded"]) for way in ("resumed", "loaded")}
    assert max(errors.values()) < TOLERANCE, errors
    assert lora_bridge.diff(folder / "saved", folder / "gathered").same
    hints = {
        "model": folder / "base",
        "source_alpha": done.config["peft"]["alpha"],
        "exclude": ["e_score_correction_bias"],
    }
    hints |= {"expert_fc2": "as-stored", "layer_numbering": "hybrid" if row.may_be_hybrid and IS_NEWEST else "hf"}
    if only_experts:  # where the last layers have no experts, nothing else shows that no stage is lost
        layers = {"num_layers_per_stage": [len(MegatronNames(spec, hints["layer_numbering"]).positions)]}
        (folder / "ranks/global_step_1/policy/layout.json").write_text(json.dumps(layers))
    assert lora_bridge.diff(folder / "ranks", folder / "saved", **hints).same
    if found["bare"].shape != bare.shape or _gap(found["bare"], bare) > TOLERANCE:
        raise BareLogitsDiffer
    errors = {way: _gap(found[way], start) for way in ("folded", "resumed", "loaded")}
    with derived_models.with_all_of_mamba():
        errors["saved"] = _gap(_logits(peft_loader.load(model, folder / "saved", strict=False)), found["trained"])
    assert max(errors.values()) < TOLERANCE, errors
    return max(errors.values())


def _save_as_skyrl_does(chunks, folder):
    """An imitation of its file for each rank."""
    tp, ep = parallel_state.get_tensor_model_parallel_rank(), parallel_state.get_expert_model_parallel_rank()
    state = {name: factor.data for name, factor in chunks[0].named_parameters() if ".adapter." in name}
    folder.mkdir(parents=True, exist_ok=True)
    torch.save({"model_state_dict": state}, folder / f"adapter_tp{tp}_pp0_cp0_dp0_ep{ep}_etp0.pt")


def _gap(one, other):
    return float((one - other).abs().max())
