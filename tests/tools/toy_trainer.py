"""A toy trainer. Each step has PEFT's keys in `lora.safetensors`, and the run keeps its settings in `toy.json`."""

from lora_bridge.pairs.read import read_tensors
from lora_bridge.storage.documents import read_config
from lora_bridge.storage.safetensors import SafetensorsFile
from lora_bridge.tools.tool import Reader, Tool, beside

WEIGHTS, SETTINGS = "lora.safetensors", "toy.json"


def detect(place):
    return place.folder / WEIGHTS if (place.folder / WEIGHTS).exists() else None


def read(source):
    settings = read_config(source.folder.parent / SETTINGS)
    config = {"r": settings["dim"], "lora_alpha": settings["alpha"], "base_model_name_or_path": settings["base"]}
    return read_tensors(source.start_reading(config), SafetensorsFile(source.path), config, marker={})


TOOL = Tool(runs=[Reader(detect, read, "Toy's step", files=beside(f"../{SETTINGS}"))])
