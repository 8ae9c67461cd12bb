"""In vLLM's API server: passing an upload on to the workers, serving it under a name, and freeing it."""

from __future__ import annotations

import asyncio
import gc
import logging
import secrets
import weakref
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from functools import cached_property, partial
from math import prod
from typing import Any

import msgspec
from vllm.lora.request import LoRARequest

from ..architectures.site import Role
from ..architectures.spec import ModelSpec
from ..common import dtypes
from ..common.errors import FileError, LimitError, LoraBridgeError, ServerError
from ..conversion.base_model import find_base
from ..servers.server import require_name
from ..servers.versions import UPLOADED
from ..storage.safetensors import Header
from ..tools.vllm import uploads
from ..tools.vllm.names import modules_of, served_name
from .worker import METHOD, ExpertForm

_CHUNK_BYTES = 2**25  # each goes to the workers between two of the engine's steps
_MOST_LINGERING = 2  # versions that have no name any more

# Every request in flight refers to its adapter's LoRARequest, so the end of that object is the time to free an upload.
_WatchedRequest = msgspec.defstruct("WatchedLoRARequest", [], bases=(LoRARequest,), weakref=True)


class TooLarge(LimitError):
    """The upload is larger than any adapter that the server could hold."""


class Uploads:
    """Those of one server. `models` is vLLM's table of what requests may name."""

    def __init__(self, engine: Any, models: Any) -> None:
        self._engine, self._models = engine, models
        self.max_rank: int = engine.vllm_config.lora_config.max_lora_rank
        self.base: str = engine.model_config.model
        self._held: set[str] = set()
        self._freeing: set[asyncio.Task[None]] = set()

    @cached_property
    def spec(self) -> ModelSpec:
        """That of the served model."""
        return find_base(self.base).spec

    @cached_property
    def most_bytes(self) -> int:
        """The size of an adapter on every module, at the server's highest rank and in the widest dtype."""
        elements = sum(map(prod, uploads.shapes_for(self.spec, self.max_rank).values()))
        return uploads.HEADER_BYTES + elements * dtypes.BYTES["float64"]

    async def load(self, name: str, size: int, chunks: AsyncIterator[bytes], is_ours: bool = False) -> None:
        """Serve it under the name, once every worker holds all of it. Until then, the name means what it did."""
        require_name(name)
        if self._models.is_base_model(name):
            raise ServerError(f"the server calls its base {name}", "Give the adapter another name.")
        number = self._models.lora_id_counter.inc(1)  # never an earlier one, which a request in flight may still have
        async with self._on_workers(size, chunks, is_ours, number) as path:
            request = _WatchedRequest(name, number, path)
            if differences := (await self._read_back(path, request)).differences:
                raise LoraBridgeError(uploads.findings_in(differences))
            await self._engine.add_lora(request)
            self._held.add(path)
        loop = asyncio.get_running_loop()
        weakref.finalize(request, _unless_closed, loop, partial(self._free_soon, path, number))
        self._models.lora_requests.pop(name, None)
        self._models.lora_requests[name] = request
        if len(self._held - {one.lora_path for one in self._models.lora_requests.values()}) > _MOST_LINGERING:
            gc.collect()  # an ended request may be in a cycle

    async def read_back(self, name: str, size: int, chunks: AsyncIterator[bytes]) -> uploads.ReadBack:
        """How the slots of the adapter of this name differ from the upload."""
        if (request := self._models.lora_requests.get(name)) is None:
            raise ServerError(f"the server has no adapter called {name}")
        async with self._on_workers(size, chunks, False, None) as path:
            return await self._read_back(path, request)

    @asynccontextmanager
    async def _on_workers(
        self, size: int, chunks: AsyncIterator[bytes], is_ours: bool, number: int | None
    ) -> AsyncIterator[str]:
        """Check its header, and hand its bytes on as they come. They are freed unless the block holds them."""
        if size > self.most_bytes:
            raise TooLarge(f"the upload has {size:,} bytes, and this server takes at most {self.most_bytes:,}")
        waiting = bytearray()

        async def wait_for(length: int) -> None:
            while len(waiting) < length:
                if (chunk := await anext(chunks, None)) is None:
                    raise FileError("the upload is truncated", "Send it again.")
                waiting.extend(chunk)

        await wait_for(8)
        if (length := int.from_bytes(waiting[:8], "little")) > uploads.HEADER_BYTES:
            raise FileError(f"the upload is no safetensors with a header of up to {uploads.HEADER_BYTES:,} bytes")
        await wait_for(8 + length)
        header = Header("the upload", size, lambda offset, length: waiting[offset : offset + length])
        manifest = uploads.manifest_of(header)
        if manifest.rank > self.max_rank:
            problem = f"the adapter has rank {manifest.rank}, and the server stops at {self.max_rank}"
            raise ServerError(problem, "Start it with a higher --max-lora-rank.")
        if not is_ours:
            uploads.require_fits(header, manifest, self.spec)
        path = f"{UPLOADED}{manifest.source}/{manifest.version}/{secrets.token_hex(8)}"  # it keys the prefix cache
        try:
            await self._call("begin", path, size, self._expert_form)
            offset = 0
            while offset < size:
                await wait_for(min(_CHUNK_BYTES, size - offset))
                await self._call("write", path, offset, bytes(waiting))
                offset += len(waiting)
                waiting.clear()
            yield path
        finally:
            if path not in self._held:
                self._free_soon(path, number)

    @cached_property
    def _expert_form(self) -> ExpertForm:
        leaves, is_interleaved = dict[Role, list[str]](), False
        for site in (site for site in self.spec.sites if site.experts):
            modules = modules_of(self.spec, site)
            leaves[site.role] = [served_name(self.spec, site, leaf).rpartition(".")[2] for leaf in modules]
            is_interleaved |= any(layout.repeats > 1 for layout in modules.values())
        return ExpertForm(leaves.get(Role.EXPERTS_IN, []), leaves.get(Role.EXPERTS_OUT, [""])[0], is_interleaved)

    async def _read_back(self, path: str, request: Any) -> uploads.ReadBack:
        answers = await self._call("read_back", path, msgspec.msgpack.encode(request))
        by_worker = [msgspec.json.decode(answer, type=uploads.ReadBack) for answer in answers]
        nowhere = set.intersection(*({d.module for d in one.differences if d.kind == "unplaced"} for one in by_worker))
        found = [d for one in by_worker for d in one.differences if d.kind != "unplaced" or d.module in nowhere]
        return uploads.ReadBack(found, by_worker[0].dtype)

    async def _call(self, function: str, *arguments: Any) -> list[Any]:
        answers = await self._engine.collective_rpc(METHOD, args=(function, *arguments))
        if errors := [error for _, error in answers if error]:
            raise ServerError(f"a worker refused the adapter: {errors[0]}")
        return [result for result, _ in answers]

    def _free_soon(self, path: str, number: int | None) -> None:
        async def free() -> None:
            try:
                await self._call("free", path, number)
            except Exception as error:  # nobody awaits this
                logging.getLogger("lora_bridge").warning("could not free %s: %s", path, error)

        self._held.discard(path)
        task = asyncio.create_task(free())
        self._freeing.add(task)
        task.add_done_callback(self._freeing.discard)


def _unless_closed(loop: asyncio.AbstractEventLoop, call: Callable[[], None]) -> None:
    """An object may end on any thread, and after the server has."""
    if not loop.is_closed():
        loop.call_soon_threadsafe(call)
