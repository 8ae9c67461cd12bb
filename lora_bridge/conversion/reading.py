"""What all readers share: they gather pieces, findings and evidence, and end with an Adapter or with every finding."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, Self, TypeVar

from ..adapter.adapter import Adapter, Evidence, LeftOut, Origin, StoredLayout
from ..adapter.extras import Extra
from ..adapter.permutations import Permutation
from ..adapter.piece import Change, Piece, in_model_order
from ..architectures.site import Site
from ..common import dtypes
from ..common.arrays import Array, all_finite
from ..common.errors import AdapterError, Allowance, FileError, FindingKind, Findings, LoraBridgeError
from ..common.messages import flag, listing, option
from ..common.notes import NamedOption, Note
from ..storage.documents import read_config
from ..storage.file_kinds import CONFIG_FILE
from ..storage.files import SourceFile, unchanged
from ..storage.places import Place
from ..storage.slices import find_copies, find_stale
from ..storage.tensors import Info
from .base_model import BaseModel, as_dict, find_base
from .options import ConfigLike, ReadOptions, declarations, is_alpha, without
from .selection import Selection

T = TypeVar("T", bound=Array)


class Statement(NamedTuple):
    """A value that an option or the source itself states. `by` says which, and is None for the option."""

    keyword: str
    value: Any
    by: str | None

    @property
    def evidence(self) -> str:
        """For `Adapter.describe`, which is the same in Python as in the command."""
        return f"stated by {self.by or flag(self.keyword)}"

    def __str__(self) -> str:
        return f"stated by {self.by or option(self.keyword)}"


class Reading:
    """The state of one reader at work.

    Attributes:
        spec: The model that shapes are held against.
        options: What the user has stated.
        origin: Where the source is.
        last_steps: What else to do with the reading, once the reader has done.
        by_trainer: By an option's keyword: a value that a trainer keeps outside the adapter's files, and where.
        selection: What the user wants of it. That is applied at the end, when the whole has been judged.
        excluded: Tells whether the user has left a name out, so that it need not be readable.
        notes: What is worth saying so far.
        findings: What is wrong so far.
        pieces: What is right so far.
        extras: What is no LoRA pair.
        stored: How the source holds its factors.
        evidence: How we know that.
        unchecked: Tensors of which the spec knows no shape.
        unlisted_sites: A tower's matrices that the spec lacks, as the adapter's own shapes describe them.
        changes: What loading does to values, besides moving them.
        left_out: What exclusions have taken.
        is_aside: It reads only what exclusions have taken, so gaps are expected.
    """

    def __init__(
        self, base: BaseModel, options: ReadOptions, origin: Origin | None = None, one_of_several: bool = False
    ) -> None:
        self._base, self.origin, self._one_of_several = base, origin or Origin(), one_of_several
        self.notes: list[Note] = []
        self.spec, self.options = base.spec, options
        self.by_trainer: dict[str, tuple[Any, str]] = {}
        self.selection = Selection(options)
        self.excluded = self.selection.excluded
        self.findings = Findings()
        self.pieces: dict[Site, list[Piece]] = defaultdict(list)
        self.extras: list[Extra] = []
        self.stored = StoredLayout()
        self.evidence: dict[str, Evidence] = {}
        self.unchecked: list[str] = []
        self.unlisted_sites: list[Site] = []
        self.changes: set[Change] = set()
        self.left_out = LeftOut()
        self.is_aside = False
        self.last_steps: list[Callable[[Reading], None]] = []

    def note(self, *parts: str | NamedOption) -> None:
        """Add the note that these parts make."""
        self.notes.append(Note(*parts))

    def allows(self, allowance: Allowance) -> bool:
        """Whether the user has overridden the refusals of this kind."""
        return allowance in (self.options.get("allow") or ())

    def refuse_unless(self, allowance: Allowance, kind: FindingKind, problem: str, *advice: str) -> None:
        """Add a finding that the user may override, or a note if they have."""
        if self.allows(allowance):
            self.note(f"as allowed, {problem}")
        else:
            way_out = f"If that is as it should be, pass {option('allow', allowance)}."
            self.findings.add(kind, problem, *advice, way_out, group=allowance)

    def note_unused(self, source: str, *groups: type) -> None:
        """Say so if an option of these groups was given, though it means nothing for this kind of source."""
        if self._one_of_several:  # it may be meant for another
            return
        for keyword in self.options:
            if any(keyword in declarations(group) for group in groups):
                self.note(NamedOption(keyword), f": no effect on {source}")

    def stated(self, keyword: str, recorded: Any, where: str) -> Statement | None:
        """What the option of this name says, or else what the source has `recorded`, or else its trainer."""
        if recorded is None:
            recorded, where = self.by_trainer.get(keyword, (None, where))
        given = self.options.get(keyword)
        if given is None or given == recorded:
            return None if recorded is None else Statement(keyword, recorded, where)
        if recorded is not None and self._one_of_several:
            self.note(NamedOption(keyword, given), f" is not applied to an adapter in which {where} says {recorded}")
            return Statement(keyword, recorded, where)
        if recorded is not None:
            self.note(NamedOption(keyword, given), f" overrides {where}, which says {recorded}")
        return Statement(keyword, given, None)

    def stated_choice(self, kind: FindingKind, keyword: str, recorded: Any, where: str) -> Statement | None:
        """As `stated`, for an option with a few values. Any other that the source records is a finding."""
        stated = self.stated(keyword, recorded, where)
        if stated and not declarations(ReadOptions)[keyword].accepts(stated.value):
            self.findings.add(kind, f"{where} gives the unknown {keyword} {recorded!r}", f"Pass {option(keyword)}.")
        return stated

    def alpha(self, recorded: Any, where: str) -> Any:
        """The alpha to use: `source_alpha`, or else the recorded one, which the reader must still check."""
        stated = self.stated("source_alpha", recorded if is_alpha(recorded) else None, where)
        if stated is None:
            return recorded
        self.evidence["alpha"] = Evidence(f"{stated.value:g}", stated.evidence)
        return stated.value

    def read_keys(
        self,
        keys: Collection[str],
        read: Callable[[Reading, Collection[str]], None],
        spelled: Callable[[str], str] = str,
    ) -> None:
        """Read the keys that no exclusion matches as they are `spelled`. The others are read aside, to be measured."""
        excluded = dict.fromkeys(key for key in keys if self.excluded(spelled(key))) if self.excluded else {}
        read(self, [key for key in keys if key not in excluded] if excluded else keys)
        if not excluded:
            return
        aside = Reading(self._base, without(self.options, "exclude", "include"), one_of_several=self._one_of_several)
        aside.is_aside, aside.by_trainer = True, self.by_trainer
        read(aside, excluded)
        for site, pieces in aside.pieces.items():
            self.left_out.updates += [partial(piece.load_all, site) for piece in pieces]
        self.left_out.updates += aside.left_out.updates
        self.left_out.unmeasured |= bool(aside.findings.all() or aside.extras)

    def add(self, site: Site, piece: Piece) -> None:
        """Keep a piece. It is a finding if another has some of the same rows."""
        for other in self.pieces[site]:
            if other.layout.overlaps(piece.layout):
                problem = f"{piece.name} and {other.name} adapt the same rows"
                self.findings.add(FindingKind.TWICE, problem, f"Leave one out with {option('exclude')}.")
        self.pieces[site].append(piece)

    def undo(self, permutation: Permutation | None) -> None:
        """Put back in order the rows of the pieces so far, which the source holds permuted."""
        if permutation:
            for site, pieces in self.pieces.items():
                pieces[:] = [piece.undoing(permutation, site) for piece in pieces]

    def dtype_of(self, found: Mapping[str, str]) -> str | None:
        """The dtype that holds these factors, or None and a finding."""
        for key, dtype in found.items():
            if dtype not in dtypes.EPSILON:
                advice = "Save the adapter unquantised, in float32, bfloat16 or float16."
                self.findings.add(FindingKind.DTYPE, f"{key} has dtype {dtype}", advice)
                return None
        if len(set(found.values())) > 1:
            self.changes.add("cast")
        return dtypes.widest(found.values())

    def is_empty(self, key: str, info: Info) -> bool:
        """Whether the tensor has no elements, which is then a finding."""
        if not info.nbytes:
            self.findings.add(
                FindingKind.EMPTY,
                f"{key} is empty: its shape is {list(info.shape)}",
                "DeepSpeed ZeRO-3 leaves such tensors when an adapter is saved before its weights are gathered.",
                "Save it again with stage3_gather_16bit_weights_on_model_save, or recover it from DeepSpeed's own "
                "checkpoint with zero_to_fp32.py.",
            )
        return not info.nbytes

    def refuse_copies(self, starts: Mapping[SourceFile, int]) -> None:
        """Refuse two files with different parts of the adapter that have the same bytes from their offsets on."""
        if copies := find_copies(starts):
            self.refuse_unless(
                "identical-files",
                FindingKind.STALE,
                f"{copies[0].name} and {copies[1].name} hold different parts of the adapter, but identical values",
                "One was probably copied over the other. Copy the ranks' files again.",
            )

    def refuse_stale(self, paths: Collection[Path]) -> None:
        """Refuse the ranks' files of one save if one is much older, as nothing else tells it from the others."""
        if stale := find_stale(paths):
            oldest, newest, seconds = stale
            self.refuse_unless(
                "stale-files",
                FindingKind.STALE,
                f"{oldest.name} is {seconds / 60:.0f} minutes older than {newest.name}",
                "It is probably left from an earlier step. Save or copy the step again.",
            )

    def finish(self, format: str, config: Mapping[str, Any]) -> Adapter:
        """The adapter, or an error with every finding."""
        for step in self.last_steps:
            step(self)
        self.findings.raise_any()
        self.extras = self.selection.of_extras(self.extras, self.left_out)
        if self.unlisted_sites:
            self.spec = replace(self.spec, sites=(*self.spec.sites, *sorted(self.unlisted_sites, key=_name_of)))
        selected = {
            site: list(self.selection.of_pieces(self.spec, site, whole, self.left_out))
            for site, whole in self.pieces.items()
        }
        pieces = in_model_order(self.spec, selected)
        if not pieces:
            raise AdapterError(
                "the adapter has no LoRA pair",
                *(f"It has {extra.name}, which is {extra.kind.value}." for extra in self.extras[:1]),
                *self.selection.notes(),
                "Was it saved before its weights were gathered from the ranks, as under DeepSpeed ZeRO-3?",
            )
        self.notes += self.selection.notes()
        if self.unchecked:
            self.note(
                listing(self.unchecked, 1), ": the model's config does not give its shape, so that is not checked"
            )
        return Adapter(
            format=format,
            spec=self.spec,
            pieces=pieces,
            config={**config, **self._base.naming},
            extras=self.extras,
            stored=self.stored,
            evidence=self.evidence,
            notes=list(dict.fromkeys(self.notes)),
            left_out=self.left_out,
            changes=frozenset(self.changes),
            origin=self.origin,
            base=self._base.location,
            allowed=frozenset(self.options.get("allow") or ()),
        )


