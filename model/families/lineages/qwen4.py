"""Qwen4 and Qwen3.8-Flash-Next: Qwen3.5 with several residual streams, a block indexer and a table of n-grams."""

from functools import partial
from typing import Annotated

from msgspec import Meta
from msgspec.structs import replace

from layerswarm.common.errors import LocalError
from layerswarm.model.families import ngrams
from layerswarm.model.families.config import Config
from layerswarm.model.families.decoder import with_experts, wrapped
from layerswarm.model.families.family import Family
from layerswarm.model.families.lineages.qwen_next import HYBRID_NAMES, read_hybrid, read_qwen_experts
from layerswarm.model.spec import Indexer, ModelSpec, Ngrams, ResidualStreams

_MAX_STREAMS = 16
_BLOCK_SIZES = (1, 2, 4, 8, 16, 32, 64)  # a block must lie within a page of the cache
_TokenId = Annotated[int, Meta(ge=0)]


def _mixer_names(role: str, module: str) -> dict[str, str]:
    return {
        f"{role}_norm": f"{module}.hc_norm",
        f"{role}_mix_down": f"{module}.input_mix_weight_down {module}.block_inject_weight",
        f"{role}_mix_up": f"{module}.input_mix_weight_up",
    }


_NAMES = {
    **HYBRID_NAMES,
    **_mixer_names("attention", "attn_hyper_connection"),
    **_mixer_names("mlp", "mlp_hyper_connection"),
    **_mixer_names("final", "hyper_connection_mixer"),
    "index_qk": "self_attn.indexer.index_qk_proj",
    "index_q_norm": "self_attn.indexer.q_layernorm",
    "index_k_norm": "self_attn.indexer.k_layernorm",
    "table": "ple.ple_embedding.ngram_embedding",
    "hash_multipliers": "ple.ple_embedding.layer_multipliers",
    "hash_sizes": "ple.ple_embedding.ngram_heads_vocab_sizes",
    "hash_offsets": "ple.ple_embedding.ngram_heads_offsets",
    "ngram_kv": "ple.key_proj ple.value_proj",
    "ngram_key_norm": "ple.norm_key",
    "ngram_query_norm": "ple.norm_query",
    "ngram_conv_norm": "ple.norm_conv",
    "ngram_conv": "ple.conv1d",
}


def _read_indexer(config: Config, heads: int | None) -> Indexer:
    """Without `heads`, the family has no defaults."""
    config.require("indexer_kv_heads", 1)
    indexer = Indexer(
        heads=config.size("indexer_n_heads", heads),
        size=config.size("indexer_head_dim", heads and 256),
        budget=config.size("indexer_budget", heads and 2048),
        block=config.size("indexer_compress_ratio", heads and 4),
    )
    if indexer.block not in _BLOCK_SIZES:
        config.refuse("indexer_compress_ratio", "only powers of two up to 64")
    if indexer.budget % indexer.block:
        raise LocalError(f"config.json has an indexer_budget of {indexer.budget} for blocks of {indexer.block}.")
    return indexer


def _read_trunk(config: Config, family: str, indexer_heads: int | None, mlp_width: int) -> ModelSpec:
    config.pass_over("mtp", "num_mtp_layers", "mtp_layer_types", "number_of_conv_states")
    spec = read_hybrid(config, family, may_gate_by_sigmoid=True, num_key_value_heads=2, intermediate_size=mlp_width)
    streams = ResidualStreams(config.size("hc_count", 4), config.size("hc_lowrank", 320))
    if not 2 <= streams.count <= _MAX_STREAMS:
        config.refuse("hc_count", f"2 to {_MAX_STREAMS}")
    indexer = _read_indexer(config, indexer_heads)
    layers = tuple(layer if layer.delta_net else replace(layer, indexer=indexer) for layer in spec.layers)
    return replace(spec, layers=layers, streams=streams)


