"""A toy format: whole pairs under short names, in one safetensors file of its own name."""

from lora_bridge.adapter.piece import Piece
from lora_bridge.algebra.lora import Lora
from lora_bridge.conversion import marker
from lora_bridge.conversion.plan import Output, Plan, SafetensorsFolder
from lora_bridge.conversion.slots import at_one_rank, slots_of
from lora_bridge.conversion.verdict import Verdict, add_unsupported, refuse_unsupported
from lora_bridge.storage.blocks import Stack
from lora_bridge.storage.safetensors import SafetensorsFile
from lora_bridge.storage.tensors import Info
from lora_bridge.tools.tool import Format, Reader, Tool

FILE = "adapter_model.toy"


def unsupported(spec, site, leaf):
    return ("dropped", "it has no experts") if site.experts else None


def plan(adapter, options):
    refuse_unsupported(adapter, "Toy", unsupported)
    slots, rank, alpha = at_one_rank(slots_of(adapter, lambda site: site.modules, options), options)

    def outputs(slot):
        a, b = Info(slot.dtype, (rank, slot.site.inputs)), Info(slot.dtype, (slot.layout.rows, rank))
        return [
            Output(Stack([f"{slot.name}:A"], a, FILE), lambda lora: lora.a),
            Output(Stack([f"{slot.name}:B"], b, FILE), lambda lora: lora.b),
        ]

    config = {"scale": alpha / rank, "base_model_name_or_path": adapter.config["base_model_name_or_path"]}
    return Plan(adapter, {slot: outputs(slot) for slot in slots}, config, marker.make("toy"), SafetensorsFolder([FILE]))


def read(source):
    with source.adapter_config() as config:
        reading, file = source.start_reading(config), SafetensorsFile(source.path)
    for name in (key.removesuffix(":A") for key in file.infos if key.endswith(":A")):
        module, a = reading.spec.names.parse(name), file.infos[f"{name}:A"]

        def load(experts, name=name):
            return Lora(file.stack([f"{name}:A"]), file.stack([f"{name}:B"]), config["scale"])

        reading.add(module.site, Piece(name, module.rows, a.shape[0], config["scale"], a.dtype, load))
    return reading.finish("toy", config)


def predict(adapter, options):
    verdict = Verdict("Toy")
    if adapter.format != "toy":
        verdict.add("refused", "this folder", f"it reads {FILE}")
    for site, piece in adapter.each_piece():
        add_unsupported(verdict, adapter, site, piece, unsupported)
    return verdict


def detect(place):
    return place.folder / FILE if (place.folder / FILE).exists() else None


TOOL = Tool(format=Format(plan=plan, predict=predict), reader=Reader(detect, read, FILE))
