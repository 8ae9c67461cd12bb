"""The exception that users see, and the findings that it carries."""

import functools
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field, replace
from enum import StrEnum
from typing import ClassVar, Literal, ParamSpec, TypeVar, overload

from .messages import option, printable

P = ParamSpec("P")
R = TypeVar("R")


# The refusals that a user may knowingly override. docs/commands.md explains each.
Allowance = Literal[
    "already-merged",
    "identical-files",
    "missing-layers",
    "mixed-tokens",
    "other-template",
    "partial-load",
    "stale-files",
    "unexplained-files",
]


class FindingKind(StrEnum):
    """What sort of problem a finding is."""

    # The broad kinds, each with an error class below. docs/commands.md explains them.
    USAGE = "usage"
    FILE = "file"
    LIMIT = "limit"
    ADAPTER = "adapter"
    TARGET = "target"
    DESTINATION = "destination"
    SERVER = "server"
    RANKS = "ranks"
    LIVE_MODEL = "live model"
    UNREACHABLE = "unreachable"  # a server
    RELEASE = "release"  # of another tool, which nothing tells
    # A tensor that does not fit the model.
    SHAPE = "shape"
    RANK = "rank"
    FUSED_SHAPE = "fused shape"
    FUSED_RANK = "fused rank"
    DTYPE = "dtype"
    EMPTY = "empty"
    NOT_FINITE = "not finite"
    # A key that does not fit the model.
    LAYER = "layer"
    LAYER_COUNT = "layer count"
    EXPERT = "expert"
    MODULE = "module"
    PATH = "path"  # a module that the model has, under a parent that it lacks
    UNKNOWN_KEY = "unknown key"
    UNLISTED = "unlisted"
    OTHER_STATE = "other state"
    # Tensors that are missing, or there twice.
    UNPAIRED = "unpaired"
    MISSING_EXPERT = "missing expert"
    MISSING_SLICE = "missing slice"
    NESTING = "nesting"
    COVERAGE = "coverage"
    TWICE = "twice"
    SEVERAL_ADAPTERS = "several adapters"
    # A layout that nothing settles, or that is stated wrongly.
    ORIENTATION = "orientation"
    PACKING = "packing"
    ROW_ORDER = "row order"
    LAYER_NUMBERING = "layer numbering"
    PARALLELISM = "parallelism"
    MANIFEST = "manifest"
    SLICES = "slices"
    COMPONENTS = "components"
    # What a target cannot hold, and what a consumer does with the adapter.
    UNSUPPORTED = "unsupported"
    REFUSED = "refused"
    MISREAD = "misread"
    DROPPED = "dropped"
    UNPROVED = "unproved"
    ROUND_TRIP = "round trip"
    ROUNDING = "rounding"
    # Files and bases that are not what they should be.
    STALE = "stale"
    UNEXPLAINED_FILE = "unexplained file"
    BASE = "base"
    STORAGE = "storage"  # remote storage that denies access, or does not answer


@dataclass(frozen=True)
class Finding:
    """One problem, shown by its first example.

    Attributes:
        problem: What is wrong, and where.
        advice: The likely cause and the way out, a line each.
        count: How many places have this problem.
        kind: What sort of problem it is.
    """

    problem: str
    advice: tuple[str, ...] = ()
    count: int = 1
    kind: FindingKind = field(kw_only=True)

    def __str__(self) -> str:
        more = (
            [f"{self.count - 1} more {'has' if self.count == 2 else 'have'} the same problem."]
            if self.count > 1
            else []
        )
        return "\n  ".join(printable(line) for line in (self.problem, *self.advice, *more))


class LoraBridgeError(Exception):
    """Input that cannot be converted correctly. Its `findings` name each cause and its way out."""

    @overload
    def __init__(self, problem: str, *advice: str, kind: FindingKind) -> None: ...

    @overload
    def __init__(self, problem: Sequence[Finding]) -> None: ...

    def __init__(self, problem: str | Sequence[Finding], *advice: str, kind: FindingKind = FindingKind.USAGE) -> None:
        self.findings = (Finding(problem, advice, kind=kind),) if isinstance(problem, str) else tuple(problem)
        super().__init__(self.findings)

    def __str__(self) -> str:
        return "\n".join(map(str, self.findings))