def _read_ngrams(config: Config, spec: ModelSpec, number: int, tables: int) -> Ngrams:
    """Read the settings of the table with this number, among so many."""
    length = config.size("ngram_size", 3)
    heads = (length - 1) * config.size("heads_per_ngram", 8)
    if not 1 <= heads <= ngrams.MAX_HEADS:
        raise LocalError(f"config.json has {heads} n-gram heads, but layerswarm supports 1 to {ngrams.MAX_HEADS}.")
    size, rest = divmod(config.size("ple_embed_dim", spec.hidden_size), heads)
    if rest:
        config.refuse("ple_embed_dim", f"only multiples of its {heads} n-gram heads")
    end_ids: int | list[int] = config.get("eos_token_id", _TokenId | list[_TokenId], [])
    end_id = next(iter(end_ids), None) if isinstance(end_ids, list) else end_ids
    if end_id is None or end_id >= spec.vocab_size:
        raise LocalError("config.json needs an eos_token_id within its vocabulary, at which n-grams begin anew.")
    head_rows = ngrams.primes_from(config.size("ngram_vocab_size_base", 20_000_000), (number + 1) * heads)[-heads:]
    padding = -sum(head_rows) % config.size("make_ngram_vocab_size_divisible_by", 128)
    rows = sum(head_rows) + padding
    shards = config.size("split_ngram_parts", 512)
    if shards * tables > ngrams.MAX_SHARDS:
        config.refuse("split_ngram_parts", f"at most {ngrams.MAX_SHARDS} for all tables together")
    conv_width = config.size("ple_conv_kernel_size", 4)
    if conv_width > ngrams.MAX_CONV_WIDTH:
        config.refuse("ple_conv_kernel_size", f"at most {ngrams.MAX_CONV_WIDTH}")
    return Ngrams(
        multipliers=ngrams.multipliers(config.count("seed", 1234), number, length, spec.vocab_size),
        head_rows=head_rows,
        size=size,
        end_id=end_id,
        conv_width=conv_width,
        rows=rows,
        shard_rows=-(-rows // shards),  # rounded up
    )


def _with_ngrams(spec: ModelSpec, config: Config) -> ModelSpec:
    counted_from_one = sorted(set[int](config.get("ple_layer_ids", list[int], [])))
    if len(counted_from_one) > ngrams.MAX_TABLES:
        config.refuse("ple_layer_ids", f"at most {ngrams.MAX_TABLES} layers")
    if not counted_from_one:
        config.pass_over("ngram_size", "heads_per_ngram", "ple_embed_dim", "ple_conv_kernel_size", "seed")
        config.pass_over("ngram_vocab_size_base", "make_ngram_vocab_size_divisible_by", "split_ngram_parts")
    layers = list(spec.layers)
    for number, layer_id in enumerate(counted_from_one):
        if not 1 <= layer_id <= len(layers) or layers[layer_id - 1].delta_net is None:
            config.refuse("ple_layer_ids", "only layers with linear attention, counted from 1")
        own = _read_ngrams(config, spec, number, len(counted_from_one))
        layers[layer_id - 1] = replace(layers[layer_id - 1], ngrams=own)
    return replace(spec, layers=tuple(layers))


def _read_dense(config: Config) -> ModelSpec:
    return _read_trunk(config, "qwen4_text", indexer_heads=16, mlp_width=12_288)


def _read_mixture(family: str, indexer_heads: int | None, config: Config) -> ModelSpec:
    experts = replace(read_qwen_experts(config, 512, 10), renormalised=config.flag("norm_topk_prob", True))
    spec = _read_trunk(config, family, indexer_heads, experts.width)
    return _with_ngrams(with_experts(spec, experts), config)


_read_moe = partial(_read_mixture, "qwen4_moe_text", 4)
_read_exp = partial(_read_mixture, "qwen4_exp_text", None)

FAMILIES = {
    "qwen4_text": Family(_read_dense, _NAMES),
    "qwen4": Family(wrapped(_read_dense), _NAMES),
    "qwen4_moe_text": Family(_read_moe, _NAMES),
    "qwen4_moe": Family(wrapped(_read_moe), _NAMES),
    "qwen4_exp_text": Family(_read_exp, _NAMES),
    "qwen4_exp": Family(wrapped(_read_exp), _NAMES),
}
