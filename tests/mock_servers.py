"""Imitations of vLLM's and SGLang's routes, on loopback. They are not those servers, and prove nothing about them.

They serve a tiny model through transformers, with each adapter added to its weights. The real servers are judged in
tests/tools/vllm/test_push.py and tests/tools/sglang/test_push.py.
"""

import base64
import contextlib
import functools
import hashlib
import json
import pickle
import re
import threading
from collections.abc import Iterator
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import torch
from safetensors.torch import load_file
from torch.func import functional_call

from tests.judges import tiny_models
from tests.support import CONFIG, WEIGHTS, read_json

_EXPERT = re.compile(r"(.+\.experts)\.(\d+)\.(gate|up|down)_proj")


class Imitation:
    """For a `with` block. The attributes may be changed while it runs.

    `sees` is the only folder that it can read, and it silently drops the keys that match `drops`. `before[route]` is
    called with a request's body before it is served, and what it returns, if anything, is the status and the answer.
    """

    owner = "an imitation"

    def __init__(self, base, dtype=torch.float32, **attributes):
        self.base, self.context, self._made_from = str(base), 64, (base, dtype)
        self.key, self.max_rank, self.sees, self.drops, self.before = None, 16, Path("/"), "^$", {}
        self.folders, self.requests, self._weights, self._port = {}, [], {}, 0
        self._computing = threading.Lock()
        vars(self).update(attributes)

    @functools.cached_property
    def model(self):
        base, dtype = self._made_from
        return tiny_models.build(base).to(dtype)

    def __enter__(self):
        """After an exit, this is a restart: on the same port, and with no adapters."""
        self.folders.clear()
        self._http = ThreadingHTTPServer(("127.0.0.1", self._port), _Handler)
        self._http.imitation, self._port = self, self._http.server_port
        self.url = f"http://127.0.0.1:{self._port}"
        threading.Thread(target=self._http.serve_forever, args=[0.005], daemon=True).start()
        return self

    def __exit__(self, *error):
        self._http.shutdown()
        self._http.server_close()

    def answer(self, route, body, authorization):
        self.requests.append((route, body))
        if (key := self.key_for(route)) and authorization != f"Bearer {key}":
            return 401, {"error": "Unauthorized"}
        if route in self.before and (instead := self.before[route](body)):
            return instead
        method = getattr(self, "route" + route.replace("/", "_"), None)
        return method(body) if method else (404, {"detail": "Not Found"})

    def key_for(self, route):
        return self.key

    def route_v1_models(self, body):
        base = {"id": self.base, "root": self.base, "max_model_len": self.context}
        adapters = [{"id": name, "root": folder, "parent": self.base} for name, folder in list(self.folders.items())]
        return 200, {"data": [{"owned_by": self.owner, **model} for model in (base, *adapters)]}

    def hold(self, name, folder):
        """Load a folder as it stands."""
        self.hold_tensors(name, folder, read_json(Path(folder) / CONFIG), load_file(Path(folder) / WEIGHTS))

    def hold_tensors(self, name, folder, config, tensors):
        with self._computing:
            weights = {key: value.clone() for key, value in self.model.state_dict().items()}
        for key in (key for key in tensors if ".lora_A." in key and not re.search(self.drops, key)):
            module = key.removeprefix("base_model.model.").removesuffix(".lora_A.weight")
            module = module.replace(".moe.experts.", ".experts.")  # Gemma 4's, in older releases
            if expert := _EXPERT.fullmatch(module):
                stacked = weights[f"{expert[1]}.{'down' if expert[3] == 'down' else 'gate_up'}_proj"][int(expert[2])]
                weight = stacked if expert[3] == "down" else stacked.chunk(2)[expert[3] == "up"]
            else:
                weight = weights[f"{module}.weight"]
            weight += config["lora_alpha"] / config["r"] * tensors[key.replace("lora_A", "lora_B")] @ tensors[key]
        self.folders[name], self._weights[name] = str(folder), weights

    def can_see(self, folder):
        return Path(folder).is_relative_to(self.sees) and (Path(folder) / CONFIG).exists()

    def score(self, prompt, name):
        """The log-probability of each token but the first."""
        return self._scores(prompt, name)[range(len(prompt) - 1), prompt[1:]].tolist()

    def next_token(self, prompt, name):
        """The likeliest, and its log-probability."""
        score, token = self._scores(prompt, name)[-1].max(0)
        return int(token), float(score)

    def _scores(self, prompt, name):
        ids, weights = torch.tensor([prompt]), self._weights.get(name, {}) if name in self.folders else {}
        with self._computing, torch.no_grad():
            inputs = {"input_ids": ids, "use_cache": False}
            logits = functional_call(self.model, weights, (), inputs, tie_weights=False).logits[0]
        return logits.float().log_softmax(-1)


