"""Reading an adapter checkpoint, with no Megatron and no base weights."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import partial

from einops import rearrange

from ..adapter.adapter import Adapter, Evidence
from ..adapter.piece import Piece
from ..algebra.lora import Lora
from ..architectures.site import Role, Site
from ..architectures.spec import MTP
from ..common import limits
from ..common.arrays import Array, as_torch, cast
from ..common.errors import AdapterError, FindingKind, LoraBridgeError, wrong_model
from ..common.lazy import torch
from ..common.messages import listing, option
from ..conversion import marker
from ..conversion.options import LayoutOptions, is_alpha
from ..conversion.reading import Reading, Source, finite, unused_config
from ..pairs.names import unknown_name
from ..storage.files import unchanged
from ..storage.torch_dist import METADATA, TorchDist
from .layers import NumberedModule, settle_numbering
from .model_types import Split, megatron_model
from .modules import (
    BIAS_RATE,
    OVERLAP,
    SEQUENCE_PARALLEL,
    as_trained,
    fault_of,
    follows_fc2_fault,
    has_idle_rows,
    refuse_interleaved,
    router_bias,
    rows_of,
)
from .names import (
    EXPERT_BIAS,
    EXPERT_FC2,
    SHARED_FC2,
    BiasKey,
    FactorKey,
    MegatronModule,
    MegatronNames,
    is_known_module,
    parse_bias_key,
    parse_key,
)
from .runs import RUN_CONFIG, RunSettings, read_run, trained_on, with_base
from .saved_tensors import JoinedParts, SavedTensors

_TRAINER_STATE = re.compile(r"(?:chained_\d+\.)?(?:optimizer|opt_param_scheduler|rng_state|rerun_state)|.*_extra_state")
_PLAIN_LORA_CLASSES = ("LoRA", "CanonicalLoRA", "VLMLoRA")


def read_iteration(source: Source) -> Adapter:
    """One iteration's folder."""
    with unchanged(source.path / RUN_CONFIG):
        return read_torch_dist(source, read_run(source.path))


def read_torch_dist(source: Source, run: RunSettings) -> Adapter:
    """A `torch_dist` folder, with the settings that its trainer keeps in it or elsewhere."""
    with unchanged(source.path / METADATA):
        checkpoint, (run, doubt) = TorchDist(source.path), trained_on(run, source.options.get("model"))
        if run.is_fsdp or any(key.startswith("model.") for key in checkpoint.infos if parse_key(key)):
            run = replace(run, is_fsdp=True, saves_slices=True)
        reading = start_reading_run(source.noting(doubt) if doubt else source, run)
        adapter = read_checkpoint(reading, checkpoint, run)
    return replace(adapter, base=None) if doubt else adapter


def start_reading_run(source: Source, run: RunSettings) -> Reading:
    """Find the run's base model, and refuse settings that no LoRA expresses."""
    reading = with_base(source, run).start_reading(run.naming, of_one_file=False)
    reading.note_unused("a Bridge checkpoint", LayoutOptions)
    if source.config is not None:
        reading.note(unused_config("a Bridge checkpoint"))
    method = str(run.peft.get("_target_", "LoRA")).rpartition(".")[2]
    if method not in _PLAIN_LORA_CLASSES:
        advice = "Only LoRA and CanonicalLoRA can be converted."
        raise AdapterError(f"the checkpoint was trained with {method}", advice)
    refuse_interleaved(run.model.get)
    return reading


def read_checkpoint(reading: Reading, saved: SavedTensors, run: RunSettings) -> Adapter:
    """The adapter in any trainer's checkpoint."""
    checkpoint = JoinedParts(saved)
    pairs = {key: run.style.parse_key(key) for key in checkpoint.infos if not _TRAINER_STATE.match(key)}
    if run.saves_base:
        pairs = {key: pair for key, pair in pairs.items() if pair or ".adapter." in key or key.endswith(EXPERT_BIAS)}
    if not any(pairs.values()):
        raise AdapterError(
            "the checkpoint has no LoRA pair" + (f", only {listing(pairs, 2)}" if pairs else ""),
            "Was the run trained without LoRA, or is this step still being written?",
        )
    alpha = _alpha(reading, run)
    modules = [NumberedModule(pair.position, pair.module) for pair in pairs.values() if pair]
    names = settle_numbering(reading, modules, run.layers, marker.NAME if run.marker else run.model_file)
    reading.read_keys(
        pairs,
        lambda part_reading, keys: _CheckpointReader(part_reading, checkpoint, run, alpha, names).read(
            {k: pairs[k] for k in keys}
        ),
        spelled=names.with_transformers_layer,
    )
    if not _shares_experts(reading, run):
        reading.refuse_copies(dict.fromkeys(checkpoint.files, 0))
    reading.refuse_stale([file.path for file in checkpoint.files])
    reading.stored.kind = "checkpoint"
    reading.undo(run.style.permutation or marker.permutation_in(run.marker, reading.spec.family))
    if run.is_fsdp:
        _require_plain_fsdp(reading, run)
    if (
        run.model.get("moe_router_enable_expert_bias")
        and run.model.get(BIAS_RATE)
        and not any(map(parse_bias_key, pairs))
    ):
        reading.note("training moved the routers' biases, but the trainer has not saved them: it too resumes without")
    dropout = {"lora_dropout": run.peft["dropout"]} if run.peft.get("dropout") else {}
    return reading.finish("megatron-bridge", run.naming | dropout)


