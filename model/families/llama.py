"""Llama, and the many models that share its `model_type`."""

from msgspec.structs import replace

from layerswarm.model.families.config import Config
from layerswarm.model.families.decoder import read_decoder
from layerswarm.model.families.family import Family
from layerswarm.model.spec import ModelSpec


def _read_llama(config: Config) -> ModelSpec:
    config.require("rope_interleaved", False)
    return replace(read_decoder(config), mlp_bias=config.flag("mlp_bias", False))


FAMILIES = {"llama": Family(_read_llama)}
