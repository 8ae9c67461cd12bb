"""A real `vllm serve` on loopback, in a process of its own."""

import contextlib

import httpx
import torch

from tests.judges import launching
from tests.judges.vllm_engine import Scores


class Server:
    """A running server. `http` is a client for its `url`."""

    def __init__(self, url):
        self.url, self.http = url, httpx.Client(base_url=url, timeout=120, trust_env=False)

    def score(self, prompt, model):
        """Scores after each token of the prompt but the last, from the base or the adapter of this name."""
        request = {"model": model, "prompt": prompt, "max_tokens": 1, "temperature": 0, "prompt_logprobs": -1}
        (choice,) = self.http.post("/v1/completions", json=request).raise_for_status().json()["choices"]
        tables = choice["prompt_logprobs"][1:]
        logprobs = [[table[token]["logprob"] for token in sorted(table, key=int)] for table in tables]
        return Scores(prompt[:-1], torch.tensor(logprobs))

    def generate(self, prompt, model):
        """The scores of the next token, of 64, and how much of the prompt came from the prefix cache."""
        request = {"model": model, "prompt": prompt, "max_tokens": 1, "logprobs": 64}
        answer = self.http.post("/v1/completions", json=request | {"return_tokens_as_token_ids": True})
        answer = answer.raise_for_status().json()
        (table,) = answer["choices"][0]["logprobs"]["top_logprobs"]
        scores = Scores(prompt, torch.tensor([[table[f"token_id:{token}"] for token in range(64)]]))
        return scores, (answer["usage"]["prompt_tokens_details"] or {}).get("cached_tokens", 0)


@contextlib.contextmanager
def serve(line, **environment):
    """Run a `vllm serve` line for the length of a `with` block."""
    with launching.vllm(line, **environment) as url:
        server = Server(url)
        with server.http:
            yield server
