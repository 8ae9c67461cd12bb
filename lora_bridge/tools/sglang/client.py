"""SGLang's routes for adapters, log-probabilities and base weights."""

from __future__ import annotations

import math
from collections.abc import Mapping
from concurrent.futures import wait
from functools import cached_property, partial
from typing import Annotated, Any

import msgspec

from ...adapter.adapter import Adapter
from ...architectures.site import Role
from ...common.errors import Finding, FindingKind, ServerError
from ...common.lazy import torch
from ...common.messages import operation, option, shell_line
from ...conversion.plan import Plan
from ...pairs.names import factor_keys
from ...pairs.outputs import once_if_shared, with_stacked_experts
from ...servers.connection import Answer
from ...servers.server import Export, NextToken, Prompts, ServedBase, Server, share_a_folder
from ...storage.tasks import started
from .support import NO_FUSION_FLAG, modules_of, needs_unfused_shared_expert, targets_named
from .uploads import body_of

_FROM_TENSORS = "__tensor__"  # the path that it gives every upload
_SHARED_OUTER_FLAG = "--experts-shared-outer-loras"
_SWAPS = 10
_POLL_SECONDS = 0.002


class _Flags(msgspec.Struct):
    """Those that it was started with. The rank and the targets are None if it took them from its first adapters."""

    enable_lora: bool | None
    max_lora_rank: int | None = None
    lora_target_modules: list[str] | None = None
    disable_shared_experts_fusion: bool = False
    experts_shared_outer_loras: bool | None = None
    max_host_loras: int | None = None
    tp_size: int = 1
    pp_size: int = 1
    dp_size: int = 1
    attn_dp_size: int = 1
    tokenizer_worker_num: int = 1
    chat_template: str | None = None
    tokenizer_path: str | None = None


class _ModelInfo(msgspec.Struct):
    model_path: str
    model_type: str | None = None


class _Scores(msgspec.Struct):
    input_token_logprobs: list[tuple[float | None, int, str | None]]


class _Generation(msgspec.Struct):
    meta_info: _Scores


class _Chosen(msgspec.Struct):
    output_token_logprobs: Annotated[list[tuple[float, int, str | None]], msgspec.Meta(min_length=1)]


class _Continuation(msgspec.Struct):
    meta_info: _Chosen


