"""What megatron-core needs to run with no GPU and no Transformer Engine (TE).

The stand-ins replace only TE's matrix products. They keep TE's attribute and parameter names, because
Megatron-Bridge reads those to size its adapters.
"""

import contextlib
import functools
import importlib
import logging
import warnings
from unittest.mock import MagicMock

import torch
import torch.nn.functional as F

with warnings.catch_warnings():
    warnings.simplefilter("ignore")  # one for each GPU library that is missing
    from megatron.core.models.common.embeddings.rotary_pos_embedding import RotaryEmbedding
    from megatron.core.ssm import gated_delta_net
    from megatron.core.tensor_parallel.random import CudaRNGStatesTracker
    from megatron.core.transformer import multi_latent_attention
    from megatron.core.transformer.dot_product_attention import DotProductAttention
    from megatron.core.transformer.moe import moe_utils
    from megatron.core.transformer.utils import make_sharded_tensors_for_checkpoint


def install():
    """Patch torch and megatron-core for the rest of this process. Call it on a rank, never in the test runner."""
    warnings.filterwarnings(
        "ignore", module="megatron|torch.distributed|tests.judges"
    )  # deprecations, repeated by every rank
    logging.getLogger("megatron").setLevel(logging.ERROR)
    torch.compiler.set_stance("force_eager")  # compiling Megatron's small fused functions takes minutes
    torch.cuda.current_device = lambda: torch.device("cpu")
    torch.cuda.get_rng_state = torch.get_rng_state
    for name in ("tensor", "ones", "zeros", "empty_like", "full"):
        setattr(torch, name, functools.partial(_on_cpu, getattr(torch, name)))
    torch.cuda.Stream = torch.cuda.current_stream = torch.cuda.stream = MagicMock()  # on a CPU, work is in order
    torch.cuda.synchronize = MagicMock()
    torch.Tensor.cuda = lambda self, *_, **__: self
    torch.Tensor.record_stream = lambda self, stream: None
    torch._grouped_mm = _grouped_mm  # torch's own wants rows that are multiples of 16 bytes
    CudaRNGStatesTracker.fork = lambda self, name=None: contextlib.nullcontext()  # entered even with no dropout
    multi_latent_attention.TELinear = TELinear

    if not hasattr(moe_utils, "te_general_gemm"):  # 0.16 tests this name, and defines it only with TE
        moe_utils.te_general_gemm = None
    if getattr(multi_latent_attention, "QuantizedTensor", True) is None:  # 0.21 passes it to isinstance
        multi_latent_attention.QuantizedTensor = type("QuantizedTensor", (), {})
    if hasattr(RotaryEmbedding, "_get_cached_emb"):  # 0.21 keys this cache by CUDA device
        RotaryEmbedding._get_cached_emb = lambda self, length, offset, *_, **__: self._get_emb_and_scale(length, offset)

    # Gated DeltaNet insists on flash-linear-attention, though in deterministic mode it has its own torch kernel.
    if hasattr(gated_delta_net, "__path__"):
        delta_net = importlib.import_module(f"{gated_delta_net.__name__}.common")
    else:
        delta_net = gated_delta_net
    delta_net.HAVE_FLA = True
    if getattr(delta_net, "l2norm", None) is None:
        delta_net.l2norm = lambda x: x * torch.rsqrt(x.square().sum(-1, keepdim=True) + 1e-6)


def _on_cpu(make, *args, device=None, **kwargs):
    return make(*args, device="cpu" if device == "cuda" else device, **kwargs)


def _grouped_mm(x, weights, offs):
    return torch.cat([part @ weight for part, weight in zip(x.tensor_split(offs[:-1].tolist()), weights, strict=True)])


class GroupedLinear(torch.nn.Module):
    """TE's grouped linear: one `weight{i}` for each local expert. The token dispatcher does all communication."""

    def __init__(self, num_gemms, in_features, out_features, config, groups):
        super().__init__()
        self.config, self.num_gemms = config, num_gemms
        self.in_features, self.out_features = in_features, out_features  # of this rank's slice
        self.explicit_expert_comm = groups.expt_tp.size() > 1 or groups.ep.size() > 1
        self._tp_group = groups.expt_tp
        for i in range(num_gemms):
            weight = torch.empty(out_features, in_features, dtype=config.params_dtype)
            self.register_parameter(f"weight{i}", torch.nn.Parameter(weight))

    def forward(self, x, m_splits, **_):
        return torch.cat(
            [F.linear(part, getattr(self, f"weight{i}")) for i, part in enumerate(x.split(m_splits))]
        ), None

    def sharded_state_dict(self, *_, **__):
        return {}  # only adapters are ever saved


class ColumnGroupedLinear(GroupedLinear):
    def __init__(self, num_gemms, input_size, output_size, *, config, pg_collection, **_):
        super().__init__(num_gemms, input_size, output_size // pg_collection.expt_tp.size(), config, pg_collection)


class RowGroupedLinear(GroupedLinear):
    def __init__(self, num_gemms, input_size, output_size, *, config, pg_collection, **_):
        super().__init__(num_gemms, input_size // pg_collection.expt_tp.size(), output_size, config, pg_collection)


class TELinear(torch.nn.Module):
    """`TELinear(parallel_mode="duplicated")`: every rank holds the whole weight, as MLA's down projections do."""

    parallel_mode = None

    def __init__(self, input_size, output_size, *, config, init_method, **_):
        super().__init__()
        self.config, self.in_features, self.out_features = config, input_size, output_size
        self.weight = torch.nn.Parameter(torch.empty(output_size, input_size, dtype=config.params_dtype))
        self.weight.tensor_model_parallel = False
        init_method(self.weight)

    def forward(self, x):
        return F.linear(x, self.weight), None

    def sharded_state_dict(self, prefix="", sharded_offsets=(), metadata=None):
        return make_sharded_tensors_for_checkpoint({"weight": self.weight}, prefix, None, sharded_offsets)


class LatentDotProductAttention(DotProductAttention):
    """MLA passes head sizes that only TE's attention accepts. The plain one reads most from its inputs."""

    def __init__(self, *args, k_channels=None, v_channels=None, **kwargs):
        super().__init__(*args, **kwargs)
        if v_channels:
            self.hidden_size_per_partition = v_channels * self.num_attention_heads_per_partition
