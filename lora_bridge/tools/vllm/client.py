"""vLLM's routes for adapters and for log-probabilities, and those that our plug-in adds."""

from __future__ import annotations

import math
from collections.abc import Mapping
from functools import cached_property
from http import HTTPStatus
from typing import Annotated
from urllib.parse import urlencode

import msgspec

from ...adapter.adapter import Adapter
from ...architectures.site import EMBEDDINGS
from ...common import dtypes
from ...common.arrays import dtype_of
from ...common.errors import Finding, FindingKind, ServerError
from ...common.messages import option
from ...common.versions import Version, dotted, parse_version
from ...conversion.plan import Plan
from ...servers.connection import Answer
from ...servers.server import Export, NextToken, Prompts, ServedBase, Server, share_a_folder
from ...weights.simplifying import simplified
from . import uploads
from .names import FUSED_EXPERTS_TARGET
from .predict import VllmSettings
from .support import (
    CACHES_BY_PATH,
    EMBEDDINGS_FLAG,
    HAS_EMBEDDINGS_FLAG,
    NEWEST,
    TOWER_FLAG,
    adapts_a_tower,
    serve_flags,
)

_LOAD, _UNLOAD = "/v1/load_lora_adapter", "/v1/unload_lora_adapter"
_PLUGIN = "Or install lora-bridge beside a vLLM 0.36, and start it with VLLM_PLUGINS=lora_bridge: that needs no folder."
_DATA_PARALLELISM = (
    "With data parallelism, add --api-server-count 1. From 0.36 on, vLLM cannot load while it runs a model with "
    "experts that way: start a server for each replica, and give all their URLs."
)


class _Score(msgspec.Struct):
    logprob: float | None


class _Choice(msgspec.Struct):
    index: int
    prompt_logprobs: list[dict[int, _Score] | None]


class _Completion(msgspec.Struct):
    choices: list[_Choice]


class _Chosen(msgspec.Struct):
    tokens: Annotated[list[Annotated[str, msgspec.Meta(pattern=r"^token_id:\d{1,9}$")]], msgspec.Meta(min_length=1)]
    token_logprobs: Annotated[list[float], msgspec.Meta(min_length=1)]


class _Continuation(msgspec.Struct):
    index: int
    logprobs: _Chosen


class _Continuations(msgspec.Struct):
    choices: list[_Continuation]


class _Release(msgspec.Struct):
    version: str


