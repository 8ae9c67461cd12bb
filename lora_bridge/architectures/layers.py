"""The attention, MLP and expert blocks that families are composed of."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace

from ..algebra.layout import Layout
from .config import Config
from .names import EMBEDDING, HEAD, LAYERS, Prefixes
from .site import Role, Site
from .spec import ExpertStorage, ModelSpec

_MULTIMODAL = Prefixes("model.language_model.")


def linear(role: Role, name: str, inputs: int, outputs: int, part: str = "out") -> Site:
    """A site of one module."""
    path, _, leaf = name.rpartition(".")
    rows = Layout.of(**{part: outputs})
    return Site(role, path, inputs, rows, {leaf: rows})


def other(name: str, inputs: int, outputs: int) -> Site:
    """A linear module of which nothing more is known."""
    return linear(Role.OTHER, name, inputs, outputs, part=name.rpartition(".")[2])


def other_embedding(name: str, entries: int, size: int) -> Site:
    """A table besides that of the tokens."""
    return replace(other(name, entries, size), role=Role.OTHER_EMBEDDING, transposed=True)


def convolution(name: str, channels: int, outputs: int, *kernel: int) -> Site:
    """One whose every output sees all channels."""
    return replace(other(name, channels * math.prod(kernel), outputs), kernel=kernel)


def tower(parent: str, sites: Iterable[Site]) -> list[Site]:
    """The sites, under a module outside the language model. `parent` is its full name."""
    name = parent.rpartition(".")[2]
    return [replace(site, path=f"{parent}.{site.path}".removesuffix("."), tower=name) for site in sites]


def attention(config: Config, head_dim: int | None = None, gated: bool = False, parts: str = "qkv") -> list[Site]:
    """Grouped-query attention. `head_dim` is the family's default; `gated` doubles q_proj with an output gate."""
    heads = config.heads
    groups = config.integer("num_key_value_heads", default=heads)
    if heads % groups:
        raise config.invalid("num_key_value_heads", f"a divisor of the {heads} attention heads")
    size = config.integer("head_dim", default=head_dim or max(config.hidden // heads, 1))
    queries = Layout.of(heads, q=size, q_gate=size if gated else 0)
    keys_and_values = dict.fromkeys(parts.removeprefix("q"), groups * size)
    outputs = Layout.of(**dict(queries.concatenated().runs), **keys_and_values)
    modules = {"q_proj": queries} | {f"{part}_proj": outputs.only([part]) for part in keys_and_values}
    return [
        Site(Role.QKV, "self_attn", config.hidden, outputs, modules, groups=groups),
        linear(Role.ATTENTION_OUT, "self_attn.o_proj", heads * size, config.hidden),
    ]


def latent_attention(config: Config) -> list[Site]:
    """DeepSeek's multi-head latent attention."""
    hidden, heads = config.hidden, config.heads
    plain, rope, value = (config.integer(name) for name in ("qk_nope_head_dim", "qk_rope_head_dim", "v_head_dim"))
    q_rank, kv_rank = config.integer("q_lora_rank", default=0), config.integer("kv_lora_rank")
    if q_rank:
        queries = [
            linear(Role.LATENT_Q_DOWN, "self_attn.q_a_proj", hidden, q_rank),
            linear(Role.LATENT_Q_UP, "self_attn.q_b_proj", q_rank, heads * (plain + rope)),
        ]
    else:
        queries = [linear(Role.LATENT_Q, "self_attn.q_proj", hidden, heads * (plain + rope))]
    return [
        *queries,
        linear(Role.LATENT_KV_DOWN, "self_attn.kv_a_proj_with_mqa", hidden, kv_rank + rope),
        linear(Role.LATENT_KV_UP, "self_attn.kv_b_proj", kv_rank, heads * (plain + value)),
        linear(Role.ATTENTION_OUT, "self_attn.o_proj", heads * value, hidden),
    ]


def delta_net(config: Config, by_key_head: bool) -> list[Site]:
    """Gated DeltaNet. Qwen3-Next packs its projections by key head; Qwen3.5 keeps them apart."""
    key_heads, value_heads = config.integer("linear_num_key_heads"), config.integer("linear_num_value_heads")
    if value_heads % key_heads:
        raise config.invalid("linear_num_key_heads", f"a divisor of the {value_heads} value heads")
    keys, values = (
        key_heads * config.integer("linear_key_head_dim"),
        value_heads * config.integer("linear_value_head_dim"),
    )
    outputs = Layout.of(q=keys, k=keys, v=values, z=values, b=value_heads, a=value_heads)

    def projections(*groups: str) -> dict[str, Layout]:
        return {f"in_proj_{parts}": outputs.only(set(parts)) for parts in groups}

    if by_key_head:
        modules = {leaf: rows.interleaved(key_heads) for leaf, rows in projections("qkvz", "ba").items()}
        aliases = {}
    else:
        modules = projections("qkv", "z", "b", "a")
        aliases = projections("q", "k", "v", "qkvz", "ba")
    return [
        Site(Role.DELTA_NET_IN, "linear_attn", config.hidden, outputs, modules, aliases),
        linear(Role.DELTA_NET_OUT, "linear_attn.out_proj", values, config.hidden),
    ]


def mlp(
    config: Config, width: int, path: str = "mlp", roles: tuple[Role, Role] = (Role.MLP_IN, Role.MLP_OUT)
) -> list[Site]:
    """A gated MLP."""
    modules = {"gate_proj": Layout.of(gate=width), "up_proj": Layout.of(up=width)}
    return [
        Site(roles[0], path, config.hidden, Layout.of(gate=width, up=width), modules),
        linear(roles[1], f"{path}.down_proj", width, config.hidden, part="down"),
    ]


def shared_expert(config: Config, width: int, path: str) -> list[Site]:
    """The MLP that every token passes beside the routed experts, unless its width is 0."""
    return mlp(config, width, path, (Role.SHARED_EXPERT_IN, Role.SHARED_EXPERT_OUT)) if width else []


def moe(
    config: Config, width: int, path: str = "mlp.experts", router: str = "mlp.gate", alternating: bool = False
) -> list[Site]:
    """A router and its experts."""
    first, second = mlp(config, width, path, (Role.EXPERTS_IN, Role.EXPERTS_OUT))
    gate, up = first.modules.values()
    return [
        linear(Role.ROUTER, router, config.hidden, config.experts),
        replace(
            first,
            experts=config.experts,
            modules={"gate_up_proj": first.outputs.interleaved(width) if alternating else first.outputs},
            aliases={**first.modules, "w1": gate, "w3": up},
        ),
        replace(second, experts=config.experts, aliases={"w2": second.outputs}),
    ]


def model(
    config: Config,
    layer: Callable[[int], list[Site]],
    *,
    storage: ExpertStorage | None = None,
    multimodal_prefixes: Prefixes = _MULTIMODAL,
    tied: bool = False,
    others: Sequence[Site] = (),
) -> ModelSpec:
    """The embedding, the sites that `layer` gives for each layer's number, the head, and `others` such as towers."""
    hidden, vocabulary, storage = config.hidden, config.integer("vocab_size"), storage or ExpertStorage()
    tied = config.boolean("tie_word_embeddings", tied)
    sites = [replace(linear(Role.EMBEDDING, EMBEDDING, vocabulary, hidden), transposed=True, shares_weights=tied)]
    for number in range(config.layers):
        for site in layer(number):
            transposed = bool(site.experts) and storage.transposed
            path = f"{LAYERS}.{number}.{site.path}".removesuffix(".")
            sites.append(replace(site, layer=number, path=path, transposed=transposed))
    sites += [replace(linear(Role.HEAD, HEAD, hidden, vocabulary), shares_weights=tied), *others]
    return ModelSpec(
        family=config.document["model_type"],
        sites=tuple(sites),
        layers=config.layers,
        heads=config.heads,
        tied=tied,
        multimodal=config.multimodal,
        prefixes=multimodal_prefixes if config.multimodal else Prefixes(),
        storage=storage,
        config=config.document,
    )
