"""Reading an adapter checkpoint, with no Megatron and no base weights."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from pathlib import Path

from ...adapter import Adapter, Form, Piece
from ...algebra.lora import Lora
from ...base import dtypes, limits
from ...base.errors import LoraBridgeError
from ...base.lazy import torch
from ...spec import Site
from ...storage.torch_dist import TorchDist
from ..options import flag, is_scale
from ..reading import WRONG_MODEL, Reading, finite
from .modules import EXPERT_BIAS_NOTE, as_trained, computes_oddly, refuse_interleaved, rows_of, sites_by_module
from .run import RUN_CONFIG, Run

_FACTOR = re.compile(
    r"(?:(?:module|model|language_model)\.)*(?:(?P<stack>decoder\.layers)\.(?:(?P<layer>\d{1,9})\.)?)?"
    r"(?P<module>.+)\.adapter\.(?:adapter_(?P<part>\w+)\.)?linear_(?P<end>in|out)\.weight"
)
_TRAINER_STATE = re.compile(r"(?:chained_\d+\.)?(?:optimizer|opt_param_scheduler|rng_state|rerun_state)|.*_extra_state")


@dataclass(frozen=True)
class _Module:
    """One layer's share of a pair of keys."""

    site: Site
    a: str
    b: str
    part: str | None
    stacked: bool  # the keys have a leading axis of layers


def read_bridge(reading: Reading, iteration: Path, run: Run) -> Adapter:
    kind = str(run.peft.get("_target_", "LoRA")).rpartition(".")[2]
    if kind not in ("LoRA", "CanonicalLoRA", "VLMLoRA"):
        raise LoraBridgeError(
            f"the checkpoint was trained with {kind}", "Only LoRA and CanonicalLoRA can be converted."
        )
    refuse_interleaved(run.model.get)
    alpha = reading.alpha(run.peft.get("alpha"), RUN_CONFIG)
    if not alpha or not is_scale(alpha):
        found = "has no peft.alpha" if alpha is None else f"gives alpha as {alpha!r}"
        raise LoraBridgeError(f"{iteration / RUN_CONFIG} {found}", "Pass --source-alpha: it is never guessed.")
    checkpoint = TorchDist(iteration)
    keys = [key for key in checkpoint.infos if not _TRAINER_STATE.match(key)]
    reading.read_keys(keys, lambda own, some: _Reader(own, checkpoint, run, alpha).read_all(some))
    may_share = reading.spec.experts and run.peft.get("share_expert_adapters") is not False
    exception = "unless the experts share one adapter, " if may_share else ""
    reading.note_copies(dict.fromkeys(checkpoint.files, 0), exception)
    return reading.finish("megatron-bridge", run.naming)


