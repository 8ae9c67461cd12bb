"""Clients of running servers, and the folder through which adapters reach them."""

from ..errors import LoraBridgeError
from .connection import Connection
from .server import Server, list_models
from .sglang import SglangServer
from .vllm import VllmServer

# By the owner that each gives its models.
_SERVERS: dict[str, type[Server]] = {"vllm": VllmServer, "sglang": SglangServer}


def connect(connection: Connection) -> Server:
    """The client for whichever server answers there."""
    models = list_models(connection)
    if models[0].owned_by not in _SERVERS:
        raise LoraBridgeError(
            f"{connection.url} is neither vLLM nor SGLang: it says that its models are {models[0].owned_by!r}'s",
            "If it is a router or a gateway, give the URL of each server behind it.",
        )
    return _SERVERS[models[0].owned_by](connection, models)
