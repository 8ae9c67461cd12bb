"""What runs inside vLLM if VLLM_PLUGINS names lora_bridge. `tools/vllm/uploads.py` has what goes over the wire."""

from ..common.messages import as_flag
from ..common.versions import dotted, parse_version
from ..tools.vllm.support import NEWEST, is_judged


def require_known_release() -> None:
    """End the process unless this is the release whose private interfaces the plug-in was written for."""
    import vllm

    if not is_judged(parse_version(vllm.__version__) or (0, 0, 0)):
        raise SystemExit(
            f"The lora_bridge plug-in fits vLLM {dotted(NEWEST[:2])}, and this is {vllm.__version__}. "
            "Take it out of VLLM_PLUGINS: `lora-bridge push` then goes through a shared folder, and "
            f"--lora-modules needs the output of `lora-bridge convert {as_flag('to', 'vllm')}`."
        )
