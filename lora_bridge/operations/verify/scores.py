"""A server's log-probabilities for one set of prompts."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from ...errors import LoraBridgeError
from ...servers.server import NextToken, Prompts, Server
from .gaps import Gap, gap_between
from .reference import Table, counted

Scores = Sequence[float]  # of the tokens that count, in all prompts


class Served(NamedTuple):
    """With the adapter that is to be verified, and with none. `repeat` is how far the server is from itself."""

    name: str
    adapted: Scores
    bare: Scores
    repeat: Gap


class Scorer:
    """Asks a server for the prompts' log-probabilities. Tokens for which `mask` has None do not count."""

    def __init__(self, server: Server, prompts: Prompts, mask: Table | None) -> None:
        if (longest := max(map(len, prompts))) >= server.context:
            problem = f"a sequence has {longest:,} tokens, and {server} takes fewer than {server.context:,}"
            raise LoraBridgeError(problem, "Save shorter sequences.")
        self.server, self._prompts, self._mask = server, prompts, mask

    def baseline(self, name: str) -> Served:
        """The adapter goes first, before anything that we do could make the server read its folder again."""
        adapted, bare = self.score(name), self._table(self._prompts, None)
        # A server's rounding depends on what else is in the batch.
        longest = max(range(len(bare)), key=lambda index: len(bare[index]))
        (alone,) = self._table([self._prompts[longest]], None)
        return Served(name, adapted, counted(bare, self._mask or bare), gap_between(bare[longest], alone))

    def score(self, name: str | None) -> Scores:
        """With the adapter of this name."""
        table = self._table(self._prompts, name)
        return counted(table, self._mask or table)

    def any_scores(self, name: str | None) -> Scores:
        """Those of the next tokens, which a server gives even if it scores no prompt. Each prefix is a prompt too."""
        prompts = [prompt[:length] for prompt in self._prompts for length in (len(prompt) // 2, len(prompt))]
        return [chosen.score for chosen in self._next_tokens(prompts, name)]

    def cache_gap(self, name: str | None) -> float:
        """How far the next tokens' scores through the prefix cache are from those that are computed afresh."""
        prompts = [prompt[:-1] for prompt in self._prompts]
        cached = self._next_tokens(prompts, name)
        afresh = self._table([[*prompt, chosen.token] for prompt, chosen in zip(prompts, cached, strict=True)], name)
        return gap_between([chosen.score for chosen in cached], [row[-1] for row in afresh]).mean

    def _next_tokens(self, prompts: Prompts, name: str | None) -> list[NextToken]:
        chosen = self.server.next_tokens(prompts, name)
        if len(chosen) != len(prompts):
            raise LoraBridgeError(f"{self.server} did not give a token for each prompt")
        return chosen

    def _table(self, prompts: Prompts, name: str | None) -> list[list[float]]:
        table = self.server.log_probabilities(prompts, name)
        if list(map(len, table)) != [len(prompt) - 1 for prompt in prompts]:
            raise LoraBridgeError(f"{self.server} did not give a log-probability for each token of the prompts")
        if not all(math.isfinite(score) for row in table for score in row):
            raise LoraBridgeError(
                f"{self.server} gives log-probabilities that are not finite, with {name or 'no adapter'}",
                "The weights may overflow its dtype, or have been loaded in part. See its log.",
            )
        return table
