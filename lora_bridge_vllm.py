"""The entry points of lora_bridge's plug-in for vLLM.

vLLM imports a general plug-in in each of its processes, named or not. So this lies outside the package, and imports
that only if VLLM_PLUGINS names it.
"""

import os
from typing import Any

NAME = "lora_bridge"


def extend_workers() -> None:
    """The general plug-in."""
    if NAME in os.environ.get("VLLM_PLUGINS", "").split(","):
        from lora_bridge.vllm_plugin import require_known_release

        require_known_release()
        from lora_bridge.vllm_plugin.worker import install

        install()


def endpoints() -> Any:
    """The endpoint plug-in, which vLLM loads only if it is named."""
    from lora_bridge.vllm_plugin.endpoints import Endpoints

    return Endpoints()
