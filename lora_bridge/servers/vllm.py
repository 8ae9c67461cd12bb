"""vLLM's routes for adapters and for log-probabilities."""

from __future__ import annotations

import math
from http import HTTPStatus

import msgspec

from ..adapter import Adapter
from ..common.spelling import option
from ..errors import LoraBridgeError
from ..formats.vllm.settings import VllmSettings
from ..formats.vllm.support import serve_flags
from ..formats.vllm.towers import TOWER_FLAG, adapts_a_tower
from ..models.site import EMBEDDINGS
from ..weights.simplifying import simplified
from .connection import Answer
from .server import Export, Prompts, ServedBase, Server, share_a_folder

_LOAD, _UNLOAD = "/v1/load_lora_adapter", "/v1/unload_lora_adapter"
_EMBEDDINGS_FLAG = "--enable-lora-embedding-modules"


class _Score(msgspec.Struct):
    logprob: float | None


class _Choice(msgspec.Struct):
    index: int
    prompt_logprobs: list[dict[int, _Score] | None]


class _Completion(msgspec.Struct):
    choices: list[_Choice]


class Vllm(Server):
    """`vllm serve`. It does not tell its flags, so some of them show only in what it refuses."""

    title, format, base_flag = "vLLM", "vllm", "vllm serve"

    def base(self) -> ServedBase:
        """The model that it serves."""
        return ServedBase(self._base.root or self._base.id)

    def require_takes(self, adapter: Adapter) -> None:
        """Raise if it has no route for loading, or could pass over a tower, or the embedding and the head."""
        if self.connection.get(_LOAD).status == HTTPStatus.NOT_FOUND:  # where the route exists, it refuses the method
            raise LoraBridgeError(
                f"{self} loads no adapter while it runs",
                "Start it with --enable-lora, and with VLLM_ALLOW_RUNTIME_LORA_UPDATING=1 in its environment.",
            )
        if adapts_a_tower(adapter) and adapts_a_tower(simplified(adapter, kinds=())):  # an untrained one is dropped
            raise LoraBridgeError(
                f"{self} silently drops the adapter of a tower unless it has {TOWER_FLAG}, and does not tell if it has",
                f"Convert the adapter and start a server with it, or pass {option('exclude')} for the tower.",
            )
        # With LoRA on the head it scores no prompt, and nothing else shows whether it has that.
        if any(site.role in EMBEDDINGS for site in adapter.pieces) and self._complete([[0, 0]], None).ok:
            raise LoraBridgeError(
                f"{self} would silently drop the adapter of the embedding and the head",
                f"Start it with {_EMBEDDINGS_FLAG}, or pass {option('exclude')} for them and lose what they learnt.",
            )

    def load(self, name: str, export: Export, previous: str | None = None) -> None:
        """It replaces an adapter in place, with no moment at which the name is unknown."""
        answer = self._load(name, str(export.folder))
        if answer.ok:
            return
        if answer.status == HTTPStatus.NOT_FOUND:
            raise LoraBridgeError(f"{self} cannot see {export.folder}", f"To mend that, {share_a_folder()}.")
        flags = serve_flags(export.adapter, VllmSettings(export.config).highest_rank)
        advice = f"This adapter needs a server with its own base, started with at least {flags}."
        findings = [self._not_loaded(export, answer, advice, f"If it may not read the folder, {share_a_folder()}.")]
        # It drops the old adapter before it finds that a shape does not fit, and then serves a part of the new.
        if previous and not (restored := self._load(name, previous)).ok:
            findings.append(self._not_restored(previous, restored))
        raise LoraBridgeError(findings)

    def unload(self, name: str) -> None:
        """Forget an adapter, if it has one of this name."""
        answer = self.connection.post(_UNLOAD, {"lora_name": name})
        if answer.status not in (HTTPStatus.OK, HTTPStatus.NOT_FOUND):
            raise LoraBridgeError(f"{self} did not unload {name}. It answered {answer.reason}")

    def log_probabilities(self, prompts: Prompts, name: str | None) -> list[list[float]]:
        """Of each token of each prompt but its first, with this adapter or with none."""
        answer = self._complete(prompts, name)
        if not answer.ok:
            raise self._not_scored(answer, f"It gives none if it was started with {_EMBEDDINGS_FLAG}.")
        tables = {choice.index: choice.prompt_logprobs for choice in answer.parse(_Completion).choices}
        return [
            [_score_of(token, table) for token, table in zip(prompt, tables.get(index, ()), strict=False)][1:]
            for index, prompt in enumerate(prompts)
        ]

    def _load(self, name: str, folder: str) -> Answer:
        return self.connection.post(_LOAD, {"lora_name": name, "lora_path": folder, "load_inplace": True})

    def _complete(self, prompts: Prompts, name: str | None) -> Answer:
        request = {"model": name or self._base.id, "prompt": prompts, "max_tokens": 1, "prompt_logprobs": 0}
        return self.connection.post("/v1/completions", request)


def _score_of(token: int, table: dict[int, _Score] | None) -> float:
    score = (table or {}).get(token)
    return math.nan if score is None or score.logprob is None else score.logprob
