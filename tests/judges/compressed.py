"""compressed-tensors as the writer and the decoder of quantised bases."""

import json

from compressed_tensors.compressors import BaseCompressor
from compressed_tensors.quantization import preset_name_to_scheme
from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

from tests.support import without

# preset: the format, and the error of a new rounding as a share of the weights' norm
PRESETS = {
    "W4A16": ("pack-quantized", 0.15),
    "W8A16": ("pack-quantized", 0.01),
    "NVFP4A16": ("nvfp4-pack-quantized", 0.12),
    "MXFP4A16": ("mxfp4-pack-quantized", 0.15),
    "FP8_DYNAMIC": ("float-quantized", 0.04),
    "FP8_BLOCK": ("float-quantized", 0.04),
}


class Compressed:
    """compressed-tensors' own code for one of its presets."""

    def __init__(self, preset, group_size=None):
        self.scheme, (self.format, self.error) = preset_name_to_scheme(preset, ["Linear"]), PRESETS[preset]
        self.scheme.weights.group_size = group_size or self.scheme.weights.group_size
        self.compressor = BaseCompressor.get_value_from_registry(self.format)
        groups = {"group_0": json.loads(self.scheme.model_dump_json())}
        self.config = {"quant_method": "compressed-tensors", "format": self.format, "config_groups": groups}

    def compress(self, tensors):
        found, arguments = dict(tensors), self.scheme.weights
        for key in (key for key in tensors if key.endswith("_proj.weight")):
            weight, state = found.pop(key), {}
            rows, columns = arguments.block_structure or (1, arguments.group_size or weight.shape[1])
            groups = weight.unflatten(0, (-1, rows)).unflatten(2, (-1, columns))
            if "nvfp4" in self.format:
                state["weight_global_scale"] = generate_gparam(weight.min(), weight.max())
            ends = groups.amin((1, 3)), groups.amax((1, 3))
            state["weight_scale"], _ = calculate_qparams(*ends, arguments, state.get("weight_global_scale"))
            packed = self.compressor.compress(state | {"weight": weight}, self.scheme)
            found |= {key.removesuffix("weight") + name: value.contiguous() for name, value in packed.items()}
        return found

    def decompress(self, tensors):
        found = without(tensors, "_proj.weight")
        for module in {key.rpartition(".")[0] for key in tensors if key.endswith("_proj.weight_scale")}:
            state = {key.rpartition(".")[2]: value for key, value in tensors.items() if key.startswith(f"{module}.")}
            found[f"{module}.weight"] = self.compressor.decompress(state, self.scheme)["weight"].float()
        return found