class ErrorOfOneKind(LoraBridgeError):
    """A short way to raise one. Users go by the findings' kinds, which also cross processes, and not by the class."""

    kind: ClassVar[FindingKind]

    def __init__(self, problem: str, *advice: str) -> None:
        super().__init__(problem, *advice, kind=self.kind)
        self.args = (problem, *advice)


class UsageError(ErrorOfOneKind):
    """An argument or an option is wrong, or does not go with the others."""

    kind = FindingKind.USAGE


class FileError(ErrorOfOneKind):
    """A file or a folder is missing, damaged, unfinished or cannot be used."""

    kind = FindingKind.FILE


class LimitError(ErrorOfOneKind):
    """Input or output is past one of `limits`."""

    kind = FindingKind.LIMIT


class BaseModelError(ErrorOfOneKind):
    """The base model is not known, cannot be read, or is not the adapter's."""

    kind = FindingKind.BASE


class AdapterError(ErrorOfOneKind):
    """The adapter's settings are missing, or mean what cannot be converted."""

    kind = FindingKind.ADAPTER


class TargetError(ErrorOfOneKind):
    """The target cannot hold the adapter with these options."""

    kind = FindingKind.TARGET


class DestinationError(ErrorOfOneKind):
    """The destination may not be written."""

    kind = FindingKind.DESTINATION


class ServerError(ErrorOfOneKind):
    """A server answers, but refuses or is not fit for the adapter."""

    kind = FindingKind.SERVER


class RanksError(ErrorOfOneKind):
    """The processes of a distributed job have failed to work together."""

    kind = FindingKind.RANKS


class LiveModelError(ErrorOfOneKind):
    """A model in memory does not fit the adapter, or cannot be read."""

    kind = FindingKind.LIVE_MODEL


class Findings:
    """Collects problems, so that one run reports them all and a repeated one takes one line."""

    def __init__(self) -> None:
        self._groups: dict[tuple[FindingKind, Hashable], Finding] = {}

    def add(self, kind: FindingKind, problem: str, *advice: str, group: Hashable = None) -> None:
        """Add a problem. Those of one kind and group count as repeats of the first."""
        self._add(Finding(problem, advice, kind=kind), group)

    def _add(self, finding: Finding, group: Hashable) -> None:
        first = self._groups.get((finding.kind, group))
        self._groups[finding.kind, group] = replace(first, count=first.count + finding.count) if first else finding

    def absorb(self, error: LoraBridgeError) -> None:
        """Add the findings of an error, so that work can go on."""
        for finding in error.findings:
            self._add(finding, group=finding.advice)  # those with one way out are shown as one

    def has(self, kind: FindingKind) -> bool:
        """Whether there is a finding of this kind."""
        return any(finding.kind is kind for finding in self._groups.values())

    def all(self) -> tuple[Finding, ...]:
        """The findings, in the order in which they were found."""
        return tuple(self._groups.values())

    def raise_any(self) -> None:
        """Raise them all as one error, if there are any."""
        if self._groups:
            raise LoraBridgeError(self.all())


def wrong_model() -> str:
    """The advice for a tensor that does not fit the model."""
    return f"Was this adapter trained on another model? Check {option('model')}."


def explain_os_errors(function: Callable[P, R]) -> Callable[P, R]:
    """Turn the function's OSErrors into LoraBridgeErrors: a full disk is bad input like any other."""

    @functools.wraps(function)
    def explained(*args: P.args, **kwargs: P.kwargs) -> R:
        try:
            return function(*args, **kwargs)
        except OSError as error:
            where = f"{error.filename}: " if error.filename else ""
            raise FileError(
                f"{where}{error.strerror or error}", "Check the path, its permissions and the free space."
            ) from error

    return explained
