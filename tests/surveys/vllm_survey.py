"""What vLLM's own classes, and its own loader of adapters, take. Nothing here runs a forward pass."""

import contextlib
import copy
import functools
import itertools
import re
from unittest.mock import patch

import torch

from tests.judges.vllm_engine import ON_A_CPU

# isort: split
from transformers.models.auto.modeling_auto import MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING_NAMES as CLASSIFIERS
from vllm import EngineArgs, ModelRegistry
from vllm.lora import layers
from vllm.lora.request import LoRARequest
from vllm.model_executor.models import supports_lora
from vllm.v1.attention.backends.mla.triton_mla import TritonMLAImpl
from vllm.v1.executor.uniproc_executor import UniProcExecutor

from lora_bridge.architectures.site import Role
from lora_bridge.tools.vllm.model_types import VllmClass
from lora_bridge.tools.vllm.names import split_at_layer, usual_name
from tests.surveys import probes
from tests.surveys.bases import architecture_of, save_base
from tests.surveys.children import Failed, in_a_child
from tests.surveys.probes import RANK, Held

ROW = VllmClass
_PREFIXES = ("", "model.", "model.language_model.", "language_model.model.")
_FLAGS = {"enable_lora": True, "max_lora_rank": 8, "enable_lora_embedding_modules": True}


def _building_sparse_attention_as_dense():
    """Its kernels need a GPU, and have no part in loading an adapter."""
    build = TritonMLAImpl.__init__

    def build_dense(*arguments, topk_indices_buffer=None, index_group_builder=None, **keywords):
        build(*arguments, **keywords)

    return patch.multiple(TritonMLAImpl, __init__=build_dense, is_sparse=True)


def architectures():
    return sorted(ModelRegistry.get_supported_archs())


def of_architecture(architecture):
    """None if it has no such class, or cannot import it without a GPU's libraries."""
    served = ModelRegistry._try_load_model_cls(architecture) if architecture in ModelRegistry.models else None
    return served and _class_facts(served)


def of_model_type(model_type, folder):
    row = of_architecture(architecture_of(model_type))
    if row and not row["takes_lora"]:
        return row, None
    try:
        return in_a_child(_survey, model_type, folder), None
    except Failed as failure:
        return row, str(failure)


def _class_facts(served):
    if not supports_lora(served):
        return {"takes_lora": False}
    return {
        "takes_lora": True,
        "fused_experts": served.is_3d_moe_weight,
        "tower": getattr(served, "supports_tower_connector_lora", False),
    }


def _config(checkpoint, **flags):
    return EngineArgs(str(checkpoint), **copy.deepcopy(ON_A_CPU) | _FLAGS | flags).create_engine_config()


def _survey(model_type, folder):
    base = save_base(model_type, folder / "base")
    classifier = ""
    with contextlib.suppress(Failed):
        classifier = in_a_child(_classifier_head, base) if model_type in CLASSIFIERS else ""
    with _building_sparse_attention_as_dense():
        loader = _Loader(base, UniProcExecutor(_config(base.checkpoint)), folder / "probe")
    return _class_facts(loader.manager.model) | {"classifier": classifier} | loader.survey()


def _manager(executor):
    return executor.driver_worker.model_runner.lora_manager._adapter_manager


def _classifier_head(base):
    """The module that an adapter may replace, when the model is served as transformers' sequence classifier."""
    as_classifier = {"architectures": [CLASSIFIERS[base.spec.family]]}
    config = _config(base.checkpoint, hf_overrides=as_classifier, runner="pooling", load_format="dummy")
    head = _manager(UniProcExecutor(config))._classification_head
    return head[0] if head else ""