class SglangServer(Server):
    """SGLang's HTTP server."""

    title, format, base_flag = "SGLang", "sglang", "--model-path"

    @cached_property
    def _flags(self) -> _Flags:
        return self.connection.get("/server_info").parse(_Flags)

    def base(self) -> ServedBase:
        """The model that it serves."""
        info = self.connection.get("/model_info").parse(_ModelInfo)
        return ServedBase(info.model_path, info.model_type)

    def require_takes(self, adapter: Adapter) -> None:
        """Raise if it has replicas. What its other flags must be depends on the export."""
        if self._flags.dp_size != 1:
            raise ServerError(
                f"{self} has {self._flags.dp_size} replicas, and so loads no adapter while it runs",
                "Start a server for each, with --dp-size 1, and give all their URLs.",
            )
        if self._flags.tokenizer_worker_num != 1:
            raise ServerError(
                f"{self} has {self._flags.tokenizer_worker_num} tokenizer workers, and a load reaches only one of them",
                "Start it with --tokenizer-worker-num 1.",
            )

    def adapters(self) -> dict[str, str]:
        """An upload has the path on its receipt, if it is one of ours."""
        return {
            name: (path == _FROM_TENSORS and self.receipts.path_under(name)) or path
            for name, path in super().adapters().items()
        }

    def takes_uploads(self, has_shared_folder: bool) -> bool:
        """Only from a folder can it load an adapter again, be it for a request during a swap or after an eviction."""
        return not has_shared_folder and self._flags.max_host_loras is None

    def packed(self, plan: Plan) -> Plan:
        """With a layer's experts stacked."""
        return with_stacked_experts(plan, lambda slot: plan.adapter.spec.names.name(slot.site, slot.leaf))

    def chat_template(self) -> str | None:
        """What it was started with."""
        return self._flags.chat_template or self._flags.tokenizer_path

    def _not_loaded(self, export: Export, answer: Answer, *advice: str) -> Finding:
        causes = [f"If it cannot see the folder, {share_a_folder()}."] if export.tensors is None else []
        if not (self._flags.max_lora_rank and self._flags.lora_target_modules):
            causes.append(f"This adapter needs a server that was started with at least {_flags_for(export.config)}.")
        return Finding(
            f"{self} did not load {export.path}. It answered {answer.reason}",
            (*causes, *advice),
            kind=FindingKind.SERVER,
        )

    def _advice_after_swap(self, name: str) -> list[str]:
        is_back = name in self.adapters()
        return ["Requests kept bringing the old adapter back: hold them for a moment, and push again."] * is_back

    def unload(self, name: str) -> None:
        """Forget an adapter, if it has one of this name. That waits for the requests that use it."""
        answer = self._unload(name)
        if not answer.ok and name in self.adapters():
            raise ServerError(f"{self} did not unload {name}. It answered {answer.reason}")

    def log_probabilities(self, prompts: Prompts, name: str | None) -> list[list[float]]:
        """Of each token of each prompt but its first, with this adapter or with none."""
        request = {"input_ids": prompts, "lora_path": name, "return_logprob": True, "logprob_start_len": 0}
        answer = self.connection.post("/generate", request | {"sampling_params": {"max_new_tokens": 0}})
        if not answer.ok:
            raise self._not_scored(answer)
        return [
            [math.nan if score is None else score for score, _, _ in generation.meta_info.input_token_logprobs[1:]]
            for generation in answer.parse(list[_Generation])
        ]

    def next_tokens(self, prompts: Prompts, name: str | None) -> list[NextToken]:
        """One for each prompt, through the prefix cache."""
        request = {"input_ids": prompts, "lora_path": name, "return_logprob": True}
        answer = self.connection.post(
            "/generate", request | {"sampling_params": {"max_new_tokens": 1, "temperature": 0}}
        )
        if not answer.ok:
            raise self._not_scored(answer)
        chosen = (continuation.meta_info.output_token_logprobs[0] for continuation in answer.parse(list[_Continuation]))
        return [NextToken(token, score) for score, token, _ in chosen]

    def require_takes_weights(self) -> None:
        """LoRA's wrappers rename the experts' weights, and some model classes then skip them without an error."""
        if self._flags.enable_lora:
            advice = f"Start it without --enable-lora, or load the adapter itself with {operation('push')}."
            raise ServerError(f"{self} runs with LoRA, and could silently drop merged weights", advice)

    def begin_weight_update(self) -> None:
        """Make its weights loadable."""
        self._update("/begin_weight_update", {})

    def receive_weights(self, request: Mapping[str, Any]) -> None:
        """Have it join a broadcast for each tensor that the request names, and load them."""
        advice = "If it did not join the broadcasts, make a new group."
        self._update("/update_weights_from_distributed", request, advice)

    def end_weight_update(self) -> None:
        """Have it prepare the new weights for its kernels."""
        self._update("/end_weight_update", {})

    def _update(self, route: str, request: Mapping[str, Any], *advice: str) -> None:
        if not (answer := self.connection.post(route, request, admin=True)).ok:
            raise ServerError(f"{answer.url} answered {answer.reason}", *advice)

    def _require_fits(self, export: Export) -> None:
        """Its buffers are sized at the start. What its flags show is refused before the old adapter is touched."""
        flags, rank, targets = self._flags, export.config["r"], _targets_in(export.config)
        advice = f"Start it with at least --enable-lora {_flags_for(export.config)}."
        if not flags.enable_lora:
            raise ServerError(f"{self} was started without LoRA", advice)
        if flags.max_lora_rank and rank > flags.max_lora_rank:
            raise ServerError(f"this adapter has rank {rank}, and {self} stops at {flags.max_lora_rank}", advice)
        enabled = targets_named(flags.lora_target_modules or ["all"])
        if "all" not in enabled and (missing := targets - enabled):
            raise ServerError(f"{self} has no LoRA for {', '.join(sorted(missing))}", advice)
        if needs_unfused_shared_expert(export.adapter.spec, targets) and not flags.disable_shared_experts_fusion:
            raise ServerError(
                f"{self} may fuse the shared expert with the routed ones, and would then misread this adapter",
                f"Start it with {NO_FUSION_FLAG}.",
            )
        self._as_held(export)

    def _swap(self, name: str, export: Export) -> Answer:
        """A request for an unloaded name makes SGLang load its old folder again, and then it refuses the new one.

        Loads queue behind an unload, which may take long. So ours joins the queue as soon as the name is gone.
        """
        for _ in range(_SWAPS):
            unloading = started(partial(self._patiently()._unload, name))
            try:
                while not unloading.done() and name in self.adapters():
                    wait([unloading], _POLL_SECONDS)
            except BaseException:
                wait([unloading])  # or it would undo whatever is loaded next
                raise
            if unloading.done():
                unloading.result()
            answer = self._load(name, str(export.path), export)
            if answer.ok or name not in self.adapters():
                break
        return answer

    def _load(self, name: str, folder: str, like: Export) -> Answer:
        pinned = self._flags.attn_dp_size > 1  # it takes no other adapter then
        if like.tensors is None or folder != str(like.path):
            request = {"lora_name": name, "lora_path": folder, "pinned": pinned}
            return self.connection.post("/load_lora_adapter", request, admin=True)
        fields = {"lora_name": name, "config_dict": like.config, "pinned": pinned}
        body = body_of(fields, self._as_held(like), self._flags.tp_size * self._flags.pp_size)
        self.receipts.forget(name)  # with no answer, nothing shows which version it has
        answer = self.connection.upload("/load_lora_adapter_from_tensors", body, admin=True)
        if answer.ok:
            self._keep_receipt(name, like)
        return answer

    def _as_held(self, export: Export) -> dict[str, torch.Tensor]:
        """With `_SHARED_OUTER_FLAG`, it has room for just one of each outer factor. Any other adapter would end it."""
        tensors, spec = dict(export.tensors or {}), export.adapter.spec
        if not (self._flags.experts_shared_outer_loras and export.adapter.adapts_experts):
            return tensors
        if export.tensors is None:
            advice = f"Start it without that flag, or push without {option('through')}."
            raise ServerError(f"{self} has {_SHARED_OUTER_FLAG}, and a folder has factors for each expert", advice)
        for site in (site for site in spec.sites if site.experts):
            for leaf in modules_of(site):
                outer = factor_keys(spec.names.name(site, leaf))[site.role is Role.EXPERTS_OUT]
                if outer in tensors:
                    tensors[outer] = once_if_shared(tensors[outer])
                    if len(tensors[outer]) > 1:
                        problem = f"{self} has {_SHARED_OUTER_FLAG}, but the experts differ in {outer}"
                        raise ServerError(problem, "Start it without that flag.")
        return tensors

    def _unload(self, name: str) -> Answer:
        return self.connection.post("/unload_lora_adapter", {"lora_name": name}, admin=True)


def _targets_in(config: Mapping[str, Any]) -> set[str]:
    """Those that an adapter's config lists. A word such as "all-linear" asks for none in particular."""
    entries = config["target_modules"]
    return targets_named(entries if isinstance(entries, list) else ())


def _flags_for(config: Mapping[str, Any]) -> str:
    return f"--max-lora-rank {config['r']} --lora-target-modules {shell_line(sorted(_targets_in(config)))}"
