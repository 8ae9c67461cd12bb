"""Write the installed Megatron-Bridge's part of the table: python -m tests.surveys.bridge_survey [MODEL_TYPE...]

The newest release that has a type gives its rules. An older one is listed where its own probe agrees with them.
"""

import contextlib
import json
import multiprocessing
import os
import re
import sys
import tempfile
import warnings
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import msgspec
import torch
import transformers
from msgspec.structs import replace

from lora_bridge.architectures import derived
from lora_bridge.architectures.derived import building
from lora_bridge.megatron import model_types, names
from lora_bridge.megatron.bridge.releases import RELEASES
from lora_bridge.megatron.model_types import WITHOUT_EXPERTS, MegatronModel
from tests.judges import bridge_registry, ranks
from tests.surveys import bridge_probe, bridge_proof, children
from tests.surveys.bridge_proof import IS_NEWEST, RELEASE

# isort: split
from megatron.bridge.models.conversion import model_bridge

# Bridge has no recipe for these. tests/tools/bridge/test_families.py judges them in plain megatron-core.
WITHOUT_RECIPE = {
    "deepseek_v32": ["glm_moe_dsa", "deepseek_v3"],
    "llama4_text": ["qwen3_moe", "glm4_moe"],
    "mixtral": ["qwen3_moe"],
    "qwen2_moe": ["qwen3_moe", "qwen3_next", "qwen2"],
}
_IN_LAYER = re.compile(r"(?P<prefix>.*?)(?:decoder\.)?layers\.\*\.(?P<name>.+)")
_COUNTS = {"num_hidden_layers": 2, "num_nextn_predict_layers": 0, "first_k_dense_replace": 1, "n_routed_experts": 4}


def say(model_type, what):
    print(f"{model_type}: {' '.join(str(what).split())}", file=sys.__stderr__, flush=True)


def probed(registration):
    """The type's rows, and the configs that gave them. The first must build."""
    bridge_registry.load(registration.module)
    found, built, configs = {}, [], bridge_registry.configs_of(registration)
    for number, config in enumerate(configs):
        with tempfile.TemporaryDirectory() as folder:
            try:
                row, has_experts = ranks.launch(bridge_probe.probe, 1, config, Path(folder), timeout=120)[0]
            except ranks.RankError as error:
                if not number:
                    raise
                say(registration.model_type, f"config {number} was not built: {str(error).strip().splitlines()[-1]}")
                continue
        built += [config] * (number < len(configs) - 1)  # the last differs only in its sizes
        first = found.setdefault(has_experts, row)
        found[has_experts] = replace(first, matrices=bridge_probe.united(first.matrices, row.matrices))
    suffixes = {True: "", False: WITHOUT_EXPERTS if True in found else ""}
    rows = {
        registration.model_type + suffixes[has_experts]: replace(row, matrices=_settled(row.matrices))
        for has_experts, row in found.items()
    }
    return rows, built


def _settled(matrices):
    return {kind: rule for kind, rule in sorted(matrices.items()) if rule}


def mappings_of(registration):
    """What the registry alone says of the language model's layers, if it only moves values: its prefix and mappings."""
    bridge_registry.load(registration.module)
    config = transformers.PretrainedConfig(**_COUNTS, text_config=transformers.PretrainedConfig(**_COUNTS))
    source = getattr(transformers, registration.architecture, registration.architecture)
    bridge = model_bridge.get_model_bridge(source, hf_config=config)
    prefixes, found = set(), set()
    for mapping in bridge.mapping_registry().mappings:
        place = _IN_LAYER.fullmatch(mapping.megatron_param)
        if place and not re.search("vis|audio|sound|mtp", place["prefix"]):
            sources = [mapping.hf_param] if isinstance(mapping.hf_param, str) else list(mapping.hf_param.values())
            within = tuple(name.partition("layers.*.")[2] for name in sources)
            if _only_moves(bridge, [name.replace("*", "0") for name in sources]):
                prefixes.add(place["prefix"])
                found.add((place["name"], type(mapping).__name__, within))
    return min(prefixes, default=""), found


def _only_moves(bridge, sources):
    state = {name: torch.randn(4, 4) for name in sources}
    with contextlib.suppress(Exception):
        return all(bridge.maybe_modify_loaded_hf_weight(name, state).equal(state[name]) for name in sources)
    return False


def borrowed(prefix, mappings, proved):
    """For a type that cannot be built: the rules of the proved type with the most mappings that are the same."""
    if any("post_layernorm" in name for name, *_ in mappings):
        return None

    def shared(row, other_mappings):
        same = {name.rpartition(".weight")[0] for name, *_ in mappings & other_mappings if ".weight" in name}
        return {kind: rule for kind, rule in row.matrices.items() if rule.module in same and not rule.fault}

    plain = [(row, theirs) for row, theirs in proved if not (row.may_be_hybrid or row.prefix)]
    donor, theirs = max(plain, key=lambda pair: (len(shared(*pair)), -len(pair[1] ^ mappings)))
    has_bias = any(name.endswith(names.EXPERT_BIAS) for name, *_ in mappings)
    matrices = {kind: rule for kind, rule in shared(donor, theirs).items() if not rule.stacks}
    stacks = donor.stacks_layers and not has_bias
    return matrices and MegatronModel(prefix=prefix, stacks_layers=stacks, has_expert_bias=has_bias, matrices=matrices)


