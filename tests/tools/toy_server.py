"""A toy server: what it loads, and its client. It takes PEFT's keys, with no experts."""

import msgspec

from lora_bridge.common.errors import Finding, FindingKind
from lora_bridge.conversion import marker
from lora_bridge.conversion.plan import Plan
from lora_bridge.conversion.slots import at_one_rank, slots_of
from lora_bridge.conversion.verdict import refuse_unsupported
from lora_bridge.pairs.outputs import as_pairs, plain_config
from lora_bridge.servers.server import NextToken, ServedBase, Server
from lora_bridge.tools.tool import Format, ServingConsumer, Tool


def unsupported(spec, site, leaf):
    return ("dropped", "it has no experts") if site.experts else None


def plan(adapter, options):
    refuse_unsupported(adapter, "Toy", unsupported)
    slots, rank, alpha = at_one_rank(slots_of(adapter, lambda site: site.modules, options), options)
    outputs = {slot: as_pairs(slot, adapter.spec.names.name(slot.site, slot.leaf)) for slot in slots}
    return Plan(adapter, outputs, plain_config(adapter, rank, alpha, [slot.leaf for slot in slots]), marker.make("toy"))


class Scores(msgspec.Struct):
    prompt: list[float]
    next: NextToken


class ToyServer(Server):
    title, format, base_flag = "Toy", "toy", "toy serve"

    def base(self):
        return ServedBase(self.base_names[0])

    def _load(self, name, folder, like):
        return self.connection.post("/load", {"name": name, "folder": folder})

    def _not_loaded(self, export, answer, *advice):
        return Finding(f"{self} did not load {export.folder}", advice, kind=FindingKind.SERVER)

    def unload(self, name):
        self.connection.post("/unload", {"name": name})

    def _scores(self, prompts, name):
        return self.connection.post("/score", {"name": name, "prompts": prompts}).parse(list[Scores])

    def log_probabilities(self, prompts, name):
        return [scores.prompt for scores in self._scores(prompts, name)]

    def next_tokens(self, prompts, name):
        return [scores.next for scores in self._scores(prompts, name)]


SERVER = ServingConsumer("Toy", unsupported, families=["qwen3_moe"], tokenizer_flag="--tokenizer")
TOOL = Tool(format=Format(plan=plan, server=SERVER), client=ToyServer)
