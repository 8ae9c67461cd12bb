"""adapter_config.json, read with checks and with a time limit on its patterns. Null counts as absent."""

from __future__ import annotations

import math
import re
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import cached_property
from typing import Any, NamedTuple

from ..adapter.extras import ExtraKind, ExtraSetting
from ..common import limits
from ..common.errors import AdapterError, LoraBridgeError
from ..common.messages import option
from ..conversion.options import is_alpha

_PLAIN_NAME = re.compile(r"\^?(?:\w|\\?\.)+")
_FEW = 64


def suffixes(name: str) -> Iterator[str]:
    """Each dotted ending of a name, shortest first."""
    start = len(name)
    while start >= 0:
        start = name.rfind(".", 0, start)
        yield name[start + 1 :]


class Patterns:
    """The keys of `rank_pattern` or `alpha_pattern`, or with `whole`, a `target_modules` string."""

    def __init__(self, field: str, patterns: Iterable[str], whole: bool = False) -> None:
        self._field, self._seconds_left = field, limits.PATTERN_SECONDS
        self._patterns = list(patterns)
        self._plain: dict[str, int] = {}
        self._compiled: list[tuple[int, Any]] = []
        for index, pattern in enumerate(self._patterns):
            # A long table lists modules one by one, and looking those up beats trying each on every name.
            if len(self._patterns) > _FEW and _PLAIN_NAME.fullmatch(pattern):
                self._plain.setdefault(pattern.replace("\\", ""), index)
            else:
                self._compiled.append((index, self._compile(pattern, whole)))

    def first(self, name: str) -> str | None:
        """The first pattern that matches the end of the name, from a dot on."""
        best = len(self._patterns)
        if self._plain:
            best = min(self._plain.get(ending, best) for ending in (f"^{name}", *suffixes(name)))
        for index, compiled in self._compiled:
            if index > best:
                break
            started = time.monotonic()
            try:
                matched = compiled.match(name, timeout=self._seconds_left)
            except (TimeoutError, MemoryError):
                matched, self._seconds_left = None, 0
            self._spend(started, self._patterns[index])
            if matched:
                return self._patterns[index]
        return self._patterns[best] if best < len(self._patterns) else None

    def _compile(self, pattern: str, whole: bool) -> Any:
        import regex  # unlike `re`, it can time out

        started = time.monotonic()
        if len(pattern) > limits.PATTERN_LENGTH:
            raise self._refusal(pattern, f"is longer than the limit of {limits.PATTERN_LENGTH} characters")
        counts = ("".join(filter(str.isdigit, count)) for count in re.findall(r"\{([^{},]*)", pattern))
        if math.prod(max(int(count), 1) for count in counts if count.isdecimal()) > limits.PATTERN_REPEATS:
            raise self._refusal(pattern, f"repeats more than the limit of {limits.PATTERN_REPEATS} times")
        try:
            compiled = regex.compile(rf"(?:{pattern})\Z" if whole else rf"(.*\.)?({pattern})$")
        except Exception as error:  # besides regex.error, its parser lets others escape
            raise self._refusal(pattern, f"is no regular expression ({error})") from None
        self._spend(started, pattern)
        return compiled

    def _spend(self, started: float, pattern: str) -> None:
        self._seconds_left -= time.monotonic() - started
        if self._seconds_left <= 0:
            raise self._refusal(pattern, f"takes longer than the limit of {limits.PATTERN_SECONDS:g} seconds")

    def _refusal(self, pattern: str, why: str) -> LoraBridgeError:
        return AdapterError(f"{self._field} has {pattern!r}, which {why}", "Mend it in adapter_config.json.")


# Fields that make an adapter compute something other than `scale · B · A`.
_VARIANTS = {
    "use_dora": ExtraKind.DORA,
    "alora_invocation_tokens": ExtraKind.ACTIVATED_LORA,
    "arrow_config": ExtraKind.ARROW,
    "kasa_config": ExtraKind.KASA,
    "use_bdlora": ExtraKind.BLOCK_DIAGONAL_LORA,
    "use_qalora": ExtraKind.QA_LORA,
}
_INIT_FIELDS = ("init_lora_weights", "loftq_config", "corda_config", "astra_config", "lora_ga_config")
_INITS_THAT_KEEP_THE_BASE = ("gaussian", "eva", "orthogonal", "mica", "nora", "true", "false")


def _is_rank(value: Any) -> bool:
    return type(value) in (int, float) and 1 <= value <= limits.RANK and value == int(value)


def _as_list(value: Any) -> list[Any]:
    return value if type(value) is list else [value]


class Scaling(NamedTuple):
    """What a config gives one module."""

    rank: int
    scale: float


