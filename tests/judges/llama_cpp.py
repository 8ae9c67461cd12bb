"""Real llama.cpp: its converter makes the base, and llama-server runs on loopback. `./dev llama-cpp` installs both."""

import contextlib
import subprocess

import gguf
import httpx
import torch
from conversion import ModelType, get_model_architecture, get_model_class

from tests.judges.launching import HOST, free_port, once_healthy
from tests.support import read_json

# For a tiny model on a CPU, in full precision. None of these is about LoRA.
_FLAGS = (
    "--ctx-size 256 --parallel 1 --threads 1 --cache-type-k f32 --cache-type-v f32 --flash-attn off --no-warmup "
    "--device none --fit off --cache-ram 0 --offline"
)


def convert_base(folder, file):
    """As convert_hf_to_gguf.py does, but with a made-up vocabulary, since prompts are given as numbers."""
    config = read_json(folder / "config.json")  # through a newer transformers, fields that it needs would be lost
    kind = get_model_class(get_model_architecture(config, ModelType.TEXT))
    converter = kind(folder, gguf.LlamaFileType.ALL_F32, file, hparams=config)

    def set_vocab():
        converter.gguf_writer.add_tokenizer_model("llama")
        converter.gguf_writer.add_token_list([f"t{number}" for number in range(converter.hparams["vocab_size"])])

    converter.set_vocab = set_vocab
    with torch.inference_mode():
        converter.write()
    return file


@contextlib.contextmanager
def server(lines, folder):
    """Have bash run lines that start llama-server, in a folder that has BASE.gguf. The `with` block gets a client."""
    port = free_port()
    script = (
        f'ulimit -c 0; llama-server() {{ command llama-server "$@" --host {HOST} --port {port} {_FLAGS}; }}\n{lines}'
    )
    with (
        subprocess.Popen(["bash", "-c", script], cwd=folder, start_new_session=True) as process,
        once_healthy(port, process.pid, lambda: process.poll() is None) as url,
        httpx.Client(base_url=url, trust_env=False, timeout=60) as client,
    ):
        yield client


def log_probabilities(client, prompts, vocabulary, bare=False):
    """Of every token, after each prompt. `bare` turns the adapter off."""
    found = torch.full((len(prompts), vocabulary), torch.nan)
    for row, prompt in zip(found, prompts, strict=True):
        request = {"prompt": prompt, "n_predict": 1, "n_probs": vocabulary, "temperature": 0, "cache_prompt": False}
        answer = client.post("/completion", json=request | ({"lora": [{"id": 0, "scale": 0}]} if bare else {}))
        for entry in answer.raise_for_status().json()["completion_probabilities"][0]["top_logprobs"]:
            row[entry["id"]] = entry["logprob"]
    return found
