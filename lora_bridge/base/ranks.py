"""Agreement between the ranks of a torch.distributed group, so that one rank's failure is every rank's."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

from .errors import Finding, LoraBridgeError, listing
from .lazy import torch

T = TypeVar("T")


def distributed() -> bool:
    return torch.distributed.is_available() and torch.distributed.is_initialized()


def findings_of(error: BaseException) -> tuple[Finding, ...]:
    return error.findings if isinstance(error, LoraBridgeError) else (Finding(f"{type(error).__name__}: {error}"),)


def together(step: Callable[[], T], consequence: str, group: Any = None) -> list[T]:
    """Run `step` here, and return what it gave on each rank. If it raised on any, raise on all."""
    result, failure = None, None
    try:
        result = step()
    except Exception as error:
        failure = error
    outcomes: list[Any] = [(result, findings_of(failure) if failure else ())]
    if distributed():
        own, outcomes = outcomes[0], [None] * torch.distributed.get_world_size(group)
        try:
            torch.distributed.all_gather_object(outcomes, own, group=group)
        except RuntimeError as error:
            raise LoraBridgeError(f"a rank stopped answering: {error}", consequence) from error
    failed = [rank for rank, (_, findings) in enumerate(outcomes) if findings]
    if failed:
        summary = Finding(f"This failed on rank {listing(failed)} of {len(outcomes)}. {consequence}")
        raise LoraBridgeError([*outcomes[failed[0]][1], summary]) from failure
    return [result for result, _ in outcomes]
