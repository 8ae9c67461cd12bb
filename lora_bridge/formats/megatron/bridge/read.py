"""Reading an adapter checkpoint, with no Megatron and no base weights."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterator

from einops import rearrange

from ....adapter import Adapter, Piece
from ....adapter.adapter import Evidence
from ....algebra.lora import Lora
from ....common import dtypes, limits
from ....common.lazy import torch
from ....common.spelling import option
from ....conversion import marker
from ....conversion.options import LAYOUT_OPTIONS, is_alpha
from ....conversion.reading import Reading, finite
from ....conversion.source import Source, unused_config
from ....errors import FindingKind, LoraBridgeError, wrong_model
from ....models.site import Role, Site
from ....storage.raw import unchanged
from ....storage.torch_dist import METADATA, TorchDist
from ..names import EXPERT_BIAS, FactorKey, MegatronNames, Split, parse_key, split_of
from ..numbering import NumberedModule, settle_numbering
from .modules import EXPERT_BIAS_NOTE, as_trained, follows_fc2_fault, refuse_interleaved, rows_of
from .run import RUN_CONFIG, Run, read_run

_TRAINER_STATE = re.compile(r"(?:chained_\d+\.)?(?:optimizer|opt_param_scheduler|rng_state|rerun_state)|.*_extra_state")
_PLAIN_LORA_CLASSES = ("LoRA", "CanonicalLoRA", "VLMLoRA")


def read(source: Source) -> Adapter:
    """One iteration's folder."""
    with unchanged(source.found / RUN_CONFIG, source.found / METADATA):
        run = read_run(source.found)
        reading = source.start_reading(run.naming, of_one_file=False)
        reading.note_unused(LAYOUT_OPTIONS, "a Bridge checkpoint")
        if source.config is not None:
            reading.note(unused_config("a Bridge checkpoint"))
        method = str(run.peft.get("_target_", "LoRA")).rpartition(".")[2]
        if method not in _PLAIN_LORA_CLASSES:
            advice = "Only LoRA and CanonicalLoRA can be converted."
            raise LoraBridgeError(f"the checkpoint was trained with {method}", advice)
        refuse_interleaved(run.model.get)
        alpha = reading.alpha(run.peft.get("alpha"), RUN_CONFIG)
        if not is_alpha(alpha):
            found = "has no peft.alpha" if alpha is None else f"gives alpha as {alpha!r}"
            advice = f"Pass {option('source_alpha')}: it is never guessed."
            raise LoraBridgeError(f"{source.found / RUN_CONFIG} {found}", advice)
        checkpoint = TorchDist(source.found)
        keys = [key for key in checkpoint.infos if not _TRAINER_STATE.match(key)]
        modules = [NumberedModule(pair.position, pair.module) for key in keys if (pair := parse_key(key))]
        names = settle_numbering(reading, modules, run.layers, marker.NAME if run.marker else RUN_CONFIG)
        reading.read_keys(keys, lambda own, some: _CheckpointReader(own, checkpoint, run, alpha, names).read(some))
        may_share = reading.spec.experts and run.peft.get("share_expert_adapters") is not False
        exception = "unless the experts share one adapter, " if may_share else ""
        reading.note_copies(dict.fromkeys(checkpoint.files, 0), exception)
    reading.stored.kind = "checkpoint"
    return reading.finish("megatron-bridge", run.naming)