class VllmServer(Server):
    """`vllm serve`. It does not tell its flags, so some of them show only in what it refuses."""

    title, format, base_flag = "vLLM", "vllm", "vllm serve"

    @cached_property
    def release(self) -> Version:
        """Its own. A build from a branch may call itself 0.1, and is taken to be the newest."""
        version = parse_version(self.connection.get("/version").parse(_Release).version)
        return version if version and version >= (0, 2, 0) else NEWEST

    @property
    def export_options(self) -> Mapping[str, str]:
        """Its release."""
        return {"vllm_version": dotted(self.release)}

    @cached_property
    def _plugin(self) -> uploads.About | None:
        answer = self.connection.get(uploads.ABOUT)
        if answer.status == HTTPStatus.NOT_FOUND:
            return None
        about = answer.parse(uploads.About)
        if about.protocol != uploads.PROTOCOL:
            problem = f"the plug-in of {self} is from a release of lora-bridge that speaks another protocol"
            raise ServerError(problem, "Install the same release here and there.")
        return about

    @property
    def reads_back(self) -> bool:
        """If it has our plug-in."""
        return self._plugin is not None

    def takes_uploads(self, has_shared_folder: bool) -> bool:
        """If it has our plug-in."""
        return self._plugin is not None

    def packed(self, plan: Plan) -> Plan:
        """With a layer's experts stacked."""
        return uploads.packed(plan)

    def load(self, name: str, export: Export, previous: str | None = None) -> None:
        """The plug-in changes what a name means in one step, and only once every worker holds all of the upload."""
        if export.tensors is None:
            super().load(name, export, previous)
            return
        self._upload(uploads.LOAD, name, export)
        self._keep_receipt(name, export)

    def differences(self, name: str, export: Export, is_exact: bool) -> list[Finding]:
        """Each worker holds its slots against the export."""
        held = self._upload(uploads.READ_BACK, name, export).parse(uploads.ReadBack)
        rounding = 0 if is_exact else dtypes.tolerance([held.dtype, *map(dtype_of, (export.tensors or {}).values())])
        return uploads.findings_in([one for one in held.differences if one.error > rounding])

    def _upload(self, route: str, name: str, export: Export) -> Answer:
        if self._plugin and (rank := export.config["r"]) > self._plugin.max_lora_rank:
            advice = f"Start it with at least {serve_flags(export.adapter, rank, self.release)}."
            raise ServerError(f"this adapter has rank {rank}, and {self} stops at {self._plugin.max_lora_rank}", advice)
        answer = self.connection.upload(f"{route}?{urlencode({'name': name})}", uploads.body_of(export))
        if not answer.ok:
            raise ServerError(f"{self} did not take the adapter. It answered {answer.reason}")
        return answer

    def caches_by_name(self) -> bool:
        """Older releases do, unless that cache is off. A reset would not help: running requests fill it again."""
        if self.release >= CACHES_BY_PATH:
            return False
        return b'enable_prefix_caching="False"' not in self.connection.get("/metrics").body

    def base(self) -> ServedBase:
        """The model that it serves."""
        return ServedBase(self._base.root or self._base.id)

    def require_takes(self, adapter: Adapter) -> None:
        """Raise if it has no route for loading, or could pass over a tower, or the embedding and the head."""
        if self.connection.get(_LOAD).status == HTTPStatus.NOT_FOUND:  # where the route exists, it refuses the method
            raise ServerError(
                f"{self} loads no adapter while it runs",
                "Start it with --enable-lora, and with VLLM_ALLOW_RUNTIME_LORA_UPDATING=1 in its environment.",
                _DATA_PARALLELISM,
            )
        if adapts_a_tower(adapter) and adapts_a_tower(simplified(adapter, kinds=())):  # an untrained one is dropped
            raise ServerError(
                f"{self} silently drops the adapter of a tower unless it has {TOWER_FLAG}, and does not tell if it has",
                f"Convert the adapter and start a server with it, or pass {option('exclude')} for the tower.",
            )
        # With LoRA on the head it scores no prompt, and nothing else shows whether it has that.
        needs_flag = self.release >= HAS_EMBEDDINGS_FLAG and any(site.role in EMBEDDINGS for site in adapter.pieces)
        if needs_flag and self._complete([[0, 0]], None).ok:
            raise ServerError(
                f"{self} would silently drop the adapter of the embedding and the head",
                f"Start it with {EMBEDDINGS_FLAG}, or pass {option('exclude')} for them and lose what they learnt.",
            )

    def _not_loaded(self, export: Export, answer: Answer, *advice: str) -> Finding:
        if answer.status == HTTPStatus.NOT_FOUND:
            return Finding(
                f"{self} cannot see {export.path}",
                (f"To mend that, {share_a_folder()}.", _PLUGIN),
                kind=FindingKind.SERVER,
            )
        flags = serve_flags(export.adapter, VllmSettings(export.config).highest_rank, self.release)
        causes = (
            f"This adapter needs a server with its own base, started with at least {flags}.",
            f"If it may not read the folder, {share_a_folder()}.",
        )
        return Finding(
            f"{self} did not load {export.path}. It answered {answer.reason}",
            (*causes, *advice),
            kind=FindingKind.SERVER,
        )

    def unload(self, name: str) -> None:
        """Forget an adapter, if it has one of this name."""
        answer = self.connection.post(_UNLOAD, {"lora_name": name})
        if answer.status not in (HTTPStatus.OK, HTTPStatus.NOT_FOUND):
            raise ServerError(f"{self} did not unload {name}. It answered {answer.reason}")

    def log_probabilities(self, prompts: Prompts, name: str | None) -> list[list[float]]:
        """Of each token of each prompt but its first, with this adapter or with none."""
        answer = self._complete(prompts, name)
        if not answer.ok:
            raise self._not_scored(answer, f"It gives none if it was started with {EMBEDDINGS_FLAG}.")
        tables = {choice.index: choice.prompt_logprobs for choice in answer.parse(_Completion).choices}
        return [
            [_score_of(token, table) for token, table in zip(prompt, tables.get(index, ()), strict=False)][1:]
            for index, prompt in enumerate(prompts)
        ]

    def next_tokens(self, prompts: Prompts, name: str | None) -> list[NextToken]:
        """One for each prompt, through the prefix cache."""
        request = {"model": name or self._base.id, "prompt": prompts, "max_tokens": 1, "temperature": 0, "logprobs": 0}
        answer = self.connection.post("/v1/completions", request | {"return_tokens_as_token_ids": True})
        if not answer.ok:
            raise self._not_scored(answer)
        choices = sorted(answer.parse(_Continuations).choices, key=lambda choice: choice.index)
        return [NextToken(int(c.logprobs.tokens[0].partition(":")[2]), c.logprobs.token_logprobs[0]) for c in choices]

    def _load(self, name: str, folder: str, like: Export) -> Answer:
        """Never in place: workers cache weights by a number, and an old request could then bring its own back."""
        is_fused = FUSED_EXPERTS_TARGET in like.config["target_modules"]  # for --enable-mixed-moe-lora-format
        return self.connection.post(_LOAD, {"lora_name": name, "lora_path": folder, "is_3d_lora_weight": is_fused})

    def _complete(self, prompts: Prompts, name: str | None) -> Answer:
        request = {"model": name or self._base.id, "prompt": prompts, "max_tokens": 1, "prompt_logprobs": 0}
        return self.connection.post("/v1/completions", request)


def _score_of(token: int, table: dict[int, _Score] | None) -> float:
    score = (table or {}).get(token)
    return math.nan if score is None or score.logprob is None else score.logprob