class _Loader:
    """A model with LoRA enabled, which is given one probe after another."""

    def __init__(self, base, executor, folder):
        self.base, self.spec, self.executor, self.folder = base, base.spec, executor, folder
        self.manager, self.numbers = _manager(executor), itertools.count(1)
        self.fused = self.manager._is_3d_moe_model
        self.modules = probes.modules_of(self.spec, lambda site: site.modules if self.fused else site.separate)

    def survey(self):
        """Experts are probed together, since they are taken only so."""
        experts = [module for module, members in self.modules.items() if members[0][0].experts]
        groups = [[module] for module in self.modules if module not in experts] + [experts] * bool(experts)
        stack = next((own for own in self._stacks if self._takes_any(own, groups)), self._stacks[0])
        outcomes, written = {}, {}
        for group in groups:
            tried = [(names, self._load(stack, names)) for names in self._spellings(group)]
            best = next((own for seen in ("applied", "misread") for own in tried if own[1] == seen), tried[0])
            if best[1] == "refused":  # under any name, which the table need not list
                tried = []
            for names, outcome in (*tried, best):
                outcomes |= dict.fromkeys(names.values(), outcome)
            written |= best[0]
        in_layers = {m: name for m, name in written.items() if outcomes[name] == "applied" and self._in_layer(m)}
        if in_layers and self._load(stack, in_layers) != "applied":
            raise AssertionError("it takes the modules one by one, but not together")
        others = [own for own in self._stacks if own != stack and in_layers and self._load(own, in_layers) == "applied"]
        return {
            **probes.as_fields(self.spec, outcomes),
            "stacks": [stack, *others],
            "renames": {module: name for module, name in written.items() if name != self._names(module)[0]},
            "packs": self._packs(),
        }

    def _in_layer(self, module):
        return self.modules[module][0][0].layer is not None

    def _takes_any(self, stack, groups):
        spellings = (names for group in groups if self._in_layer(group[0]) for names in self._spellings(group))
        return any(self._load(stack, names) == "applied" for names in spellings)

    def _full_names(self, module):
        """The checkpoint's, transformers' own, and vLLM's own."""
        site, leaf = self.modules[module][0]
        own = [name for name in self._own_names(site, leaf) if self._is_read_back(site, leaf, name)]
        return [usual_name(self.spec, site, leaf), self.spec.names.name(site, leaf), *own]

    def _is_read_back(self, site, leaf, name):
        """An export must open again."""
        parsed = self.spec.names.parse(name)
        return parsed and (parsed.site, parsed.rows) == (site, site.separate.get(leaf) or site.modules[leaf])

    @functools.cached_property
    def _stacks(self):
        """What may stand before a layer's number."""
        stacks = []
        for module in filter(self._in_layer, self.modules):
            site, _ = self.modules[module][0]
            stacks += [split_at_layer(site, name)[0] for name in self._full_names(module)]
            stacks += [prefix + split_at_layer(site, site.path + ".")[0] for prefix in _PREFIXES]
        return list(dict.fromkeys(filter(None, stacks)))

    def _names(self, module):
        site, leaf = self.modules[module][0]
        names = [split_at_layer(site, name)[1] for name in self._full_names(module)]
        return names + [prefix + site.name(leaf) for prefix in _PREFIXES if site.role is Role.EMBEDDING]

    def _spellings(self, group):
        """Each way to name all the modules of a group."""
        rows = dict.fromkeys(zip(*map(self._names, group), strict=False))
        return [dict(zip(group, names, strict=True)) for names in rows]

    def _own_names(self, site, leaf):
        """Those under which vLLM looks for the factors of the module that has this weight."""
        first_row = probes.weight_of(self.base, site, site.separate.get(leaf) or site.modules[leaf])[0, 0]
        for name, wrapper in self.manager.modules.items():
            names = self.manager.packed_modules.get(name, [name])
            for index, (base, _, _) in enumerate(_held(wrapper)):
                if base is not None and base[0].equal(first_row) and index < len(names):
                    own = re.sub(r"(?<=\.experts)\.0\.", ".", names[index])
                    return [f"{name}.{leaf}" if self.fused and site.experts else own]
        return []

    def _packs(self):
        """The modules whose weights it holds as one."""
        packs = {}
        for module, members in self.modules.items():
            for site, leaf in (member for member in members if member[0].layer is not None and not member[0].experts):
                first_row = probes.weight_of(self.base, site, site.modules[leaf])[0, 0]
                for name, wrapper in self.manager.modules.items():
                    weights = (base for base, _, _ in _held(wrapper) if base is not None)
                    if any(base.shape[1] == site.inputs and (base == first_row).all(1).any() for base in weights):
                        packs.setdefault(name, {})[module] = None
        return sorted({tuple(pack) for pack in packs.values() if len(pack) > 1})

    def _load(self, stack, names):
        """What becomes of a probe of these modules, in every layer, under these names."""
        tensors = {}
        for module, name in names.items():
            for site, leaf in self.modules[module]:
                full = name if site.layer is None else f"{stack}.{site.layer}.{name}"
                a, b = probes.factors(self.base, site, site.separate.get(leaf) or site.modules[leaf])
                tensors |= (
                    _as_fused(site, full, a, b) if site.experts and self.fused else probes.pairs(site, full, a, b)
                )
        number = next(self.numbers)
        try:
            self.executor.add_lora(LoRARequest(str(number), number, str(probes.save(self.folder, tensors, names))))
            return probes.outcome_of(
                tensors, [own for module in self.manager.modules.values() for own in _held(module)]
            )
        except Exception:  # its loader has bare asserts
            return "refused"
        finally:
            self.manager.remove_all_adapters()


def _as_fused(site, name, a, b):
    parent = f"base_model.model.{name.rpartition('.')[0]}{'.base_layer' if site.role is Role.EXPERTS_IN else ''}"
    return {f"{parent}.lora_A.weight": a.flatten(0, 1), f"{parent}.lora_B.weight": b.permute(1, 2, 0).flatten(1)}


def _held(wrapper):
    """What is in the first slot, for each slice of a module. Experts come one by one, as gate, down and up."""
    if isinstance(wrapper, layers.VocabParallelEmbeddingWithLoRA | layers.LogitsProcessorWithLoRA):
        return [Held(None, wrapper.lora_a_stacked, wrapper.lora_b_stacked[0, 0, :, :RANK])]
    if isinstance(wrapper, layers.FusedMoEWithLoRA):
        experts = wrapper.base_layer.routed_experts
        first = experts.w13_weight.data.chunk(len(wrapper.w13_lora_a_stacked), 1)
        gate, *up = zip(first, wrapper.w13_lora_a_stacked, wrapper.w13_lora_b_stacked, strict=True)
        down = (experts.w2_weight.data, wrapper.w2_lora_a_stacked[0], wrapper.w2_lora_b_stacked[0])
        return [
            Held(base[expert], a[0, expert, :RANK], b[0, expert, :, :RANK])
            for expert in range(len(first[0]))
            for base, a, b in (gate, down, *up)
        ]
    weight, starts = wrapper.base_layer.weight.data, itertools.accumulate(wrapper.output_slices, initial=0)
    return [
        Held(weight[start:][: b.shape[2]].to(torch.float32), a[0, 0, :RANK], b[0, 0, :, :RANK])
        for start, a, b in zip(starts, wrapper.lora_a_stacked, wrapper.lora_b_stacked, strict=False)
    ]
