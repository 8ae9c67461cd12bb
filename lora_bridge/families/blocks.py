"""The attention, MLP and expert blocks that families are composed of."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import replace

from ..algebra.layout import Layout
from ..spec import Consumers, ExpertStorage, ModelSpec, Role, Site, Split
from .config import Config


def linear(role: Role, name: str, inputs: int, outputs: int, megatron: str, split: Split, part: str = "out") -> Site:
    path, _, leaf = name.rpartition(".")
    layout = Layout.of(**{part: outputs})
    return Site(role, path, inputs, {leaf: layout}, layout, megatron, split)


def attention(config: Config, head_dim: int | None = None, gated: bool = False, parts: str = "qkv") -> list[Site]:
    """Grouped-query attention. `head_dim` is the family's default; `gated` doubles q_proj with an output gate."""
    heads = config.heads
    groups = config.size("num_key_value_heads", default=heads)
    if heads % groups:
        raise config.invalid("num_key_value_heads", f"a divisor of the {heads} attention heads")
    size = config.size("head_dim", default=head_dim or max(config.hidden // heads, 1))
    per_group = heads // groups * size
    fused = Layout.of(groups, q=per_group, q_gate=per_group * gated, **dict.fromkeys(parts[1:], size))
    modules = {"q_proj": Layout.of(heads, q=size, q_gate=size * gated)}
    modules |= {f"{part}_proj": fused.only([part]) for part in parts[1:]}
    return [
        Site("qkv", "self_attn", config.hidden, modules, fused, "self_attention.linear_qkv", "rows"),
        _attention_output(config, heads * size),
    ]


def latent_attention(config: Config) -> list[Site]:
    """DeepSeek's multi-head latent attention."""
    hidden, heads = config.hidden, config.heads
    plain, rope, value = (config.size(name) for name in ("qk_nope_head_dim", "qk_rope_head_dim", "v_head_dim"))
    q_rank, kv_rank = config.size("q_lora_rank", default=0), config.size("kv_lora_rank")
    shapes: list[tuple[str, str, int, int]] = [("q_proj", "q_proj", hidden, heads * (plain + rope))]
    if q_rank:
        shapes = [
            ("q_a_proj", "q_down_proj", hidden, q_rank),
            ("q_b_proj", "q_up_proj", q_rank, heads * (plain + rope)),
        ]
    shapes += [
        ("kv_a_proj_with_mqa", "kv_down_proj", hidden, kv_rank + rope),
        ("kv_b_proj", "kv_up_proj", kv_rank, heads * (plain + value)),
    ]
    return [
        *(
            linear(
                "latent", f"self_attn.{leaf}", n, m, f"self_attention.linear_{to}", "none" if "down" in to else "rows"
            )
            for leaf, to, n, m in shapes
        ),
        _attention_output(config, heads * value),
    ]


def _attention_output(config: Config, inputs: int) -> Site:
    return linear("attention_out", "self_attn.o_proj", inputs, config.hidden, "self_attention.linear_proj", "columns")


def delta_net(config: Config, by_key_head: bool) -> list[Site]:
    """Gated DeltaNet. Qwen3-Next packs its projections by key head; Qwen3.5 keeps them apart."""
    key_heads, value_heads = config.size("linear_num_key_heads"), config.size("linear_num_value_heads")
    if value_heads % key_heads:
        raise config.invalid("linear_num_key_heads", f"a divisor of the {value_heads} value heads")
    keys, values = key_heads * config.size("linear_key_head_dim"), value_heads * config.size("linear_value_head_dim")
    fused = Layout.of(q=keys, k=keys, v=values, z=values, b=value_heads, a=value_heads)

    def projections(*groups: str) -> dict[str, Layout]:
        return {f"in_proj_{parts}": fused.only(set(parts)) for parts in groups}

    modules, aliases = projections("qkv", "z", "b", "a"), projections("q", "k", "v", "qkvz", "ba")
    if by_key_head:
        modules, aliases = {leaf: rows.dealt(key_heads) for leaf, rows in projections("qkvz", "ba").items()}, {}
    return [
        Site("delta", "linear_attn", config.hidden, modules, fused, "self_attention.in_proj", "parts", aliases),
        linear("delta", "linear_attn.out_proj", values, config.hidden, "self_attention.out_proj", "columns"),
    ]


def mlp(config: Config, width: int, path: str = "mlp", role: Role = "mlp", megatron: str = "mlp") -> list[Site]:
    modules = {"gate_proj": Layout.of(gate=width), "up_proj": Layout.of(up=width)}
    return [
        Site(role, path, config.hidden, modules, Layout.of(gate=width, up=width), f"{megatron}.linear_fc1", "parts"),
        linear(role, f"{path}.down_proj", width, config.hidden, f"{megatron}.linear_fc2", "columns", part="down"),
    ]


def shared_expert(config: Config, width: int, path: str) -> list[Site]:
    return mlp(config, width, path, "shared", "mlp.shared_experts") if width else []


def moe(
    config: Config, width: int, path: str = "mlp.experts", router: str = "mlp.gate", alternating: bool = False
) -> list[Site]:
    """A router and its experts."""
    first, second = (
        replace(site, experts=config.experts) for site in mlp(config, width, path, "experts", "mlp.experts")
    )
    gate, up = first.modules.values()
    return [
        linear("router", router, config.hidden, config.experts, "mlp.router", "none"),
        replace(
            first,
            modules={"gate_up_proj": first.fused.dealt(width if alternating else 1)},
            aliases={**first.modules, "w1": gate, "w3": up},
        ),
        replace(second, aliases={"w2": second.fused}),
    ]


def model(
    config: Config,
    layer: Callable[[int], list[Site]],
    *,
    storage: ExpertStorage | None = None,
    consumers: Consumers | None = None,
    legacy_names: Mapping[str, str] | None = None,
    multimodal_prefixes: tuple[str, str] = ("model.language_model.", ""),
    tied: bool = False,
) -> ModelSpec:
    """The embedding, the sites of each layer, and the head."""
    hidden, vocabulary = config.hidden, config.size("vocab_size")
    sites = [linear("embedding", "embed_tokens", vocabulary, hidden, "embedding.word_embeddings", "columns")]
    for number in range(config.layers):
        sites += [replace(site, layer=number, path=f"layers.{number}.{site.path}") for site in layer(number)]
    sites.append(linear("head", "lm_head", hidden, vocabulary, "output_layer", "rows"))
    body_prefix, head_prefix = multimodal_prefixes if config.multimodal else ("model.", "")
    return ModelSpec(
        family=config.document["model_type"],
        sites=tuple(sites),
        layers=config.layers,
        heads=config.heads,
        tied=config.flag("tie_word_embeddings", tied),
        multimodal=config.multimodal,
        body_prefix=body_prefix,
        head_prefix=head_prefix,
        storage=storage or ExpertStorage(),
        consumers=consumers or Consumers(),
        legacy_names=legacy_names or {},
        config=config.document,
    )
