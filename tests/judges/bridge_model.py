"""A transformers checkpoint as the model that Megatron-Bridge's own recipe builds for its family, on CPU ranks.

Bridge chooses the model's class and layers, and loads its weights. Only Transformer Engine's modules are stand-ins.
"""

import importlib
import tempfile
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

import torch
import transformers
from safetensors import safe_open

from tests.judges import bridge_import, mamba_cpu, megatron_cpu, megatron_model

# isort: split
from megatron.bridge.models.conversion.auto_bridge import AutoBridge
from megatron.core import parallel_state
from megatron.core.transformer import multi_token_prediction

# Importing one of these registers its bridge.
_BRIDGES = ["deepseek.deepseek_v3", "glm.glm45", "gpt_oss.gpt_oss", "llama.llama", "mistral.mistral", "olmoe.olmoe"]
_BRIDGES += [f"qwen.{name}" for name in ("qwen2", "qwen3", "qwen3_moe", "qwen3_next", "qwen35")]
_BRIDGES += [
    "qwen_vl.qwen35_vl",
    "qwen_vl.qwen3_vl",
    "glm_moe_dsa.glm5",
    "minimax_m2.minimax_m2",
    "nemotronh.nemotron_h",
]
for _name in _BRIDGES:
    bridge_import.skip_init("models", _name.partition(".")[0])
    importlib.import_module(f"megatron.bridge.models.{_name}_bridge").HAVE_TE = True

# Under TP, it names a CUDA device for its norms' weights.
_MINIMAX = importlib.import_module("megatron.bridge.models.minimax_m2.minimax_m2_bridge")
_MINIMAX.torch = SimpleNamespace(**vars(torch) | {"device": lambda *_: torch.device("cpu")})

ON_CPU = {
    "use_cpu_initialization": True,
    "bf16": False,
    "params_dtype": torch.float32,
    "pipeline_dtype": torch.float32,
    "deterministic_mode": True,  # Gated DeltaNet then uses its torch kernel
    "gdn_kernel_backend": "torch",
    "moe_token_dispatcher_type": "allgather",
    "moe_shared_expert_overlap": False,
    "moe_router_load_balancing_type": "none",
    "persist_layer_norm": False,
    "use_mamba_mem_eff_path": False,  # Megatron's own code then takes Mamba's projection apart
    "dsa_indexer_weights_proj_output_dtype": "fp32",  # as in transformers: rounded, near ties pick other tokens
    "dsa_indexer_weights_proj_use_quantization": False,
}
_FUSIONS = ["apply_rope", "bias_activation", "bias_dropout", "cross_entropy_loss", "gradient_accumulation"]
ON_CPU |= {f"{name}_fusion": False for name in (*_FUSIONS, "masked_softmax", "moe_permute", "moe_router")}


multi_token_prediction.is_inference_column_parallel_linear = lambda _: False  # its classes need a GPU


def has_mtp_weights(folder):
    with safe_open(Path(folder, "model.safetensors"), "pt") as weights:
        return any(key.endswith(("mtp.fc.weight", "eh_proj.weight")) for key in weights.keys())  # noqa: SIM118


class KimiK2Config(transformers.DeepseekV3Config):
    """In the place of its remote code."""

    model_type = "kimi_k2"