def _name_of(site: Site) -> str:
    return site.name(site.leaf)


def finite(stack: T, keys: Sequence[str]) -> T:
    """The tensor, unless it has NaN or infinity. `keys` names the whole, or each entry of its first axis."""
    if all_finite(stack):
        return stack
    key = keys[0] if len(keys) == 1 else next(k for k, entry in zip(keys, stack, strict=True) if not all_finite(entry))
    advice = "Training diverged or overflowed: use an earlier checkpoint."
    raise LoraBridgeError(f"{key} holds NaN or infinity", advice, kind=FindingKind.NOT_FINITE)


@dataclass(frozen=True)
class Source:
    """What a format's reader is given.

    Attributes:
        given: The folder or file that the user named.
        place: What the reader's `detect` made of that. The files that the reader needs have been fetched.
        options: What the user has stated.
        config: What the user gave in the place of the adapter's config.
        one_of_several: The options serve other adapters too, and so only fill in what this one does not state.
        notes: How `place` was chosen, if that is worth saying.
        last_steps: As for a `Reading`.
    """

    given: Path
    place: Place
    options: ReadOptions
    config: ConfigLike | None = None
    one_of_several: bool = False
    notes: Sequence[str] = ()
    last_steps: Sequence[Callable[[Reading], None]] = ()

    @property
    def path(self) -> Path:
        """That place, on this machine."""
        return self.place.path

    @property
    def folder(self) -> Path:
        """The adapter's."""
        return self.place.folder.path

    def noting(self, note: str) -> Self:
        """The same source, with one more note."""
        return replace(self, notes=(*self.notes, note))

    @contextmanager
    def adapter_config(self) -> Iterator[dict[str, Any]]:
        """Open the weights within this. If the config has changed by then, they may not be its own, and it raises."""
        path = self.folder / CONFIG_FILE
        if self.config is None and not path.exists():
            advice = "It holds the rank and alpha, which are never guessed. Copy it from the training run."
            raise FileError(f"{self.folder} has no {CONFIG_FILE}", advice)
        with unchanged(path):
            yield read_config(path) if self.config is None else as_dict(self.config)

    def start_reading(self, config: Mapping[str, Any], of_one_file: bool = True) -> Reading:
        """Find the base model, which `config` names unless the options do."""
        base = find_base(self.options.get("model"), config, self.folder)
        origin = Origin(self.given, self.folder, self.path if of_one_file else None, base.folder)
        reading = Reading(base, self.options, origin, self.one_of_several)
        reading.last_steps += self.last_steps
        for note in self.notes:
            reading.note(note)
        return reading


def unused_config(source: str) -> str:
    """The note for a config that was given with a source that has its own settings."""
    return f"`config` has no effect on {source}, which has its own settings"
