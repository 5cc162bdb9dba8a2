"""Small models with every kind of block that a GPU has kernels for."""

from msgspec.structs import replace

from layerswarm.model.spec import DeltaNet, Experts, KvHeads, LatentAttention, LayerSpec, ModelSpec, Rope

_ROPE = Rope(1e4, 64)
_DENSE = ModelSpec(
    family="llama",
    layers=(LayerSpec(_ROPE),) * 2,
    vocab_size=1000,
    context=4096,
    hidden_size=512,
    heads=8,
    kv_heads=2,
    head_dim=64,
    mlp_width=1024,
    norm_eps=1e-5,
    tied_head=True,
)
_EXPERTS = Experts(16, 4, 256, renormalised=True)
_MXFP4 = replace(_EXPERTS, mxfp4=True)
_SHARED = replace(_EXPERTS, shared_width=256, shared_gate=True)
_GROUPED = replace(_EXPERTS, sigmoid=True, groups=4, chosen_groups=2, scale=2.5, shared_width=256)
_BESIDE = replace(_EXPERTS, beside_mlp=True)
_LATENT = LayerSpec(Rope(1e4, 64, interleaved=True), latent=LatentAttention(256, 512, 64, 64, 64, 1e-6))

SPECS = {
    "dense": _DENSE,
    "experts": replace(_DENSE, family="qwen3_moe", layers=(LayerSpec(_ROPE, experts=_EXPERTS),) * 2, qk_norm=True),
    "sinks": replace(
        _DENSE,
        family="gpt_oss",
        layers=(LayerSpec(_ROPE, 128, _MXFP4), LayerSpec(_ROPE, experts=_MXFP4)),
        activation="clamped_swiglu",
        sinks=True,
        mlp_bias=True,
    ),
    "recurrent": replace(
        _DENSE,
        family="qwen3_5_moe_text",
        layers=(LayerSpec(None, delta_net=DeltaNet(2, 4, 128, 128, 4)), LayerSpec(Rope(1e4, 16), experts=_SHARED)),
        qk_norm=True,
        attention_gate=True,
    ),
    "latent": replace(_DENSE, family="deepseek_v3", layers=(_LATENT, replace(_LATENT, experts=_GROUPED))),
    "windows": replace(
        _DENSE,
        family="gemma4_text",
        layers=(LayerSpec(_ROPE, 128), LayerSpec(_ROPE, 0, _BESIDE, KvHeads(1, 128, value_from_key=True))),
        activation="gelu_tanh",
        qk_norm=True,
        output_norms=True,
        value_norm=True,
        layer_scale=True,
        logit_cap=30.0,
    ),
}


def narrowed(spec: ModelSpec, width: int) -> ModelSpec:
    """Return one of these with the same blocks, for a device that is slow. `width` is a multiple of 128."""
    layers = tuple(
        replace(
            layer,
            experts=layer.experts
            and replace(layer.experts, width=64, shared_width=min(64, layer.experts.shared_width)),
            latent=layer.latent and replace(layer.latent, query_rank=64, rank=64),
            delta_net=layer.delta_net and DeltaNet(1, 2, 64, 64, 4),
        )
        for layer in spec.layers
    )
    return replace(spec, layers=layers, hidden_size=width, mlp_width=width, heads=width // 64, kv_heads=width // 128)
