"""The routes that the plug-in adds to vLLM's API server, and the adapters of its --lora-modules."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from http import HTTPStatus
from typing import Any

import msgspec
from fastapi import FastAPI, Request, Response
from starlette.requests import ClientDisconnect
from vllm import envs

from ..common.errors import LoraBridgeError, UsageError, explain_os_errors
from ..common.notes import log_notes
from ..common.versions import dotted
from ..conversion.options import ReadOptions, WriteOptions
from ..operations.convert import convert_in_memory
from ..servers.receipts import Receipts
from ..servers.server import Export
from ..servers.versions import new_version, source_of, step_of
from ..sources.opening import open_one
from ..tools.vllm import uploads
from ..tools.vllm.support import NEWEST
from .uploads import TooLarge, Uploads


class Endpoints:
    """What vLLM asks of an endpoint plug-in."""

    name, required_tasks = "lora_bridge", None

    def __init__(self) -> None:
        self._modules: list[Any] = []
        self._uploads: Uploads

    def attach_router(self, app: FastAPI) -> None:
        """vLLM calls this before it reads --lora-modules, which we take over. Its key guards all that is under /v1."""
        args = app.state.args
        if not getattr(args, "enable_lora", False):
            return
        self._modules, args.lora_modules = args.lora_modules or [], None
        if envs.VLLM_ALLOW_RUNTIME_LORA_UPDATING:
            app.add_api_route(uploads.ABOUT, self._about, methods=["GET"])
            app.add_api_route(uploads.LOAD, self._load, methods=["POST"])
            app.add_api_route(uploads.READ_BACK, self._read_back, methods=["POST"])

    async def init_state(self, engine_client: Any, state: Any, args: Any) -> None:
        """Load the adapters of --lora-modules. The server does not start unless it applies all of each."""
        if engine_client is None or not args.enable_lora:
            return
        self._uploads = Uploads(engine_client, state.openai_serving_models)
        for module in self._modules:
            try:
                body = uploads.body_of(await asyncio.to_thread(self._export, module.path))
                await self._uploads.load(module.name, body.size, _one_by_one(body.chunks), is_ours=True)
            except LoraBridgeError as error:
                advice = "If it needs an option, convert it for vLLM with that, and serve the result."
                raise SystemExit(
                    f"lora_bridge cannot serve {module.path} as {module.name}: {error}\n{advice}"
                ) from None

    @explain_os_errors
    def _export(self, source: str) -> Export:
        adapter, options = (
            open_one(source, ReadOptions(model=self._uploads.base)),
            WriteOptions(vllm_version=dotted(NEWEST)),
        )
        done = convert_in_memory(adapter, "vllm", options, views=True, repack=uploads.packed)
        log_notes(note for note in done.notes if note not in adapter.notes)
        path = Receipts("").path_of(new_version(step_of(adapter)), source_of(adapter)) / "vllm"
        return Export(path, done.config, adapter, done.tensors)

    async def _about(self) -> Response:
        async def about() -> uploads.About:
            most_bytes = await asyncio.to_thread(
                lambda: self._uploads.most_bytes
            )  # deriving the model may take seconds
            return uploads.About(uploads.PROTOCOL, self._uploads.max_rank, most_bytes)

        return await _answer(about)

    async def _load(self, name: str, request: Request) -> Response:
        return await _answer(lambda: self._uploads.load(name, _size_of(request), request.stream()))

    async def _read_back(self, name: str, request: Request) -> Response:
        return await _answer(lambda: self._uploads.read_back(name, _size_of(request), request.stream()))


async def _one_by_one(chunks: Any) -> AsyncIterator[bytes]:
    for chunk in chunks:
        yield chunk


def _size_of(request: Request) -> int:
    if not (size := request.headers.get("Content-Length", "")).isdecimal():
        raise UsageError("an upload must state its Content-Length")
    return int(size)


async def _answer(work: Callable[[], Awaitable[object]]) -> Response:
    try:
        status, content = HTTPStatus.OK, await work()
    except (LoraBridgeError, ClientDisconnect) as error:
        status = HTTPStatus.REQUEST_ENTITY_TOO_LARGE if isinstance(error, TooLarge) else HTTPStatus.BAD_REQUEST
        content = {"error": {"message": str(error)}}
    return Response(msgspec.json.encode(content), status, media_type="application/json")