class MockVllm(Imitation):
    owner, version, caches = "vllm", "0.36.0", True

    @functools.cached_property
    def _prefix_cache(self):
        return {}

    def route_version(self, body):
        return 200, {"version": self.version}

    def route_metrics(self, body):
        return 200, f'vllm:cache_config_info{{enable_prefix_caching="{self.caches}"}} 1.0'.encode()

    def next_token(self, prompt, name):
        """Up to 0.30, the cache is keyed by the adapter's name alone."""
        folder = self.folders.get(name) if self.route_version(None)[1]["version"] >= "0.31" else None
        fresh = super().next_token(prompt, name)
        return self._prefix_cache.setdefault((name, folder, *prompt), fresh) if self.caches else fresh

    def route_v1_load_lora_adapter(self, body):
        if body is None:
            return 405, {"detail": "Method Not Allowed"}
        if body["lora_name"] in self.folders and not body.get("load_inplace"):
            return 400, {"error": {"message": "the imitation has that name"}}
        if not self.can_see(body["lora_path"]):
            return 404, {"error": {"message": "the imitation found no adapter"}}
        if read_json(Path(body["lora_path"]) / CONFIG)["r"] > self.max_rank:
            return 500, {"error": {"message": "the rank is too high for the imitation"}}
        self.hold(body["lora_name"], body["lora_path"])
        return 200, "loaded"

    def route_v1_unload_lora_adapter(self, body):
        return (200, "unloaded") if self.folders.pop(body["lora_name"], None) else (404, {})

    def route_v1_completions(self, body):
        choices = []
        for index, prompt in enumerate(body["prompt"]):
            if "prompt_logprobs" not in body:
                token, score = self.next_token(prompt, body["model"])
                choices.append(
                    {"index": index, "logprobs": {"tokens": [f"token_id:{token}"], "token_logprobs": [score]}}
                )
                continue
            scores = zip(prompt[1:], self.score(prompt, body["model"]), strict=True)
            choices.append({"index": index, "prompt_logprobs": [None, *({t: {"logprob": s}} for t, s in scores)]})
        return 200, {"choices": choices}


class MockSglang(Imitation):
    owner, admin_key, flags = "sglang", None, ()

    def key_for(self, route):
        return self.admin_key if "load_lora_adapter" in route else self.key

    def route_server_info(self, body):
        return 200, {"enable_lora": True, "max_lora_rank": self.max_rank, "lora_target_modules": ["all"]} | dict(
            self.flags
        )

    def route_model_info(self, body):
        return 200, {"model_path": self.base, "model_type": self.model.config.model_type}

    def route_load_lora_adapter(self, body):
        if body["lora_name"] in self.folders or not self.can_see(body["lora_path"]):
            return 400, {"success": False, "error_message": "the imitation did not load it"}
        self.hold(body["lora_name"], body["lora_path"])
        return 200, {"success": True}

    def route_load_lora_adapter_from_tensors(self, body):
        if body["lora_name"] in self.folders:
            return 400, {"success": False, "error_message": "the imitation has that name"}
        tensors = {}
        for key, values in pickle.loads(base64.b64decode(body["serialized_named_tensors"][-1])).items():
            assert (
                hashlib.sha256(values.contiguous().view(torch.uint8).numpy()).hexdigest()
                == body["expected_checksums"][key]
            )
            numbered = {key.replace(".experts.", f".experts.{number}."): one for number, one in enumerate(values)}
            tensors |= numbered if values.ndim == 3 else {key: values}
        self.hold_tensors(body["lora_name"], "__tensor__", body["config_dict"], tensors)
        return 200, {"success": True}

    def route_unload_lora_adapter(self, body):
        return (200, {"success": True}) if self.folders.pop(body["lora_name"], None) else (400, {"success": False})

    def route_generate(self, body):
        answers = []
        for prompt in body["input_ids"]:
            if body["sampling_params"]["max_new_tokens"]:
                token, score = self.next_token(prompt, body["lora_path"])
                answers.append({"meta_info": {"output_token_logprobs": [[score, token, None]]}})
                continue
            scores = zip([None, *self.score(prompt, body["lora_path"])], prompt, strict=True)
            answers.append({"meta_info": {"input_token_logprobs": [[s, token, None] for s, token in scores]}})
        return 200, answers


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        body = json.loads(self.rfile.read(int(self.headers.get("Content-Length", 0))) or "null")
        status, answer, *headers = self.server.imitation.answer(self.path, body, self.headers.get("Authorization"))
        with contextlib.suppress(OSError):  # the client may have stopped waiting
            self.send_response(status)
            for header in headers:
                self.send_header(*header)
            self.end_headers()
            for part in answer if isinstance(answer, Iterator) else [answer]:
                self.wfile.write(part if isinstance(part, bytes) else json.dumps(part).encode())

    do_POST = do_GET

    def log_message(self, *arguments):
        pass