class _CheckpointReader:
    """Reads some keys of a checkpoint."""

    def __init__(self, reading: Reading, checkpoint: TorchDist, run: Run, alpha: float, names: MegatronNames) -> None:
        self._reading, self._checkpoint, self._run, self._alpha = reading, checkpoint, run, alpha
        self._names = names

    def read(self, keys: Collection[str]) -> None:
        """Add each to the reading, as a piece, a note or a finding."""
        for pair, site in list(self._modules(dict.fromkeys(keys))):
            try:
                self._read_module(pair, site)
            except LoraBridgeError as error:
                self._reading.findings.absorb(error)

    def _modules(self, keys: Collection[str]) -> Iterator[tuple[FactorKey, Site]]:
        """Each pair of keys, once for each layer that it has."""
        findings, layers = self._reading.findings, len(self._names.positions)
        for key in keys:
            pair, shape = parse_key(key), self._checkpoint.infos[key].shape
            if pair is None:
                self._report_other(key)
            elif pair.a not in keys or pair.b not in keys:
                findings.add(FindingKind.UNPAIRED, f"{key} has no partner", "The checkpoint is incomplete.")
            elif key == pair.a and pair.stacked and shape[:1] != (layers,):
                problem = f"{key} has shape {list(shape)}, but the model has {layers} layers"
                findings.add(FindingKind.LAYER_COUNT, problem, wrong_model())
            elif key == pair.a:
                positions = self._names.positions if pair.stacked else [pair.position]
                sites = [self._names.parse(position, pair.module) for position in positions]
                if None not in sites:
                    yield from ((pair, site) for site in sites if site)
                    continue
                pattern = pair.module.partition(".")[0]
                advice = f"Check {option('model')}, or leave it out with {option('exclude', pattern)}."
                findings.add(FindingKind.MODULE, f"{key} names no module of this language model", advice)

    def _report_other(self, key: str) -> None:
        leaf = key.rpartition(".")[2]
        if leaf == EXPERT_BIAS and not self._reading.is_aside:
            self._reading.note(f"the checkpoint {EXPERT_BIAS_NOTE}")
            return
        self._reading.findings.add(
            FindingKind.OTHER_STATE,
            f"{key} is trained state that an adapter cannot carry",
            f"Is this an adapter-only checkpoint? To do without it, pass {option('exclude', leaf)}.",
        )

    def _read_module(self, pair: FactorKey, site: Site) -> None:
        rank = self._checked_rank(pair, site)
        dtype = self._reading.dtype_of({key: self._checkpoint.infos[key].dtype for key in (pair.a, pair.b)})
        if dtype is None:
            return
        self._checkpoint.grid(pair.a)
        self._checkpoint.grid(pair.b)
        # Saving puts the ranks' rows of gate and up back in order, but not those of DeltaNet's projections.
        # It does the same to CanonicalLoRA's separate gate and up, which were in order, and so scrambles them.
        by_rank, scrambled = site.role is Role.DELTA_NET_IN or bool(pair.part), pair.part in ("gate", "up")
        may_be_faulty = site.role in (Role.EXPERTS_OUT, Role.SHARED_EXPERT_OUT) and not self._run.marker
        ranks = self._saving_ranks(pair, site, 2 if scrambled else 1) if by_rank or may_be_faulty else 1
        layout, scale = rows_of(site, pair.part, ranks), self._alpha / rank
        faulty = may_be_faulty and self._follows_fc2_fault(site, ranks)

        def load(experts: range) -> Lora:
            a, b = (self._factor(key, pair, site, experts).to(dtypes.to_torch(dtype)) for key in (pair.a, pair.b))
            if scrambled:
                b = rearrange(b, "expert (half tp row) r -> expert (tp half row) r", half=min(ranks, 2), tp=ranks)
            lora = Lora(a, b[:, : layout.rows], scale)  # the head's rows may be padded
            return as_trained(site, lora, ranks) if faulty else lora

        piece = Piece(
            name=f"{pair.adapter}[{self._names.position(site)}]" if pair.stacked else pair.adapter,
            layout=layout,
            rank=rank * ranks if faulty and site.experts else rank,
            scale=scale * ranks if faulty else scale,
            dtype=dtype,
            load=load,
            form="stacked" if site.experts else "plain",
            key=pair.a,
        )
        self._reading.add(site, piece)

    def _follows_fc2_fault(self, site: Site, ranks: int) -> bool:
        choice, overlaps = self._reading.options.expert_fc2, self._run.model.get("moe_shared_expert_overlap")
        if overlaps is None and choice is None and site.role is Role.SHARED_EXPERT_OUT and ranks > 1:
            self._reading.note(
                lambda: (
                    "nothing says whether moe_shared_expert_overlap was on. If it was, pass "
                    + option("expert_fc2", "as-trained")
                )
            )
        return follows_fc2_fault(site, ranks, choice is not None if overlaps is None else bool(overlaps), choice)

    def _checked_rank(self, pair: FactorKey, site: Site) -> int:
        """The pair's rank, after holding both shapes against the model."""
        layers = (len(self._names.positions),) if pair.stacked else ()
        a, b = (self._checkpoint.infos[key].shape for key in (pair.a, pair.b))
        rank = a[-2] if len(a) > len(layers) + 1 and 1 <= a[-2] <= limits.RANK else 1
        rows = rows_of(site, pair.part, 1).rows
        if site.role is Role.HEAD and len(b) == 2:  # the vocabulary may be padded
            rows = max(rows, b[0])
        for key, shape, matrix in ((pair.a, a, (rank, site.inputs)), (pair.b, b, (rows, rank))):
            needed = (*layers, site.experts, *matrix) if site.experts else (*layers, *matrix)
            if shape not in (needed, (*layers, *matrix)):  # a factor that all experts share may have no axis of them
                problem = f"{key} has shape {list(shape)}, but this model needs {list(needed)}"
                raise LoraBridgeError(problem, wrong_model(), kind=FindingKind.SHAPE)
        dim = self._run.peft.get("dim", rank)
        if rank != dim and not (site.experts and self._run.peft.get("normalize_moe_lora")):
            problem = f"{pair.a} has rank {rank}, but {RUN_CONFIG} says {dim!r}"
            raise LoraBridgeError(problem, "Is that file from another run?", kind=FindingKind.RANK)
        return rank

    def _saving_ranks(self, pair: FactorKey, site: Site, chunks_per_rank: int) -> int:
        """The TP, or expert TP, that saved this module. Megatron's chunks show it, unless a tool has joined them."""
        keyword, question = ("source_etp", "expert TP") if site.experts else ("source_tp", "TP")
        recorded = self._run.model.get("tensor_model_parallel_size")
        if site.experts:
            recorded = self._run.model.get("expert_tensor_parallel_size", recorded)
        stated = self._reading.stated(keyword, recorded, RUN_CONFIG)
        ranks, why = max(self._checkpoint.grid(pair.b)[-2] // chunks_per_rank, 1), "shown by the chunks"
        if stated and ranks == 1:
            ranks, why = stated.value, stated.evidence
        elif stated and stated.value != ranks:
            problem = f"{question} {stated.value!r} is {stated}, but {pair.b} was saved by {ranks} ranks"
            raise LoraBridgeError(problem, f"Pass {option(keyword, ranks)}.", kind=FindingKind.PARALLELISM)
        sizes = (site.inputs, site.outputs.rows) if split_of(site) is Split.COLUMNS else site.outputs.sizes
        is_count = type(ranks) is int and ranks >= 1
        if not is_count or (ranks > 1 and any(size % (ranks * chunks_per_rank) for size in sizes)):
            problem = f"{question} {ranks!r} does not divide {pair.b}"
            raise LoraBridgeError(problem, f"Pass {option(keyword)}.", kind=FindingKind.PARALLELISM)
        self._reading.evidence[question] = Evidence(str(ranks), why)
        return ranks

    def _factor(self, key: str, pair: FactorKey, site: Site, experts: range) -> torch.Tensor:
        position = self._names.position(site) or 0
        leading = [range(position, position + 1)] if pair.stacked else []
        if len(self._checkpoint.infos[key].shape) == len(leading) + 3:
            leading.append(experts)
        values = self._checkpoint.read(key, leading)
        return finite(values.view(-1, *values.shape[-2:]), [key])
