"""Megatron's Mamba mixer without mamba_ssm: transformers' torch code does the scan and the gated norm.

Neither sees a LoRA weight, or a row order. The mixer splits its projection before it calls them.
"""

from tests.judges import megatron_cpu  # noqa: F401

# isort: split
from megatron.core.ssm import mamba_mixer
from transformers.models.nemotron_h import modeling_nemotron_h


class GatedNorm(modeling_nemotron_h.NemotronHRMSNormGated):
    def __init__(self, size, eps, group_size, **_):
        super().__init__(size, group_size=group_size, eps=eps)


def install():
    mamba_mixer.HAVE_MAMBA_SSM = True
    mamba_mixer.ExtendedRMSNorm = GatedNorm
    mamba_mixer.mamba_chunk_scan_combined = modeling_nemotron_h.mamba2_chunk_scan
