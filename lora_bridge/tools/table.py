"""Every tool. The commands, the functions and their help know those that are in this table, and no others."""

from typing import Literal

from ..common.errors import ServerError
from ..conversion.options import ConfigLike
from ..megatron.live.lora_modules import LiveLora
from ..servers.connection import Connection
from ..servers.server import Server, list_models
from . import art, bridge, gguf, miles, mistral, mlx, nemo, peft, sglang, shards, skyrl, swift, trainer, verl, vllm
from .peft import READER
from .tool import Format, MemoryReader, Reader, Tool

# Where two trainers' readers would take one folder, the first has it: SkyRL's export is far smaller than the rank
# files that it saves as verl does, and Trainer's shards have keys like ms-swift's.
TOOLS: dict[str, Tool] = {
    "peft": peft.TOOL,
    "megatron": shards.TOOL,
    "art": art.TOOL,
    "megatron-bridge": bridge.TOOL,
    "skyrl": skyrl.TOOL,
    "verl": verl.TOOL,
    "trainer": trainer.TOOL,
    "miles": miles.TOOL,
    "nemo": nemo.TOOL,
    "swift": swift.TOOL,
    "mistral": mistral.TOOL,
    "vllm": vllm.TOOL,
    "sglang": sglang.TOOL,
    "gguf": gguf.TOOL,
    "mlx": mlx.TOOL,
}

# For type checkers, which cannot read the table. A test holds these against it.
FormatName = Literal["peft", "megatron", "art", "megatron-bridge", "verl", "vllm", "sglang", "gguf", "mlx"]
ConsumerName = Literal["peft", "art", "megatron-bridge", "verl", "vllm", "sglang"]


def formats() -> dict[str, Format]:
    """Those that can be written, by their tools' names."""
    return {name: tool.format for name, tool in TOOLS.items() if tool.format}


def consumers() -> list[str]:
    """The formats whose consumer's verdict we can predict."""
    return [name for name, format in formats().items() if format.predict]


def format_readers() -> list[Reader]:
    """Those of the formats that have files of their own."""
    return [tool.reader for tool in TOOLS.values() if tool.reader]


def default_reader() -> Reader:
    """For a file that no format claims."""
    return READER


def run_readers() -> list[Reader]:
    """Those of all trainers."""
    return [reader for tool in TOOLS.values() for reader in tool.runs]


def memory_reader(source: object, config: ConfigLike | None) -> MemoryReader | None:
    """That of the tool whose object or config this is."""
    readers = (tool.in_memory for tool in TOOLS.values())
    return next((reader for reader in readers if reader and reader.claims(source, config)), None)


def live_loras() -> list[LiveLora]:
    """Each trainer's kind of LoRA module."""
    return [tool.live for tool in TOOLS.values() if tool.live]


def connect(connection: Connection) -> Server:
    """The client for whichever server answers there."""
    models, clients = list_models(connection), {name: tool.client for name, tool in TOOLS.items() if tool.client}
    if models[0].owned_by not in clients:
        known = " nor ".join(client.title for client in clients.values())
        raise ServerError(
            f"{connection.url} is neither {known}: it says that its models are {models[0].owned_by!r}'s",
            "If it is a router or a gateway, give the URL of each server behind it.",
        )
    return clients[models[0].owned_by](connection, models)
