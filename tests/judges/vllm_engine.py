"""vLLM's whole engine, in this process, as the judge of adapters and of weight updates."""

import copy
import functools
import gc
import itertools
import shlex
from dataclasses import dataclass
from unittest.mock import patch

import torch

from tests.judges import vllm_cpu  # noqa: F401

# isort: split
from vllm import LLM, PoolingParams, SamplingParams
from vllm.config import set_current_vllm_config
from vllm.distributed import destroy_model_parallel
from vllm.entrypoints.common.cli_args import make_arg_parser
from vllm.lora.request import LoRARequest
from vllm.model_executor.model_loader.reload import finish_reload, start_reload
from vllm.utils.argparse_utils import FlexibleArgumentParser

# To free a GPU's memory, vLLM collects garbage again and again, which is most of a tiny engine's start and end.
_without_collecting = patch("gc.collect", lambda *generation: 0)

# For a tiny model with no tokenizer. None of these is about LoRA.
ON_A_CPU = {
    "dtype": "float32",
    "enforce_eager": True,
    "skip_tokenizer_init": True,
    "language_model_only": True,
    "enable_prefix_caching": False,
    "kernel_config": {"enable_jit_warmup": False, "moe_backend": "triton"},  # as a GPU has with LoRA
    "kv_cache_memory_bytes": 2**22,
    "max_logprobs": -1,
    "max_model_len": 32,
    "max_num_batched_tokens": 32,
    "max_num_seqs": 1,
    "use_tqdm_on_load": False,
}


class Refused(Exception):
    """vLLM raised an error while it loaded an adapter."""


@dataclass(frozen=True)
class Scores:
    """Log-probabilities over the whole vocabulary, after each of the last `len(logprobs)` of the `tokens`."""

    tokens: list[int]
    logprobs: torch.Tensor

    def of(self, model):
        """What a model of transformers or PEFT gives at the same places."""
        with torch.no_grad():
            logits = model(input_ids=torch.tensor([self.tokens]), use_cache=False).logits[0]
        return logits[-len(self.logprobs) :].log_softmax(-1)

    def distance(self, model):
        return float((self.logprobs - self.of(model)).abs().max())


class Engine:
    """An engine on a checkpoint, for a `with` block. A process holds one at a time. `flags` are `vllm.LLM`'s."""

    @_without_collecting
    def __init__(self, checkpoint, **flags):
        destroy_model_parallel()  # the groups are global, and an engine that failed leaves its own behind
        self._ids = itertools.count(1)
        self._llm = LLM(str(checkpoint), **copy.deepcopy(ON_A_CPU) | flags)

    def load(self, folder):
        """Load an adapter as a server's route does, so that a refusal leaves the engine running."""
        number = next(self._ids)
        adapter = LoRARequest(f"adapter {number}", number, str(folder))
        try:
            self._llm.llm_engine.add_lora(adapter)
        except Exception as error:  # its loader has bare asserts, and lets a config's odd types raise what they will
            raise Refused(repr(error)) from error
        return adapter

    def score(self, prompt, adapter=None, decode=0):
        """Scores after each token of the prompt, and after each of `decode` more that the engine chooses.

        With LoRA on the head, vLLM scores no token of the prompt but the last.
        """
        lora = self._llm.llm_engine.vllm_config.lora_config
        whole_prompt = not (lora and lora.enable_embedding_modules)
        sampling = SamplingParams(
            max_tokens=1 + decode,
            temperature=0,
            ignore_eos=True,
            detokenize=False,
            logprobs=-1,
            prompt_logprobs=-1 if whole_prompt else None,
        )
        (answer,) = self._llm.generate({"prompt_token_ids": prompt}, sampling, lora_request=adapter, use_tqdm=False)
        (completion,) = answer.outputs
        tables = [*(answer.prompt_logprobs[1:] if whole_prompt else ()), *completion.logprobs]
        logprobs = torch.tensor([[table[token].logprob for token in sorted(table)] for table in tables])
        return Scores([*prompt, *completion.token_ids[:decode]], logprobs)

    def see(self, prompt, image, adapter):
        """Scores after a prompt that has a place for the image. Their `tokens` have that place filled."""
        request = {"prompt_token_ids": prompt, "multi_modal_data": {"image": image}}
        sampling = SamplingParams(max_tokens=1, detokenize=False, logprobs=-1)
        (answer,) = self._llm.generate(request, sampling, lora_request=adapter, use_tqdm=False)
        (table,) = answer.outputs[0].logprobs
        return Scores(answer.prompt_token_ids, torch.tensor([[table[token].logprob for token in sorted(table)]]))

    def classify(self, prompt, adapter, activation=False):
        """A classifier's logits for the prompt, or what vLLM's `activation` makes of them."""
        pooling = PoolingParams(use_activation=activation)
        request = {"prompt_token_ids": prompt}
        (answer,) = self._llm.classify(request, pooling_params=pooling, lora_request=adapter, use_tqdm=False)
        return torch.tensor(answer.outputs.probs)

    def reload(self, buckets):
        """Update the base in place, as vLLM's weight transfer does: a call of `load_weights` for each bucket."""

        def update(worker):
            model = worker.get_model()
            with set_current_vllm_config(worker.vllm_config):
                start_reload(model)
                for bucket in buckets:
                    model.load_weights(iter(bucket))
                finish_reload(model, worker.model_config, worker.device)

        self._llm.collective_rpc(update)

    def __enter__(self):
        return self

    @_without_collecting
    def __exit__(self, *error):
        self._llm.llm_engine.engine_core.shutdown()
        gc.freeze()  # or else Python's own collections walk all of vLLM's modules, at seconds a time


@functools.cache
def _serve_parser():
    return make_arg_parser(FlexibleArgumentParser())


def parse(line):
    """A `vllm serve` line, or some of its flags, as a shell and then vLLM's own parser read it."""
    return _serve_parser().parse_args(shlex.split(line.removeprefix("vllm serve")))


def classifier_flags(line):
    """What such a line says about LoRA and about classes, as keywords for an `Engine`."""
    parsed = vars(parse(line))
    own = {flag: parsed[flag] for flag in ("runner", "convert", "max_lora_cls_labels")}
    return lora_flags(line) | own


def lora_flags(line):
    """What such a line says about LoRA, as keywords for an `Engine`."""
    parsed = vars(parse(line))
    return {flag: parsed[flag] for flag in ("enable_lora", "max_lora_rank", "enable_lora_embedding_modules")}
