"""The parts of an adapter that a user leaves out, or keeps."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Sequence
from fnmatch import translate
from functools import partial

from ..adapter.adapter import LeftOut
from ..adapter.extras import Extra, ExtraTensor
from ..adapter.piece import Piece
from ..algebra.layout import Layout
from ..architectures.site import Site
from ..architectures.spec import ModelSpec
from ..common import limits
from ..common.notes import NamedOption, Note
from .options import SelectionOptions

_RANGE = re.compile(r"(?<![^.])(\d{1,9})-(\d{1,9})(?![^.])")


class NamePatterns:
    """Tells which names the user has left out, or kept. A pattern is whole dotted segments, with wildcards and ranges.

    >>> excluded = NamePatterns(["a.b", "c*"])
    >>> excluded("x.a.b.y"), excluded("x.a.bb"), excluded("x.cc")
    (True, False, True)
    >>> [NamePatterns(["n.2-10"])(f"x.n.{number}.y") for number in (1, 2, 10, 100)]
    [False, True, True, False]

    Attributes:
        patterns: As they were given.
        matched: For each pattern that has matched, the first name that it did.
    """

    def __init__(self, patterns: Sequence[str] | None) -> None:
        self.patterns = list(patterns or [])
        self.matched: dict[str, str] = {}
        self._compiled = {pattern: _compiled(pattern) for pattern in self.patterns}

    def __bool__(self) -> bool:
        return bool(self.patterns)

    def __call__(self, name: str) -> bool:
        """Whether a pattern names this."""
        hits = [pattern for pattern, compiled in self._compiled.items() if compiled.match(f".{name}.")]
        for pattern in hits:
            self.matched.setdefault(pattern, name)
        return bool(hits)


def _compiled(pattern: str) -> re.Pattern[str]:
    expression = translate(f"*.{_RANGE.sub(chr(0), pattern)}.*")
    for match in _RANGE.finditer(pattern):
        numbers = range(int(match[1]), min(int(match[2]), limits.EXPERTS) + 1)
        expression = expression.replace(chr(0), f"(?:{'|'.join([match[0], *map(str, numbers)])})", 1)
    return re.compile(expression)


class Selection:
    """What `exclude` and `include` leave of an adapter.

    Attributes:
        excluded: Tells whether the user has left a name out.
        included: Tells whether a name is among the only ones that the user wants.
    """

    def __init__(self, options: SelectionOptions) -> None:
        self.excluded, self.included = NamePatterns(options.get("exclude")), NamePatterns(options.get("include"))

    def of_pieces(self, spec: ModelSpec, site: Site, pieces: Iterable[Piece], left_out: LeftOut) -> Iterator[Piece]:
        """The rows of a site's pieces that stay. The others go into `left_out`, to be measured."""
        for piece in pieces:
            gone = self._parts_left_out(spec, site, piece.layout)
            if not gone:
                yield piece
                continue
            left_out.updates.append(partial(piece.only(gone).load_all, site))
            if kept := set(piece.layout.parts) - gone:
                yield piece.only(kept)

    def of_extras(self, extras: Sequence[Extra], left_out: LeftOut) -> list[Extra]:
        """Those that stay. A reader has passed over the excluded ones, since it may not be able to read them."""
        kept = [
            extra
            for extra in extras
            if not (self.included and isinstance(extra, ExtraTensor)) or self.included(extra.name)
        ]
        left_out.unmeasured |= len(kept) < len(extras)
        return kept

    def leaves_out(self, spec: ModelSpec, site: Site, layout: Layout) -> bool:
        """Whether the user has left out some of these rows, by any name that a source may have for them."""
        names = (spec.names.name(site, leaf, legacy=True) for leaf in site.leaves(layout))
        return bool(self._parts_left_out(spec, site, layout)) or any(map(self.excluded, names))

    def _parts_left_out(self, spec: ModelSpec, site: Site, layout: Layout) -> set[str]:
        """By transformers' names, which are the same in every format."""
        if not (self.excluded or self.included):
            return set()
        excluded, included = set[str](), set[str]()
        for leaf, rows in {**site.modules, **site.separate}.items():
            name = spec.names.name(site, leaf)
            if rows.overlaps(layout) and self.excluded(name):
                excluded.update(rows.parts)
            if not self.included or self.included(name):
                included.update(rows.parts)
        return {part for part in layout.parts if part in excluded or part not in included}

    def notes(self) -> list[Note]:
        """What each exclusion has matched, and which patterns have matched nothing."""
        notes = []
        for pattern in dict.fromkeys(self.excluded.patterns):
            name = self.excluded.matched.get(pattern)
            outcome = f" left out {name} and its like" if name else " matches nothing"
            notes.append(Note(NamedOption("exclude", pattern), outcome))
        unmatched = (pattern for pattern in self.included.patterns if pattern not in self.included.matched)
        return notes + [Note(NamedOption("include", pattern), " matches nothing") for pattern in unmatched]
