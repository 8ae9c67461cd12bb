"""Name tables work in both directions, and no other file spells a module's name."""

import ast
import re

import pytest

from lora_bridge.architectures.derived import spec_of
from lora_bridge.megatron import names as megatron
from lora_bridge.megatron.model_types import table
from lora_bridge.pairs.names import factor_keys, in_model, parse_keys
from tests.judges.tiny_models import CONFIGS
from tests.support import ROOT

SOURCE = ROOT / "lora_bridge"


@pytest.mark.parametrize("family", CONFIGS)
def test_two_opens_of_a_model_give_equal_sites(family):
    one, other = (spec_of(CONFIGS[family]).sites for _ in range(2))
    assert one == other and len({*one, *other}) == len(one)
    assert one != spec_of(CONFIGS["qwen2" if family != "qwen2" else "llama"]).sites


@pytest.mark.parametrize("legacy", [False, True])
@pytest.mark.parametrize("family", CONFIGS)
def test_pefts_keys_lead_back_to_their_site_rows_and_expert(family, legacy):
    spec = spec_of(CONFIGS[family])
    for site in spec.sites:
        for leaf, rows in site.separate.items():
            expert = 3 if site.experts else None
            keys = factor_keys(spec.names.name(site, leaf, expert, legacy=legacy), site.is_embedding)
            (pair,) = parse_keys(keys).pairs
            assert (pair.a, pair.b) == ({expert: keys[0]}, {expert: keys[1]})
            assert spec.names.parse(in_model(pair.of_expert(expert))) == (site, rows, expert)


@pytest.mark.parametrize("stacked", [False, True])
@pytest.mark.parametrize("family", [name for name, config in CONFIGS.items() if config["model_type"] in table()])
def test_megatrons_keys_and_live_names_lead_back_to_their_site(family, stacked):
    spec = spec_of(CONFIGS[family])
    names = megatron.MegatronNames(spec)
    for site in (module.site for module in names.modules):
        a, b = names.factor_keys(site, stacked)
        key, position = megatron.parse_key(b), names.position(site)
        assert (key.a, key.stacked) == (a, names.entry(site, stacked) is not None)
        assert names.parse(position if key.stacked else key.position, key.module) == site
        live = re.sub(r"(vision_model\.decoder\.\w+)", rf"\1.{position}", names.name(site))
        live = re.sub("_sliding|_global", "", live)
        assert names.parse(position, megatron.parse_live(f"module.{live}").module) == site


def module_names():
    """Of every family, in transformers and in Megatron. A plain word, such as "gate", is also the field's own."""
    names = set()
    for spec in map(spec_of, CONFIGS.values()):
        for site in (site for site in spec.sites if megatron.find_module(spec, site)):
            names.update(site.path.split("."), site.modules, site.aliases)
            names.update(megatron.module_of(spec, site).name.split("."))
            names.update(segment for name in site.stored for segment in name.split("."))
    return {name for name in names if re.search(r"_|[a-z]\d", name)}


def text_and_strings(path):
    """The file without its examples, and its string constants."""
    text = path.read_text()
    strings = [n.value for n in ast.walk(ast.parse(text)) if isinstance(n, ast.Constant) and isinstance(n.value, str)]
    return re.sub(r'(?s)>>> .*?"""', "", text), [string for string in strings if ">>> " not in string]


def test_only_architectures_tools_and_name_tables_spell_a_modules_name():
    names = re.compile(rf"(?<!\w)({'|'.join(module_names())})(?!\w)")
    paths = re.compile(r"(?<![\w ])(layers|experts|mlp|decoder)\\?\.(?! |$)|\.(layers|experts|mlp)\b(?! )")
    assert {"q_proj", "linear_fc1", "w1", "self_attn"} <= module_names() and paths.search("x.experts.")
    found = {}
    for path in SOURCE.rglob("*.py"):
        if path.name != "names.py" and path.relative_to(SOURCE).parts[0] not in ("architectures", "tools"):
            text, strings = text_and_strings(path)
            text = text.replace("www.w3.org", "")
            if spelled := names.findall(text) + list(filter(paths.search, strings)):
                found[str(path.relative_to(SOURCE))] = spelled
    assert found == {}


def test_nothing_under_architectures_knows_of_megatron_or_a_server():
    texts = [path.read_text() for path in (SOURCE / "architectures").rglob("*.py")]
    assert len(texts) > 10 and not re.findall(
        r"(?i)megatron|vllm|sglang|bridge\b(?<!lora_bridge)|\bART\b", " ".join(texts)
    )
