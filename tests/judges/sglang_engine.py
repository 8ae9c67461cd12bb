"""SGLang's own argument parser, model runner, model classes and LoRA kernels, launched from a command line.

SGLang holds one model for the life of a process, so each launch is a forked child of this one. Its scheduler and its
HTTP server do not run: requests go straight to the model runner, as in its own benchmark.
"""

import argparse
import contextlib
import gc
import json
import multiprocessing
import os
import shlex
import tempfile
from concurrent.futures import ProcessPoolExecutor
from types import SimpleNamespace

import torch

from tests.judges import sglang_cpu

# isort: split
from sglang.benchmark import model_batch
from sglang.srt.lora.lora_registry import LoRARef
from sglang.srt.models.registry import import_model_classes
from sglang.srt.server_args import ServerArgs
from sglang.srt.utils import MultiprocessingSerializer

from tests.judges.tiny_models import TOKENS

PROMPT_LENGTH = 11  # the rest of TOKENS is decoded
COMMAND = ["python", "-m", "sglang.launch_server"]
_ON_A_CPU = (
    "--device cpu --dtype float32 --attention-backend torch_native --triton-attention-num-kv-splits 1 "
    "--skip-tokenizer-init --disable-radix-cache --context-length 32 --max-total-tokens 256 --max-running-requests 4 "
    "--max-device-loras 2 --mem-fraction-static 0.9 --log-level error"
)

# Once here, and not in each child, which also collects garbage and need not walk all that is imported.
import_model_classes("sglang.srt.models")
gc.freeze()


class Refusal(Exception):
    """SGLang raised an error, at launch or on the first request."""


def log_probabilities(line, adapted=True):
    """`[sequence, step, token]`: after the prompt, then after each decoded token, with the line's adapter or none."""
    return torch.from_numpy(_in_a_child(_serve, line, adapted))


def log_probabilities_of_each(line, folders):
    """The same for adapters that are loaded one after the other into one running server."""
    return [torch.from_numpy(found) for found in _in_a_child(_serve_each, line, folders)]


def log_probabilities_of_upload(line, body):
    """The same for the body of a request to the route for tensors."""
    return torch.from_numpy(_in_a_child(_serve_upload, line, b"".join(body.chunks)))


def log_probabilities_after_update(line, buckets):
    """The same with no adapter, after its weight updater has loaded these lists of named tensors."""
    arrays = [[(name, tensor.numpy()) for name, tensor in bucket] for bucket in buckets]
    return torch.from_numpy(_in_a_child(_serve_updated, line, arrays))


def _in_a_child(function, *arguments):
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as child:
        return child.submit(function, *arguments).result()


def _serve(line, adapted):
    with launched(line) as server:
        (lora_id,) = server.torch_runner.lora_manager.loras if adapted else [None]
        return _forward(server, lora_id)


def _serve_each(line, folders):
    found = []
    with launched(line) as server:
        for number, folder in enumerate(folders):
            adapter = LoRARef(lora_name=f"adapter {number}", lora_path=str(folder), pinned=False)
            answer = server.torch_runner.load_lora_adapter(adapter)
            assert answer.success, answer.error_message
            found.append(_forward(server, adapter.lora_id))
    return found


def _serve_upload(line, body):
    request, adapter = json.loads(body), LoRARef(lora_name="uploaded", lora_path="__tensor__", pinned=False)
    tensors = MultiprocessingSerializer.deserialize(request["serialized_named_tensors"][0])
    with launched(line) as server:
        answer = server.torch_runner.load_lora_adapter_from_tensors(adapter, tensors, request["config_dict"], None)
        assert answer.success, answer.error_message
        return _forward(server, adapter.lora_id)


def _serve_updated(line, buckets):
    with launched(line) as server:
        updater = server.torch_runner.weight_updater
        updater.begin_weight_update()
        for bucket in buckets:
            loaded, message = updater.load_weights_from_distributed(
                [(name, torch.from_numpy(values)) for name, values in bucket]
            )
            assert loaded, message
        assert updater.end_weight_update(run_post_load=False) is None
        return _forward(server, None)


@contextlib.contextmanager
def launched(line):
    """The model runner of a launch line, in this process, which can then launch no other."""
    words = shlex.split(line)
    assert words[: len(COMMAND)] == COMMAND
    with tempfile.TemporaryDirectory() as scratch, sglang_cpu.Unpinned():
        os.environ["SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE"] = f"file://{scratch}/store"
        try:
            yield _launch([*_ON_A_CPU.split(), *words[len(COMMAND) :]])
        except Exception as error:
            raise Refusal(repr(error)) from error


def _launch(flags):
    parser = argparse.ArgumentParser()
    ServerArgs.add_cli_args(parser)
    arguments = ServerArgs.from_cli_args(parser.parse_args(flags))
    arguments.resolve_once()
    arguments.check_server_args()
    ports = SimpleNamespace(nccl_port=0)
    return model_batch._load_rank_model(arguments, ports, gpu_id=0, tp_rank=0, set_cpu_affinity=False)[0]


def _forward(server, lora_id):
    server.clear()
    if manager := server.torch_runner.lora_manager:
        manager.fetch_new_loras({lora_id})
    prompts = [tokens[:PROMPT_LENGTH] for tokens in TOKENS]
    requests = model_batch.prepare_synthetic_inputs_for_latency_test(len(prompts), PROMPT_LENGTH, prompts)
    for request in requests:
        request.lora_id = lora_id
    _, logits, batch = server.extend(requests)
    steps = [logits.log_softmax(-1)]
    for tokens in torch.tensor(TOKENS).T[PROMPT_LENGTH:]:
        steps.append(server.decode(tokens, batch)[1].log_softmax(-1))
    return torch.stack(steps, 1).numpy()  # a tensor would come back through memory that ends with the child
