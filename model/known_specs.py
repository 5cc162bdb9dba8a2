"""Specs of well-known models whose configs are gated, for planning."""

import re

from layerswarm.model.families.registry import read_spec
from layerswarm.model.spec import ModelSpec

# Layers, hidden size, MLP width and heads
_LLAMA_3_1 = {"8": (32, 4096, 14336, 32), "70": (80, 8192, 28672, 64), "405": (126, 16384, 53248, 128)}


def built_in(name: str) -> tuple[str, ModelSpec] | None:
    """Return the hub name and the spec, for a name such as `llama-3.1-8b` or its hub name."""
    match = re.fullmatch(r"(meta-llama/)?(?:meta-)?llama[- ]?3\.1[- :](8|70|405)b(-instruct)?", name.strip().lower())
    if match is None:
        return None
    keys = "num_hidden_layers", "hidden_size", "intermediate_size", "num_attention_heads"
    config = {
        "model_type": "llama",
        "vocab_size": 128_256,
        "num_key_value_heads": 8,
        "max_position_embeddings": 131_072,
    }
    hub_name = name.strip() if match[1] else f"meta-llama/Llama-3.1-{match[2]}B-Instruct"
    config.update(zip(keys, _LLAMA_3_1[match[2]], strict=True))
    spec, _ = read_spec(config)
    return hub_name, spec