class _Reader:
    def __init__(self, reading: Reading, checkpoint: TorchDist, run: Run, alpha: float) -> None:
        self.reading, self.checkpoint, self.run, self.alpha = reading, checkpoint, run, alpha
        self.grids: dict[str, tuple[int, ...]] = {}

    def read_all(self, keys: Collection[str]) -> None:
        for module in self._modules(dict.fromkeys(keys)):
            try:
                self._read(module)
            except LoraBridgeError as error:
                self.reading.findings.absorb(re.sub(r"\d+|\S*[._]\S+", "", error.findings[0].problem), error)

    def _modules(self, keys: Collection[str]) -> list[_Module]:
        reading, sites, modules = self.reading, sites_by_module(self.reading.spec), []
        for key in keys:
            info = self.checkpoint.infos[key]
            match = _FACTOR.fullmatch(key)
            if not match:
                self._report_other(key)
                continue
            a, b = (f"{key[: match.start('end')]}{end}.weight" for end in ("in", "out"))
            if a not in keys or b not in keys:
                reading.findings.add("unpaired", f"{key} has no partner", "The checkpoint is incomplete.")
            elif key == a:
                stacked = bool(match["stack"]) and match["layer"] is None
                own = None if match["layer"] is None else int(match["layer"])
                layers: Iterable[int | None] = range(reading.spec.layers) if stacked else [own]
                name = match["module"].replace("experts.experts.", "experts.")
                found = [sites.get((layer, name)) for layer in layers]
                if stacked and info.shape[:1] != (reading.spec.layers,):
                    problem = f"{key} has shape {list(info.shape)}, but the model has {reading.spec.layers} layers"
                    reading.findings.add("layers", problem, WRONG_MODEL)
                elif None in found:
                    advice = f"Check --model, or leave it out with --exclude {name.split('.')[0]}."
                    reading.findings.add("module", f"{key} names no module of this language model", advice)
                else:
                    modules += [_Module(site, a, b, match["part"], stacked) for site in found if site]
        return modules

    def _report_other(self, key: str) -> None:
        if key.endswith(".expert_bias") and not self.reading.is_aside:
            self.reading.notes.append(f"the checkpoint {EXPERT_BIAS_NOTE}")
        else:
            advice = f"Is this an adapter-only checkpoint? To do without it, pass --exclude {key.rpartition('.')[2]}."
            self.reading.findings.add("state", f"{key} is trained state that an adapter cannot carry", advice)

    def _read(self, module: _Module) -> None:
        site, infos = module.site, self.checkpoint.infos
        rank = self._rank(module)
        dtype = self.reading.dtype_of({key: infos[key].dtype for key in (module.a, module.b)})
        if dtype is None:
            return
        for key in (module.a, module.b):
            self.grids[key] = self.grids.get(key) or self.checkpoint.grid(key)
        # Saving undoes the deal of linear_fc1, but not that of in_proj. It also "undoes" it where there was none.
        dealt, permuted = site.role == "delta" and site.split == "parts", module.part in ("gate", "up")
        second_linear = site.split == "columns" and site.role in ("experts", "shared") and not self.run.marker
        ways = self._ways(module, 2 if permuted else 1) if dealt or module.part or second_linear else 1
        layout = rows_of(site, module.part, ways if dealt or module.part else 1)
        overlapped = self.run.model.get("moe_shared_expert_overlap")
        if site.role == "shared" and second_linear and ways > 1 and overlapped is None:
            overlapped = self.reading.hints.get("expert_fc2") is not None
            if not overlapped:
                self.reading.notes.append(
                    "nothing says whether moe_shared_expert_overlap was on. If it was, pass --expert-fc2 as-trained"
                )
        odd = second_linear and computes_oddly(site, ways, overlapped, self.reading.hints)
        scale = self.alpha / rank

        def load(experts: range) -> Lora:
            a, b = (self._factor(module, key, experts).to(dtypes.to_torch(dtype)) for key in (module.a, module.b))
            if permuted and ways > 1:
                b = b.unflatten(1, (2, ways, -1)).transpose(1, 2).flatten(1, 3)
            lora = Lora(a, b[:, : layout.rows], scale)  # the head's rows may be padded
            return as_trained(site, lora, ways) if odd else lora

        name = f"{module.a.removesuffix('.linear_in.weight')}" + f"[{site.layer}]" * module.stacked
        true_rank, true_scale = rank * (ways if odd and site.experts else 1), scale * (ways if odd else 1)
        form: Form = "stacked" if site.experts else "plain"
        self.reading.add(site, Piece(name, layout, true_rank, true_scale, dtype, load, form, module.a))

    def _rank(self, module: _Module) -> int:
        """After holding both shapes against the model."""
        site, rows = module.site, rows_of(module.site, module.part, 1).rows
        a, b = (self.checkpoint.infos[key].shape[module.stacked :] for key in (module.a, module.b))
        rank = a[-2] if len(a) > 1 and 1 <= a[-2] <= limits.RANK else 1
        if site.role == "head" and len(b) == 2:
            rows = max(rows, b[0])
        for key, shape, matrix in ((module.a, a, (rank, site.inputs)), (module.b, b, (rows, rank))):
            expected = (site.experts, *matrix) if site.experts else matrix
            whole = self.checkpoint.infos[key].shape
            # A factor that all experts share may have no expert axis.
            if shape not in (expected, matrix) or (module.stacked and whole[0] != self.reading.spec.layers):
                needed = [self.reading.spec.layers] * module.stacked + list(expected)
                raise LoraBridgeError(f"{key} has shape {list(whole)}, but this model needs {needed}", WRONG_MODEL)
        dim = self.run.peft.get("dim", rank)
        if rank != dim and not (site.experts and self.run.peft.get("normalize_moe_lora")):
            raise LoraBridgeError(
                f"{module.a} has rank {rank}, but {RUN_CONFIG} says {dim!r}", "Is that file from another run?"
            )
        return rank

    def _ways(self, module: _Module, chunks_per_rank: int) -> int:
        """The TP, or expert TP, that saved this module. Megatron's chunks show it, unless a tool has joined them."""
        keyword, question = ("source_etp", "expert TP") if module.site.experts else ("source_tp", "TP")
        recorded = self.run.model.get("tensor_model_parallel_size")
        if module.site.experts:
            recorded = self.run.model.get("expert_tensor_parallel_size", recorded)
        stated, by = self.reading.stated(keyword, recorded, RUN_CONFIG) or (None, "")
        chunks = self.grids[module.b][-2] // chunks_per_rank
        if chunks > 1 and stated not in (None, chunks):
            problem = f"{question} {stated!r} is {by}, but {module.b} was saved by {chunks} ranks"
            raise LoraBridgeError(problem, f"Pass {flag(keyword)} {chunks}.")
        ways, why = (max(chunks, 1), "shown by the chunks") if chunks > 1 or stated is None else (stated, by)
        site = module.site
        sizes = (
            [site.inputs, site.fused.rows]
            if site.split == "columns"
            else [n for _, n in site.fused.concatenated().runs]
        )
        if type(ways) is not int or ways < 1 or any(size % (ways * chunks_per_rank) for size in sizes if ways != 1):
            raise LoraBridgeError(f"{question} {ways!r} does not divide {module.b}", f"Pass {flag(keyword)}.")
        self.reading.evidence[question] = (str(ways), why)
        return ways

    def _factor(self, module: _Module, key: str, experts: range) -> torch.Tensor:
        layer = module.site.layer or 0
        leading = [range(layer, layer + 1)] * module.stacked
        if len(self.checkpoint.infos[key].shape) - module.stacked == 3:
            leading.append(experts)
        values = self.checkpoint.read(key, leading)
        return finite(values.view(-1, *values.shape[-2:]), [key])
