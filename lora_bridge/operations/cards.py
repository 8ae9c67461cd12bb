"""Model cards: a source's travels with it, and a result for the Hub gets one."""

from __future__ import annotations

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from ..adapter.adapter import Adapter
from ..common import limits
from ..common.errors import LoraBridgeError
from ..common.messages import shell_line
from ..conversion.plan import Plan
from ..storage.buckets import BucketPlace, Url
from ..storage.documents import parse_yaml, read_bounded
from ..storage.file_kinds import CARD
from ..storage.hub import is_hub_id, names_subfolder
from ..storage.staging import Destination
from ..tools.table import formats

_FRONT_MATTER = re.compile(r"---\r?\n(.*?)\r?\n---\r?\n", re.DOTALL)
_BASE_TAG = "base_model:"  # PEFT repeats the base among the tags
_START, _END = "<!-- lora-bridge rewrites from here -->", "<!-- to here -->"


class Card(NamedTuple):
    """The fields of its YAML header, and the Markdown after that."""

    fields: dict[str, Any]
    text: str

    @staticmethod
    def read(path: Path) -> Card:
        """A header that cannot be read counts as text."""
        text = read_bounded(path, limits.DOCUMENT_BYTES).decode("utf-8-sig", errors="replace")
        header = _FRONT_MATTER.match(text[: limits.YAML_BYTES])
        try:
            return Card(parse_yaml(header[1].encode(), path), text[header.end() :]) if header else Card({}, text)
        except LoraBridgeError:
            return Card({}, text)

    def with_base(self, name: object) -> Card:
        """Only a hub id is named. PEFT records a local path, which tells on its writer and which the Hub refuses."""
        fields = {field: value for field, value in self.fields.items() if field != "base_model"}
        if isinstance(tags := fields.get("tags"), list):
            fields["tags"] = [tag for tag in tags if not str(tag).startswith(_BASE_TAG)]
        is_published = isinstance(name, str) and is_hub_id(name) and not names_subfolder(name)
        return Card({"base_model": name, **fields} if is_published else fields, self.text)

    def for_hub(self, library: str, relation: str, what: str, loading: Sequence[str]) -> Card:
        """With a section that says what the files are, and has the lines that load them."""
        fields = {field: value for field, value in self.fields.items() if field != "base_model_relation"}
        fields |= {"library_name": library} | ({"base_model_relation": relation} if "base_model" in fields else {})
        base = f" Its base is {fields['base_model']}." if "base_model" in fields else ""
        code = "".join(f"    {line}\n" for line in loading)  # indented, so that no name can end the block
        before, _, rest = self.text.partition(_START)
        section = f"{_START}\n## Loading these files\n\n{what}{base}\n\n{code}\n{_END}"
        after = rest.partition(_END)[2] or "\n"
        return Card(fields, f"{before.rstrip()}\n\n{section}{after}")

    def encoded(self) -> bytes:
        """The file."""
        import yaml

        header = f"---\n{yaml.safe_dump(self.fields, sort_keys=False, allow_unicode=True)}---\n" if self.fields else ""
        return (header + self.text).encode(errors="replace")


def _card_of(adapter: Adapter) -> Card | None:
    """The one in its folder."""
    folder = adapter.origin.folder
    return Card.read(folder / CARD) if folder and (folder / CARD).is_file() else None


def _card_on_hub(url: Url, adapter: Adapter) -> Card:
    """One that the repository has may be the user's work, so its text stays."""
    there = BucketPlace(url) / CARD
    return Card.read(there.fetched()) if there.is_file() else _card_of(adapter) or Card({}, "")


def adapter_card(plan: Plan, to: str, destination: Destination) -> Card | None:
    """The source's, if it has one. On the Hub, it also says how to load the result."""
    adapter, card_lines = plan.adapter, formats()[to].card_lines
    card = _card_on_hub(destination.url, adapter) if destination.url and destination.is_on_hub else _card_of(adapter)
    card = card and card.with_base(adapter.config.get("base_model_name_or_path"))
    if not (card and destination.url and destination.is_on_hub):
        return card
    repository, _, inner = destination.url.in_repository
    copy = repository.partition("/")[2]
    lines = [f"# first: {shell_line(['hf', 'download', repository, '--local-dir', copy])}"]
    if card_lines:
        lines += card_lines(adapter, str(copy / inner))
    elif plan.next_step:
        text, published = plan.next_step(f"./{copy / inner}"), card.fields.get("base_model")
        if adapter.base and not is_hub_id(adapter.base):  # its readers do not have our copy of the base
            text = text.replace(adapter.base, published or "BASE")
        lines += text.split("\n")
    return card.for_hub(to, "adapter", f"This is a LoRA adapter for {to}, written by lora-bridge.", lines)


def merged_card(adapter: Adapter, base: Path, url: Url) -> Card:
    """For the Hub: the adapter's card, under the base's licence."""
    of_base = Card.read(base / CARD).fields if (base / CARD).is_file() else {}
    licence = {field: value for field, value in of_base.items() if str(field).startswith("license")}
    fields, text = _card_on_hub(url, adapter)
    card = Card(licence | fields, text).with_base(adapter.config.get("base_model_name_or_path"))
    repository, _, inner = url.in_repository
    folder = f", model_kwargs={{'subfolder': {str(inner)!r}}}" if inner.name else ""
    lines = ["from transformers import pipeline", f"model = pipeline('text-generation', {repository!r}{folder})"]
    what = "This is a whole model with a LoRA adapter merged into it, written by lora-bridge."
    return card.for_hub("transformers", "finetune", what, lines)