class Recipe:
    """`model` is what a recipe has as `cfg.model`: a builder's config, or a provider."""

    def __init__(self, folder, tp=1, ep=1, pp=1, etp=1, vpp=None, as_provider=False, **settings):
        megatron_cpu.install()
        mamba_cpu.install()
        with patch.dict(transformers.CONFIG_MAPPING._extra_content, kimi_k2=KimiK2Config):
            self._bridge = AutoBridge.from_hf_pretrained(str(folder))
            hf = self._bridge.hf_pretrained.config
        self._has_builder = getattr(self._bridge._model_bridge, "USE_MODEL_CONFIG_FOR_CONVERSION", False)
        self._has_builder = self._has_builder and not as_provider
        self.model = self._bridge.get_model_config() if self._has_builder else self._bridge.to_megatron_provider()
        layout = {
            "tensor_model_parallel_size": tp,
            "expert_model_parallel_size": ep,
            "pipeline_model_parallel_size": pp,
            "expert_tensor_parallel_size": etp,
            "virtual_pipeline_model_parallel_size": vpp,
        }
        parallel_state.destroy_model_parallel()
        parallel_state.initialize_model_parallel(**layout, create_gloo_process_groups=False)
        if hf.model_type == "glm4_moe":  # Bridge assumes the one shared expert that the published models have
            self.model.moe_shared_expert_intermediate_size = hf.n_shared_experts * hf.moe_intermediate_size
        if hf.model_type == "glm4v_moe":  # it saw that Transformer Engine is absent before the stand-ins came
            self.model.transformer_layer_spec.keywords["use_transformer_engine"] = True
        if hf.model_type in ("glm4_moe", "qwen3_next"):  # Bridge 0.5 looks for it where transformers 4 had it
            self.model.rotary_percent = hf.rope_parameters["partial_rotary_factor"]
        self.overlaps_shared_experts = bool(
            getattr(self.model, "moe_shared_expert_overlap", False) and self.model.moe_shared_expert_intermediate_size
        )
        on_cpu = {name: value for name, value in ON_CPU.items() if hasattr(self.model, name)}
        if self.model.mtp_num_layers and not has_mtp_weights(folder):  # transformers saves none
            self.model.mtp_num_layers = None
        for name, value in (on_cpu | layout | settings).items():
            setattr(self.model, name, value)

    def before_wrapping(self, hook):
        """Where the trainer adds its LoRA: after the weights are loaded."""
        if self._has_builder:
            self.model.pre_wrap_hooks.append(hook)
        else:
            self.model.register_pre_wrap_hook(hook)

    def load_weights(self, chunks, folder):
        """Bridge's own import of another checkpoint of this model."""
        self._bridge.load_hf_weights(chunks, str(folder))

    def sources_with_mtp(self, names):
        """The checkpoint's tensors for any of these of Megatron's, if the config had an MTP layer."""
        hf = self._bridge.hf_pretrained.config
        for config in (hf, hf.get_text_config()):
            config.num_nextn_predict_layers = config.mtp_num_hidden_layers = 1
            config.mtp_layers_block_type = ["full_attention", "moe"]
        bridge = self._bridge._model_bridge
        bridge.hf_config, bridge.hf_pretrained = hf, self._bridge.hf_pretrained
        return [found.hf_param for found in map(bridge.mapping_registry().megatron_to_hf_lookup, names) if found]

    def build(self):
        """This rank's chunks in eval mode, after the recipe's hooks. Every rank must call it."""
        if self._has_builder:
            chunks = self._bridge.get_model(self.model, wrap_with_ddp=False)
        else:
            self.model.finalize()
            chunks = self.model.provide_distributed_model(wrap_with_ddp=False, use_cpu_initialization=True)
        for chunk in chunks:
            chunk.recipe = self.model
            megatron_model.language_model(chunk).unpadded_vocab_size = self.model.vocab_size
        return [chunk.eval() for chunk in chunks]


def save_base(hf_model, folder):
    """As it is published: Qwen3.5's experts are stacked, though transformers would save them apart."""
    hf_model.save_pretrained(folder, save_original_format=not hf_model.config.model_type.startswith("qwen3_5"))
    return folder


def build(hf_model, **layout):
    """This rank's chunks, holding `hf_model`'s weights. Every rank must call it."""
    with tempfile.TemporaryDirectory() as folder:
        with patch("torch.distributed.is_initialized", lambda: False):  # or else only the first rank saves
            save_base(hf_model, folder)
        return Recipe(folder, **layout).build()