def agrees(row, newest):
    """Whether an older release holds what it has as the table says."""
    same = all(newest.matrices.get(kind, rule) == rule for kind, rule in row.matrices.items())
    return same and (row.prefix, row.stacks_layers, row.may_be_hybrid) == (newest.prefix, newest.stacks_layers, False)


def surveyed(registration):
    """The rows of a type that builds, with this release's verdict. Without any, its registry's mappings."""
    name, rows, mappings = registration.model_type, {}, None
    with contextlib.suppress(children.Failed):
        mappings = children.in_a_child(mappings_of, registration)
    try:
        rows, configs = children.in_a_child(probed, registration) if registration.has_class else ({}, [])
    except children.Failed as error:
        say(name, f"was not built: {error}")
    if rows and not IS_NEWEST and name in model_types.table():
        newest = {key: model_types.table().get(key) for key in rows}
        if not all(newest[key] and agrees(row, newest[key]) for key, row in rows.items()):
            say(name, "is held in another way than in the newest release")
            return None, None
        rows = newest
    rows = {key: replace(row, releases=row.releases | {RELEASE: "unproved"}) for key, row in rows.items()}
    try:
        verdict = rows and children.in_a_child(_verdict, registration, rows, configs)
    except children.Failed as error:
        say(name, f"fails its proof: {error}")
        return None, None
    return {key: replace(row, releases=row.releases | {RELEASE: verdict}) for key, row in rows.items()}, mappings


def _verdict(registration, rows, configs):
    """It raises if the first config fails. An older release may lack what another has."""
    bridge_registry.load(registration.module)
    model_types.table().update(rows)
    for number, config in enumerate(configs):
        with tempfile.TemporaryDirectory() as folder:
            try:
                bridge_proof.prove(config, Path(folder))
            except bridge_proof.BareLogitsDiffer:
                say(registration.model_type, "has other logits than in transformers, even with no adapter")
                return "unproved"
            except ranks.RankError as error:
                if IS_NEWEST or not number:
                    raise
                say(registration.model_type, f"fails on config {number}: {str(error).strip()[-200:]}")
                return "unproved"
    return "proved"


def without_recipe(table):
    for name, donors in WITHOUT_RECIPE.items():
        matrices = {kind: rule for donor in reversed(donors) for kind, rule in table[donor].matrices.items()}
        releases = {
            release.name: table[donors[0]].releases.get(release.name, "unproved") for release in RELEASES.values()
        }
        plain = {"may_be_hybrid": False, "overlaps_shared_experts": False, "stacks_layers": True, "has_recipe": False}
        table[name] = replace(table[donors[0]], releases=releases, matrices=_settled(matrices), **plain)
    del table["llama4_text"].matrices["router"]  # PEFT cannot adapt it, so nothing judges it
    unproved = dict.fromkeys(table["llama4_text"].releases, "unproved")
    table["llama4"] = replace(table["llama4_text"], releases=unproved, prefix="language_model.")


def write(table):
    def text(row):
        fields = msgspec.to_builtins(replace(row, releases=dict(sorted(row.releases.items()))))
        rules = ",\n".join(
            f"    {json.dumps(kind)}: {json.dumps(rule)}" for kind, rule in fields.pop("matrices").items()
        )
        return f'{json.dumps(fields)[:-1]}, "matrices": {{\n{rules}\n  }}}}'

    rows = ",\n".join(f"  {json.dumps(name)}: {text(row)}" for name, row in sorted(table.items()) if row.releases)
    model_types.RECORD.write_text(f"{{\n{rows}\n}}\n")


def main(*wanted):
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)  # Bridge prints as it loads
    transformers.logging.disable_progress_bar()
    transformers.logging.set_verbosity_error()
    derived.derive = building._derived  # in this process, which has transformers loaded
    registrations = {one.model_type: one for one in reversed(bridge_registry.registrations())}
    registrations = {name: one for name, one in registrations.items() if name in wanted or not wanted}
    with ProcessPoolExecutor(2, multiprocessing.get_context("fork")) as pool:
        results = dict(zip(registrations, pool.map(surveyed, registrations.values()), strict=True))
    table = dict(model_types.table())
    for name, row in table.items():
        if not wanted or name.removesuffix(WITHOUT_EXPERTS) in wanted:
            table[name] = replace(row, releases={key: value for key, value in row.releases.items() if key != RELEASE})
    for rows, _ in results.values():
        for name, row in (rows or {}).items():
            table[name] = replace(row, releases=table.get(name, row).releases | {RELEASE: row.releases[RELEASE]})
    proved = [(rows[name], found[1]) for name, (rows, found) in results.items() if rows and found]
    proved = [(row, mappings) for row, mappings in proved if row.releases[RELEASE] == "proved"]
    for name, (rows, found) in results.items():
        if rows == {} and found and proved and (row := borrowed(*found, proved)):
            newest = row if IS_NEWEST else table.get(name)
            if newest and agrees(replace(row, stacks_layers=newest.stacks_layers), newest):
                table[name] = replace(newest, releases=table.get(name, row).releases | {RELEASE: "unproved"})
    without_recipe(table)
    write(table)
    accepted = [
        table[name].releases[RELEASE] for name in registrations if RELEASE in table.get(name, MegatronModel()).releases
    ]
    say(RELEASE, f"of {len(registrations)} types, {len(accepted)} are accepted and {accepted.count('proved')} proved")


if __name__ == "__main__":
    main(*sys.argv[1:])
