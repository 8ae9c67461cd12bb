"""Makes one set of inputs: python -m benchmarks.prepare SET FOLDER. A child's peak memory starts at its parent's."""

import sys
from pathlib import Path

import lora_bridge
from benchmarks import synthetic
from lora_bridge.architectures.site import Role
from tests.support import case

WIDE_LLAMA = {
    "model_type": "llama",
    "architectures": ["LlamaForCausalLM"],
    "dtype": "bfloat16",
    "vocab_size": 8000,
    "hidden_size": 4096,
    "intermediate_size": 4096,
    "num_attention_heads": 32,
    "num_hidden_layers": 1,
}

which, folder = sys.argv[1], Path(sys.argv[2])
base = folder / "base"
if which == "yardstick":
    spec = synthetic.model(base)
    synthetic.fused_adapter(folder / "fused", spec, base)
    synthetic.fused_adapter(folder / "with attention", spec, base, synthetic.EXPERTS + synthetic.ATTENTION)
    lora_bridge.convert(folder / "fused", folder / "per expert", to="megatron")
    lora_bridge.convert(folder / "fused", folder / "art", to="art")
    lora_bridge.convert(folder / "with attention", folder / "shards", to="art", tp=2, ep=8)
    lora_bridge.convert(folder / "fused", folder / "bridge", to="megatron-bridge", bridge_version="0.8")
elif which == "fused":
    synthetic.fused_adapter(folder / "fused", synthetic.model(base), base)
elif which in ("dense pair", "sparse pair"):
    for name, step in (("base", 0), ("tuned", 0.05)):
        if which == "dense pair":
            synthetic.described(folder / name, WIDE_LLAMA)
        else:
            synthetic.model(folder / name, num_hidden_layers=5)
        synthetic.base_weights(folder / name, step)
elif which == "small":
    case("qwen3_moe-all").copy(folder / "fused")
elif which == "merge":
    spec = synthetic.model(base, num_hidden_layers=5)
    synthetic.base_weights(base)
    synthetic.fused_adapter(folder / "fused", spec, base)
    synthetic.fused_adapter(folder / "attention", spec, base, synthetic.ATTENTION)
else:
    spec = synthetic.model(base, num_hidden_layers=4, hidden_size=4096, vocab_size=250_000, num_experts=8)
    synthetic.base_weights(base)
    synthetic.fused_adapter(folder / "dora", spec, base, (*synthetic.ATTENTION, Role.HEAD), use_dora=True)
    synthetic.fused_adapter(folder / "embedding", spec, base, synthetic.ATTENTION, modules_to_save=["embed_tokens"])