class PeftSettings:
    """What an adapter's config says, as PEFT means it.

    Attributes:
        fields: Those that are not null.
        is_pefts_own: PEFT wrote it. Other writers give it only the fields that they need.
        rank, alpha, rslora: What holds for a module that no pattern matches.
        ranks, alphas: `rank_pattern` and `alpha_pattern`.
        modules, parameters, saved_modules: `target_modules`, `target_parameters` and `modules_to_save`.
        part: The prefix of the part of the model that PEFT wrapped, which its patterns never saw.
    """

    def __init__(self, document: Mapping[str, Any], alpha: float | None = None, *, zero_alpha: bool = False) -> None:
        """`alpha` takes the place of the config's. `zero_alpha` allows one that cancels the adapter, as PEFT does."""

        def is_valid_alpha(value: Any) -> bool:
            return is_alpha(value) or (zero_alpha and value == 0)

        self.fields = {key: value for key, value in document.items() if value is not None}
        self.is_pefts_own = "auto_mapping" in document or "peft_version" in self.fields
        if alpha is not None:
            self.fields["lora_alpha"] = alpha
        kind = self.fields.get("peft_type", "LORA")
        if str(getattr(kind, "value", kind)).upper() != "LORA":
            raise AdapterError(f"the adapter's peft_type is {kind!r}", "Only LORA adapters can be converted.")
        if self.fields.get("layer_replication"):
            advice = "Merge it with PEFT, which saves the deeper model."
            raise AdapterError("the adapter uses layer_replication, and so has other layers than its base", advice)
        self.rank = int(self._checked("r", _is_rank, f"a whole number from 1 to {limits.RANK}"))
        self.alpha: float = self._checked(
            "lora_alpha", is_valid_alpha, f"a number other than 0 (or pass {option('source_alpha')})"
        )
        self.rslora: bool = self._checked("use_rslora", lambda value: value in (True, False), "true or false", False)
        self.ranks = self._table("rank_pattern", _is_rank, "ranks")
        self.alphas = self._table("alpha_pattern", is_valid_alpha, "numbers other than 0")
        self._rank_patterns = Patterns("rank_pattern", self.ranks)
        self._alpha_patterns = Patterns("alpha_pattern", self.alphas)
        self.parameters = self._names("target_parameters")
        self.modules = self._names("target_modules")
        self.saved_modules = self._names("modules_to_save")
        self.part = ""

    @property
    def patterned(self) -> bool:
        """Whether modules may differ in rank or scale."""
        return bool(self.ranks or self.alphas)

    def rank_and_scale(self, name: str) -> Scaling:
        """The rank and scale that PEFT gives the module or parameter of this full name."""
        name = name.removeprefix(self.part)
        rank_key, alpha_key = self._rank_patterns.first(name), self._alpha_patterns.first(name)
        rank = self.rank if rank_key is None else int(self.ranks[rank_key])
        alpha = self.alpha if alpha_key is None else self.alphas[alpha_key]
        return Scaling(rank, alpha / (math.sqrt(rank) if self.rslora else rank))

    def targets_parameter(self, name: str) -> bool:
        """Whether PEFT would put an adapter on this parameter."""
        return not self.parameters.isdisjoint(suffixes(name))

    def targets_module(self, name: str) -> bool:
        """Whether PEFT would put an adapter on this module."""
        name = name.removeprefix(self.part)
        if self._listed("exclude_modules", name):
            return False
        if any(f".{saved}." in f".{name}." for saved in self.saved_modules):
            return False
        if self.fields.get("target_modules") == "all-linear" or name in self.modules:
            return True
        return self._listed("target_modules", name) and self._in_chosen_layer(name)

    def _in_chosen_layer(self, name: str) -> bool:
        layers = self.fields.get("layers_to_transform", [])
        if layers == []:
            return True
        containers = _as_list(self.fields.get("layers_pattern") or [])
        numbered = re.findall(r"([^.]*)\.(\d{1,9})(?=\.)", name)
        chosen = [int(number) for container, number in numbered if container in containers or not containers]
        return bool(chosen) and chosen[0] in _as_list(layers)

    def variants(self) -> list[ExtraSetting]:
        """Settings under which the pairs alone are not the adapter."""
        found = [
            ExtraSetting(name=f"the setting {field}", kind=kind, settings={field: self.fields[field]})
            for field, kind in _VARIANTS.items()
            if self.fields.get(field)
        ]
        init = self.fields.get("init_lora_weights", True)
        if isinstance(init, str) and init.lower() not in _INITS_THAT_KEEP_THE_BASE:
            init_fields = {field: self.fields[field] for field in _INIT_FIELDS if field in self.fields}
            # pissa_niter_N is a randomised SVD, whose result is not saved.
            repeatable = init == "pissa" or init.lower() == "olora"
            kind = ExtraKind.DECOMPOSING_INIT if repeatable else ExtraKind.BASE_CHANGING_INIT
            found.append(ExtraSetting(name=f"init_lora_weights={init}", kind=kind, settings=init_fields))
        return found

    @cached_property
    def _matchers(self) -> dict[str, Patterns | frozenset[str]]:
        matchers: dict[str, Patterns | frozenset[str]] = {}
        for field in ("target_modules", "exclude_modules"):
            value = self.fields.get(field)
            matchers[field] = Patterns(field, [value], whole=True) if isinstance(value, str) else self._names(field)
        return matchers

    def _listed(self, field: str, name: str) -> bool:
        matcher = self._matchers[field]
        if isinstance(matcher, Patterns):
            return matcher.first(name) is not None
        return not matcher.isdisjoint(suffixes(name))

    def _names(self, field: str) -> frozenset[str]:
        def valid(value: Any) -> bool:
            return isinstance(value, str | list | set | tuple) and all(isinstance(item, str) for item in value)

        names = self._checked(field, valid, "a list of names", ())
        return frozenset([names] if isinstance(names, str) else names)

    def _table(self, field: str, valid: Callable[[Any], bool], values: str) -> dict[str, float]:
        def all_valid(table: Any) -> bool:
            return isinstance(table, dict) and all(isinstance(k, str) and valid(v) for k, v in table.items())

        return dict(self._checked(field, all_valid, f"a table of {values}", {}))

    def _checked(self, field: str, valid: Callable[[Any], bool], expected: str, default: Any = None) -> Any:
        value = self.fields.get(field, default)
        if not valid(value):
            found = "missing" if value is None else repr(value)
            raise AdapterError(
                f"{field} in the adapter's config is {found}, but must be {expected}",
                "Set the value that training used: it is never guessed.",
            )
        return value
