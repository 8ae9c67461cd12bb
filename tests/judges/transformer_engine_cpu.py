"""Stand-ins for Transformer Engine's (TE's) modules, so that Megatron-Bridge builds its real models on a CPU.

They have TE's class, parameter and attribute names, which Bridge goes by, and megatron-core's plain arithmetic.
"""

import sys

import torch
import torch.nn.functional as F

from tests.judges import megatron_cpu  # first, as it quiets megatron-core's import

# isort: split
from megatron.core import tensor_parallel
from megatron.core.extensions import transformer_engine
from megatron.core.extensions.transformer_engine_spec_provider import TESpecProvider
from megatron.core.models.gpt import experimental_attention_variant_module_specs, gpt_layer_specs
from megatron.core.transformer.moe import moe_layer
from megatron.core.transformer.utils import make_sharded_tensors_for_checkpoint


def _gain(config, size):
    return torch.nn.Parameter(torch.full([size], float(not config.layernorm_zero_centered_gamma)))


def _normalised(x, gain, config, eps):
    assert config.normalization == "RMSNorm"
    return F.rms_norm(x, gain.shape, gain + config.layernorm_zero_centered_gamma, eps)


class TENorm(torch.nn.Module):
    def __init__(self, config, hidden_size, eps=1e-5, **_):
        super().__init__()
        self.config, self.eps, self.weight = config, eps, _gain(config, hidden_size)
        self.bias = torch.nn.Parameter(torch.zeros(hidden_size)) if config.normalization == "LayerNorm" else None

    def forward(self, x):
        if self.bias is not None:
            return F.layer_norm(x, self.weight.shape, self.weight, self.bias, self.eps)
        return _normalised(x, self.weight, self.config, self.eps)


TELinear = megatron_cpu.TELinear


class TEColumnParallelLinear(tensor_parallel.ColumnParallelLinear):
    def __init__(self, *sizes, **settings):
        super().__init__(*sizes, **settings)
        (self.out_features, self.in_features), self.tp_size = self.weight.shape, self.tp_group.size()


class TERowParallelLinear(tensor_parallel.RowParallelLinear):
    def __init__(self, *sizes, **settings):
        super().__init__(*sizes, **settings)
        (self.out_features, self.in_features), self.tp_size = self.weight.shape, self.tp_group.size()


class TELayerNormColumnParallelLinear(TEColumnParallelLinear):
    return_layernorm_output = False  # Bridge's LoRA sets it, to get its own input
    return_layernorm_output_gathered = False

    def __init__(self, *sizes, **settings):
        super().__init__(*sizes, **settings)
        self.layer_norm_weight = _gain(self.config, self.in_features)
        has_bias = self.config.normalization == "LayerNorm"
        self.layer_norm_bias = torch.nn.Parameter(torch.zeros(self.in_features)) if has_bias else None

    def forward(self, x):
        gain, eps = self.layer_norm_weight, self.config.layernorm_epsilon
        if self.layer_norm_bias is None:
            x = _normalised(x, gain, self.config, eps)
        else:
            x = F.layer_norm(x, gain.shape, gain, self.layer_norm_bias, eps)
        output, bias = super().forward(x)
        if self.return_layernorm_output_gathered:
            x = tensor_parallel.gather_from_sequence_parallel_region(x, group=self.tp_group)
        return (output, bias, x) if self.return_layernorm_output else (output, bias)

    def sharded_state_dict(self, prefix="", sharded_offsets=(), metadata=None):
        tensors = self.state_dict(keep_vars=True)
        return make_sharded_tensors_for_checkpoint(tensors, prefix, {"weight": 0, "bias": 0}, sharded_offsets)


class TEDotProductAttention(megatron_cpu.LatentDotProductAttention):
    def forward(self, query, key, value, attention_mask, *args, **kwargs):
        if packed := kwargs.get("packed_seq_params"):  # a vision tower's images, within which every patch sees all
            images = zip(*(own.split(packed.cu_seqlens_q.diff().tolist()) for own in (query, key, value)), strict=True)
            heads = [F.scaled_dot_product_attention(*(own.transpose(0, 1) for own in image)) for image in images]
            return torch.cat(heads, 1).transpose(0, 1).flatten(1)
        return super().forward(query, key, value, None, *args, **kwargs)  # TE too makes its own causal mask


class _WithBias:
    def __init__(self, *sizes, bias, skip_bias_add, **settings):
        super().__init__(*sizes, **settings)
        self.use_bias, self.skip_bias_add = bias, skip_bias_add
        for i in range(self.num_gemms if bias else 0):
            self.register_parameter(f"bias{i}", torch.nn.Parameter(torch.zeros(self.out_features)))

    def forward(self, x, m_splits, **_):
        biases = [getattr(self, f"bias{i}") for i in range(self.num_gemms)] if self.use_bias else None
        output, _ = super().forward(x, m_splits)
        if biases is None or self.skip_bias_add:
            return output, biases
        return output + torch.stack(biases).repeat_interleave(torch.tensor(m_splits), 0), None


class TEColumnParallelGroupedLinear(_WithBias, megatron_cpu.ColumnGroupedLinear):
    pass


class TERowParallelGroupedLinear(_WithBias, megatron_cpu.RowGroupedLinear):
    pass


STAND_INS = {name: value for name, value in globals().items() if name.startswith("TE") and value is not TESpecProvider}


def install():
    """Put them wherever megatron-core has imported TE's so far. Modules that it imports later get them from there."""
    transformer_engine.TENorm.__new__ = lambda _, *args, **kwargs: TENorm(*args, **kwargs)  # it is a field's default
    for module in [module for name, module in sys.modules.items() if name.startswith("megatron.")]:
        for name in STAND_INS.keys() & vars(module).keys():
            setattr(module, name, STAND_INS[name])
        if "is_te_min_version" in vars(module):
            module.is_te_min_version = lambda version, **_: version.startswith("1.")
    moe_layer.HAVE_TE = True  # for the projections around latent experts
    for layer_specs in (gpt_layer_specs, experimental_attention_variant_module_specs):  # 0.18 leaves it out without TE
        layer_specs.TESpecProvider = TESpecProvider
