"""The transformer in plain torch: the readable reference, and the backend for `float32`."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from layerswarm.engine import transformer
from layerswarm.engine.kv import Extension
from layerswarm.engine.packing import Matrix
from layerswarm.engine.rope import frequencies, magnitude
from layerswarm.engine.weights import Weights
from layerswarm.model.formats import LANES, PAGE_TOKENS, TORCH_QUERY_TOKENS, round_up
from layerswarm.model.spec import Activation, Experts, Rope
from layerswarm.protocol.tensors import Floats
from layerswarm.protocol.units import Range

warnings.filterwarnings("ignore", "The given NumPy array is not writable", module=__name__)  # weights are only read

_UNPACKED_VALUES = 1 << 20  # weights stay packed, but for so many at a time


@dataclass(frozen=True)
class Choices:
    experts: Tensor  # [tokens, chosen]
    shares: Tensor  # [tokens, chosen]


class TorchOperations:
    def __init__(self, weights: Weights, extensions: Sequence[Extension] = ()) -> None:
        self._spec, self._extensions = weights.spec, extensions
        self._dtype = torch.float32 if weights.precision == "float32" else torch.bfloat16

    def norm(self, x: Tensor, weight: Floats, bias: Floats | None) -> Tensor:
        gains, eps = torch.from_numpy(weight[0]), self._spec.norm_eps
        runs = x.reshape(len(x), -1, len(gains))
        if bias is None:
            return functional.rms_norm(runs, [len(gains)], gains, eps).flatten(1)
        return functional.layer_norm(runs, [len(gains)], gains, torch.from_numpy(bias[0]), eps).flatten(1)

    def linear(self, x: Tensor, matrix: Matrix, bias: Floats | None, choices: Choices | None = None) -> Tensor:
        def apply(rows: Tensor, copy: int) -> Tensor:
            step = matrix.rows if matrix.format == "float32" else max(1, _UNPACKED_VALUES // matrix.columns)
            slabs = (matrix.unpack(slice(first, first + step), copy) for first in range(0, matrix.rows, step))
            out = torch.cat([functional.linear(rows, torch.from_numpy(slab)) for slab in slabs], -1)
            return out if bias is None else out + torch.from_numpy(bias[copy])

        if choices is None:
            return apply(x, 0)
        out, experts = x.new_empty(len(x), matrix.rows), choices.experts.flatten()
        for expert in set(experts.tolist()):
            out[experts == expert] = apply(x[experts == expert], expert)
        return out

    def split(self, x: Tensor, widths: Sequence[int]) -> Sequence[Tensor]:
        return torch.split(x, list(widths), -1)

    def rotate(self, x: Tensor, rope: Rope) -> Tensor:
        positions = torch.cat([torch.arange(each.position, each.position + each.tokens) for each in self._extensions])
        angles = positions[:, None, None] * torch.from_numpy(frequencies(rope))  # [tokens, 1, dims / 2]
        cos, sin = angles.cos() * magnitude(rope), angles.sin() * magnitude(rope)
        heads, half = x.reshape(len(x), -1, self._spec.head_dim), rope.dims // 2
        low, high, rest = heads[..., :half], heads[..., half : 2 * half], heads[..., 2 * half :]
        return torch.cat([low * cos - high * sin, high * cos + low * sin, rest], -1).flatten(1)

    def attend(self, q: Tensor, k: Tensor, v: Tensor, layer: int, sinks: Floats | None) -> Tensor:
        spans = [
            Extension(cache, position + first, min(TORCH_QUERY_TOKENS, tokens - first))
            for cache, position, tokens in self._extensions
            for first in range(0, tokens, TORCH_QUERY_TOKENS)
        ]
        queries, keys, values = (torch.split(x, [span.tokens for span in spans]) for x in (q, k, v))
        return torch.cat(
            [self._attend_one(*each, layer, sinks) for each in zip(spans, queries, keys, values, strict=True)]
        )

    def _attend_one(
        self, extension: Extension, q: Tensor, k: Tensor, v: Tensor, layer: int, sinks: Floats | None
    ) -> Tensor:
        spec, (cache, position, count) = self._spec, extension
        window = spec.layers[layer].window or position + count
        first_page = max(0, position - window + 1) // PAGE_TOKENS
        shape = (-1, 2, PAGE_TOKENS, spec.kv_heads, round_up(spec.head_dim, LANES))
        pages = [
            torch.from_numpy(page).view(self._dtype).view(shape)[layer - cache.layers[0], ..., : spec.head_dim]
            for page in cache.pages[first_page:]
        ]
        new = torch.stack([k, v]).reshape(2, count, spec.kv_heads, spec.head_dim)
        for row in range(count):
            page, slot = divmod(position + row, PAGE_TOKENS)
            pages[page - first_page][:, slot] = new[:, row]
        held = torch.arange(first_page * PAGE_TOKENS, position + count)
        keys, values = torch.cat(pages, 1)[:, : len(held)].float()

        queries = q.reshape(count, spec.kv_heads, -1, spec.head_dim) * transformer.score_scale(spec)
        scores = torch.einsum("tkgd,skd->tkgs", queries, keys).flatten(1, 2)  # [tokens, heads, held]
        distance = torch.arange(position, position + count)[:, None, None] - held
        scores = scores.masked_fill((distance < 0) | (distance >= window), -torch.inf)
        if sinks is not None:
            scores = torch.cat([scores, torch.from_numpy(sinks)[..., None].expand(count, -1, 1)], -1)
        shares = scores.softmax(-1)[..., : len(held)].reshape(count, spec.kv_heads, -1, len(held))
        return torch.einsum("tkgs,skd->tkgd", shares, values).flatten(1)

    def activate(self, x: Tensor, up: Tensor | None, activation: Activation) -> Tensor:
        if activation == "clamped_swiglu" and up is not None:
            gate = x.clamp(max=7)
            return (up.clamp(-7, 7) + 1) * gate * torch.sigmoid(1.702 * gate)
        curved = functional.silu(x) if activation == "silu" else functional.gelu(x, approximate="tanh")
        return curved if up is None else curved * up

    def soft_cap(self, x: Tensor, cap: float) -> Tensor:
        return cap * torch.tanh(x / cap)

    def add(self, x: Tensor, y: Tensor) -> Tensor:
        return x + y

    def settle(self, x: Tensor) -> Tensor:
        return x.to(self._dtype).float()

    def choose(self, scores: Tensor, experts: Experts) -> Choices:
        shares, chosen = scores.softmax(-1).topk(experts.chosen)
        return Choices(chosen, shares / shares.sum(-1, keepdim=True) if experts.renormalised else shares)

    def spread(self, x: Tensor, choices: Choices) -> Tensor:
        return x.repeat_interleave(choices.experts.shape[1], 0)

    def mix(self, x: Tensor, choices: Choices) -> Tensor:
        return (x.reshape(*choices.shares.shape, -1) * choices.shares[..., None]).sum(1)


class TorchBackend:
    name = "torch-cpu"

    def __init__(self, weights: Weights, threads: int) -> None:
        self._weights = weights
        torch.set_num_threads(threads)

    def run_layers(self, layers: Range, extensions: Sequence[Extension], hidden: Floats) -> Floats:
        operations, x = TorchOperations(self._weights, extensions), torch.from_numpy(hidden)
        for index in range(*layers):
            x = transformer.run_layer(operations, self._weights, index, x)
        return x.numpy()

    def run_head(self, hidden: Floats) -> Floats:
        return transformer.run_head(TorchOperations(self._weights), self._weights, torch.from_numpy(hidden)).numpy()

    def close(self) -> None:
        pass