def _require_plain_fsdp(reading: Reading, run: RunSettings) -> None:
    """Such a checkpoint has a rank's own numbers for experts and for layers."""
    if any(site.experts for site in reading.pieces) or run.model.get("pipeline_model_parallel_size", 1) != 1:
        reading.findings.add(
            FindingKind.PARALLELISM,
            "how an fsdp_dtensor checkpoint holds the adapters of experts, or of several pipeline stages, is not known",
            "Export it in the training job with Bridge's AutoBridge.save_hf_adapter, and give that folder.",
        )


def _shares_experts(reading: Reading, run: RunSettings) -> bool:
    """Whether experts may have one adapter, which two ranks then each save."""
    return any(site.experts for site in reading.pieces) and run.peft.get("share_expert_adapters") is not False


def _alpha(reading: Reading, run: RunSettings) -> float:
    alpha: float = reading.alpha(run.peft.get("alpha"), run.peft_file.name)
    if is_alpha(alpha):
        return alpha
    found = "has no alpha" if run.peft_file.exists() else "is missing, and nothing else records alpha"
    problem = f"{run.peft_file} {found if alpha is None else f'gives alpha as {alpha!r}'}"
    raise AdapterError(problem, f"Pass {option('source_alpha')}: it is never guessed.")


class _CheckpointReader:
    """Reads some keys of a checkpoint."""

    def __init__(
        self, reading: Reading, checkpoint: JoinedParts, run: RunSettings, alpha: float, names: MegatronNames
    ) -> None:
        self._reading, self._checkpoint, self._run, self._alpha = reading, checkpoint, run, alpha
        self._names = names

    def read(self, keys: Mapping[str, FactorKey | None]) -> None:
        """Add each to the reading, as a piece, a note or a finding."""
        for pair, site in list(self._modules(keys)):
            try:
                self._read_module(pair, site)
            except LoraBridgeError as error:
                self._reading.findings.absorb(error)

    def _modules(self, keys: Mapping[str, FactorKey | None]) -> Iterator[tuple[FactorKey, Site]]:
        """Each pair of keys, once for each layer that it has."""
        findings = self._reading.findings
        for key, pair in keys.items():
            shape = self._checkpoint.infos[key].shape
            layers = len(self._names.positions_of(pair.module)) if pair else 0
            if pair is None:
                self._read_other(key)
            elif pair.a not in keys or pair.b not in keys:
                findings.add(FindingKind.UNPAIRED, f"{key} has no partner", "The checkpoint is incomplete.")
            elif key == pair.a and pair.stacked and layers and shape[:1] != (layers,):
                problem = f"{key} has shape {list(shape)}, but the model has {layers} layers"
                findings.add(FindingKind.LAYER_COUNT, problem, wrong_model())
            elif key == pair.a:
                yield from ((pair, site) for site in self._sites(key, pair))

    def _sites(self, key: str, place: FactorKey | BiasKey) -> list[Site]:
        """Those that a key is for. There are none, and a finding, if the model lacks any."""
        positions = self._names.positions_of(place.module) if place.stacked else [place.position]
        sites = [site for position in positions if (site := self._names.parse(position, place.module))]
        if sites and len(sites) == len(positions):
            listed = self._reading.unlisted_sites
            listed += [site for site in sites if site.tower == MTP and site not in listed]
            return sites
        if is_known_module(place.module):
            problem = f"{key} names a module that this {self._reading.spec.family} model does not have there"
            self._reading.findings.add(FindingKind.MODULE, problem, wrong_model())
        else:
            self._reading.findings.add(FindingKind.UNKNOWN_KEY, *unknown_name(key, place.module.rpartition(".")[2]))
        return []

    def _read_bias(self, key: str, place: BiasKey) -> None:
        shape = self._checkpoint.infos[key].shape
        routers = self._sites(key, place)
        layers = (len(routers),) if place.stacked else ()
        if routers and shape != (*layers, routers[0].outputs.rows):
            problem = f"{key} has shape {list(shape)}, but this model needs {[*layers, routers[0].outputs.rows]}"
            raise LoraBridgeError(problem, wrong_model(), kind=FindingKind.SHAPE)
        self._checkpoint.grid(key)

        def load(layer: int) -> torch.Tensor:
            return finite(as_torch(self._checkpoint.read(key)), [key]).reshape(len(routers), -1)[layer]

        rate = self._run.model.get(BIAS_RATE)
        for layer, router in enumerate(routers):
            name = f"{key}[{layer}]" if place.stacked else key
            self._reading.extras.append(router_bias(self._names, router, name, partial(load, layer), rate))

    def _read_other(self, key: str) -> None:
        if place := parse_bias_key(key):
            self._read_bias(key, place)
            return
        if ".adapter." in key or ".lora_" in key:
            self._reading.findings.add(FindingKind.UNKNOWN_KEY, *unknown_name(key, key.rpartition(".adapter.")[2]))
            return
        parent, _, leaf = key.rpartition(".")
        pattern = ".".join([*parent.split(".")[-1:], leaf]) if leaf == "weight" else leaf  # that alone names everything
        self._reading.findings.add(
            FindingKind.OTHER_STATE,
            f"{key} is trained state that an adapter cannot carry",
            f"Is this an adapter-only checkpoint? To do without it, pass {option('exclude', pattern)}.",
        )

    def _read_module(self, pair: FactorKey, site: Site) -> None:
        module = self._names.module(site)
        rank = self._checked_rank(pair, module)
        dtype = self._reading.dtype_of({key: self._checkpoint.infos[key].dtype for key in (pair.a, pair.b)})
        if dtype is None:
            return
        self._checkpoint.grid(pair.a)
        slices = self._checkpoint.grid(pair.b)[-2]
        if self._run.is_fsdp and self._run.model.get("tensor_model_parallel_size") == 1:
            slices = 1
        style = self._run.style
        if style.is_bridges and (fault := fault_of(module, slices, self._run.model.get(SEQUENCE_PARALLEL) is True)):
            if fault.allowance is None:
                raise LoraBridgeError(fault.problem, fault.advice, kind=FindingKind.UNSUPPORTED)
            self._reading.refuse_unless(fault.allowance, FindingKind.PARALLELISM, fault.problem, fault.advice)
        # Bridge's save puts the ranks' rows of gate and up back in order, and Mamba's by parting them, not DeltaNet's.
        # It does the same to CanonicalLoRA's separate gate and up, which were in order, and so scrambles them.
        as_held = site.role in (Role.DELTA_NET_IN, Role.MAMBA_IN) and not self._checkpoint.part_sizes(pair.b)
        regrouped = style.is_bridges and not (self._run.saves_slices or as_held)
        by_rank = bool(pair.part) or (module.split is Split.PARTS and not regrouped)
        scrambled = regrouped and pair.part in ("gate", "up")
        may_be_faulty = module.name.endswith((EXPERT_FC2, SHARED_FC2)) and style.is_bridges and not self._run.marker
        ranks = self._saving_ranks(pair, site, 2 if scrambled else 1) if by_rank or may_be_faulty else 1
        layout = style.rows_of(self._reading.spec, module, pair.part, ranks)
        scale = self._alpha / (rank**0.5 if self._run.peft.get("use_rslora") else rank)
        faulty = may_be_faulty and self._follows_fc2_fault(module, ranks)

        def load(experts: range) -> Lora:
            a, b = (cast(self._factor(key, pair, site, experts), dtype) for key in (pair.a, pair.b))
            if scrambled:
                b = rearrange(b, "expert (half tp row) r -> expert (tp half row) r", half=min(ranks, 2), tp=ranks)
            lora = Lora(a, b[:, : layout.rows], scale)  # the head's rows may be padded
            return as_trained(site, lora.in_torch(), ranks) if faulty else lora

        piece = Piece(
            name=f"{pair.adapter}[{self._names.position(site)}]" if pair.stacked else pair.adapter,
            layout=layout,
            rank=rank * ranks if faulty and site.experts else rank,
            scale=scale * ranks if faulty else scale,
            dtype=dtype,
            read=load,
            form="stacked" if site.experts else "plain",
            key=pair.a,
        )
        self._reading.add(site, piece.only(site.outputs.parts) if has_idle_rows(layout, site) else piece)

    def _follows_fc2_fault(self, module: MegatronModule, ranks: int) -> bool:
        choice, overlaps = self._reading.options.get("expert_fc2"), self._run.model.get(OVERLAP)
        if overlaps is None and megatron_model(self._reading.spec).overlaps_shared_experts:
            overlaps = True
        if overlaps is None and choice is None and module.name.endswith(SHARED_FC2) and ranks > 1:
            raise LoraBridgeError(
                f"nothing says whether {OVERLAP} was on, with which Bridge scales the shared expert by {ranks}",
                f"Pass {option('expert_fc2', 'as-trained')} if it was, or {option('expert_fc2', 'as-stored')} if not.",
                kind=FindingKind.PARALLELISM,
            )
        return follows_fc2_fault(module, ranks, choice is not None if overlaps is None else bool(overlaps), choice)

    def _checked_rank(self, pair: FactorKey, module: MegatronModule) -> int:
        """The pair's rank, after holding both shapes against the model."""
        site = module.site
        layers = (len(self._names.positions_of(pair.module)),) if pair.stacked else ()
        a, b = (self._checkpoint.infos[key].shape for key in (pair.a, pair.b))
        rank = a[-2] if len(a) > len(layers) + 1 and 1 <= a[-2] <= limits.RANK else 1
        rows = rows_of(module, pair.part, 1).rows
        if site.role is Role.HEAD and len(b) == 2:  # the vocabulary may be padded
            rows = max(rows, b[0])
        for key, shape, matrix in ((pair.a, a, (rank, site.inputs)), (pair.b, b, (rows, rank))):
            needed = (*layers, site.experts, *matrix) if site.experts else (*layers, *matrix)
            if shape not in (needed, (*layers, *matrix)):  # a factor that all experts share may have no axis of them
                problem = f"{key} has shape {list(shape)}, but this model needs {list(needed)}"
                raise LoraBridgeError(problem, wrong_model(), kind=FindingKind.SHAPE)
        if (sizes := self._checkpoint.part_sizes(pair.b)) and sizes != site.outputs.sizes:
            problem = f"{pair.b} has parts of {list(sizes)} rows, but this model needs {list(site.outputs.sizes)}"
            raise LoraBridgeError(problem, wrong_model(), kind=FindingKind.SHAPE)
        dim = self._run.peft.get("dim", rank)
        if rank != dim and not (site.experts and self._run.peft.get("normalize_moe_lora")):
            problem = f"{pair.a} has rank {rank}, but {self._run.peft_file.name} says {dim!r}"
            raise LoraBridgeError(problem, "Is that file from another run?", kind=FindingKind.RANK)
        return rank

    def _saving_ranks(self, pair: FactorKey, site: Site, chunks_per_rank: int) -> int:
        """The TP, or expert TP, that saved this module. Megatron's chunks show it, unless a tool has joined them."""
        keyword, question = ("source_etp", "expert TP") if site.experts else ("source_tp", "TP")
        recorded = self._run.model.get("tensor_model_parallel_size")
        if site.experts:
            recorded = self._run.model.get("expert_tensor_parallel_size", recorded)
        stated = self._reading.stated(keyword, recorded, self._run.model_file)
        ranks, why = max(self._checkpoint.grid(pair.b)[-2] // chunks_per_rank, 1), "shown by the chunks"
        if self._run.is_fsdp and not stated:
            problem = f"the rows of {pair.b} are in the order of the ranks, and nothing records the {question}"
            raise LoraBridgeError(problem, f"Pass {option(keyword)}.", kind=FindingKind.PARALLELISM)
        if stated and (ranks == 1 or self._run.is_fsdp):
            ranks, why = stated.value, stated.evidence
        elif stated and stated.value != ranks:
            problem = f"{question} {stated.value!r} is {stated}, but {pair.b} was saved by {ranks} ranks"
            raise LoraBridgeError(problem, f"Pass {option(keyword, ranks)}.", kind=FindingKind.PARALLELISM)
        is_cut_by_columns = self._names.module(site).split is Split.COLUMNS
        sizes = (site.inputs, site.outputs.rows) if is_cut_by_columns else site.outputs.sizes
        is_count = type(ranks) is int and ranks >= 1
        if not is_count or (ranks > 1 and any(size % (ranks * chunks_per_rank) for size in sizes)):
            problem = f"{question} {ranks!r} does not divide {pair.b}"
            raise LoraBridgeError(problem, f"Pass {option(keyword)}.", kind=FindingKind.PARALLELISM)
        self._reading.evidence[question] = Evidence(str(ranks), why)
        return ranks

    def _factor(self, key: str, pair: FactorKey, site: Site, experts: range) -> Array:
        entry = self._names.entry(site, stacked=True) if pair.stacked else None
        leading = [range(entry[0], entry[0] + 1)] if entry else []
        if len(self._checkpoint.infos[key].shape) == len(leading) + 3:
            leading.append(experts)
        values = self._checkpoint.read(key, leading)
        return finite(values.reshape(-1, *values.shape[-2:]), [key])
