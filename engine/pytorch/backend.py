"""The transformer in plain torch: the readable reference, and the backend for `float32` and for most GPUs."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from layerswarm.common.units import Range
from layerswarm.engine import transformer
from layerswarm.engine.kv_cache import Extension, KvCache, new_states
from layerswarm.engine.layer_state import HostMemory
from layerswarm.engine.pytorch.device import DeviceCache, Resident, computing_on
from layerswarm.engine.pytorch.matrices import Product, in_place, on_device
from layerswarm.engine.rope import frequencies, magnitude
from layerswarm.engine.weights.packing import Matrix
from layerswarm.engine.weights.units import Weights
from layerswarm.model.formats import LANES, PAGE_TOKENS, TORCH_QUERY_TOKENS, round_up
from layerswarm.model.spec import Activation, Experts, Rope, StateKind
from layerswarm.protocol.tensors import Floats


@dataclass(frozen=True)
class Choices:
    """The experts that each token chose, and their weights in its output."""

    experts: Tensor  # [tokens, chosen]
    shares: Tensor  # [tokens, chosen]


def choose_experts(scores: Tensor, experts: Experts) -> Choices:
    shares, chosen = scores.softmax(-1).topk(experts.chosen)
    if experts.renormalised:
        shares = shares / shares.sum(-1, keepdim=True)
    return Choices(chosen, shares)


def mix_experts(x: Tensor, choices: Choices) -> Tensor:
    return (x.reshape(*choices.shares.shape, -1) * choices.shares[..., None]).sum(1)


class TorchOperations:
    """The transformer's `Operations` for one batch, computed at once in plain torch."""

    def __init__(
        self, weights: Weights, extensions: Sequence[Extension] = (), resident: Resident[Product] | None = None
    ) -> None:
        self._spec = weights.spec
        self._extensions = extensions
        self._resident = resident or Resident(weights, torch.device("cpu"), in_place)
        self._vector = self._resident.vector
        self._range = partial(torch.arange, device=self._resident.device)
        self._dtype = torch.float32 if weights.precision == "float32" else torch.bfloat16

    def norm(self, x: Tensor, weight: Floats, bias: Floats | None) -> Tensor:
        gains = self._vector(weight)[0]
        eps = self._spec.norm_eps
        runs = x.reshape(len(x), -1, len(gains))
        if bias is None:
            return functional.rms_norm(runs, [len(gains)], gains, eps).flatten(1)
        return functional.layer_norm(runs, [len(gains)], gains, self._vector(bias)[0], eps).flatten(1)

    def linear(self, x: Tensor, matrix: Matrix, bias: Floats | None, choices: Choices | None = None) -> Tensor:
        def apply(rows: Tensor, copy: int) -> Tensor:
            out = self._resident.matrix(matrix)(rows, copy)
            return out if bias is None else out + self._vector(bias)[copy]

        if choices is None:
            return apply(x, 0)
        out = x.new_empty(len(x), matrix.rows)
        experts = choices.experts.flatten()
        for expert in set(experts.tolist()):
            out[experts == expert] = apply(x[experts == expert], expert)
        return out

    def split(self, x: Tensor, widths: Sequence[int]) -> Sequence[Tensor]:
        return torch.split(x, list(widths), -1)

    def rotate(self, x: Tensor, rope: Rope) -> Tensor:
        positions = torch.cat([self._range(each.position, each.position + each.tokens) for each in self._extensions])
        angles = positions[:, None, None] * self._vector(frequencies(rope))  # [tokens, 1, dims / 2]
        cos = angles.cos() * magnitude(rope)
        sin = angles.sin() * magnitude(rope)
        heads = x.reshape(len(x), -1, self._spec.head_dim)
        half = rope.dims // 2
        low = heads[..., :half]
        high = heads[..., half : 2 * half]
        rest = heads[..., 2 * half :]
        return torch.cat([low * cos - high * sin, high * cos + low * sin, rest], -1).flatten(1)

    def attend(self, q: Tensor, k: Tensor, v: Tensor, layer: int, sinks: Floats | None) -> Tensor:
        spans = [
            Extension(cache, position + first, min(TORCH_QUERY_TOKENS, tokens - first))
            for cache, position, tokens in self._extensions
            for first in range(0, tokens, TORCH_QUERY_TOKENS)
        ]
        queries, keys, values = (torch.split(x, [span.tokens for span in spans]) for x in (q, k, v))
        rank = self._spec.state_rank(layer)
        kind = self._spec.layers[layer].state_kind
        attended = []
        for span, span_q, span_k, span_v in zip(spans, queries, keys, values, strict=True):
            attended.append(self._attend_one(span, span_q, span_k, span_v, kind, rank, sinks))
        return torch.cat(attended)

    def _attend_one(
        self, extension: Extension, q: Tensor, k: Tensor, v: Tensor, kind: StateKind, rank: int, sinks: Floats | None
    ) -> Tensor:
        spec = self._spec
        cache, position, count = extension
        state = cache.states[kind]
        place = state.ranks.index(rank)
        window = kind.window or position + count
        first_page = max(0, position - window + 1) // PAGE_TOKENS
        shape = (-1, 2, PAGE_TOKENS, spec.kv_heads, round_up(spec.head_dim, LANES))
        pages = [
            torch.as_tensor(page).view(self._dtype).view(shape)[place, ..., : spec.head_dim]
            for page in state.pages[first_page:]
        ]
        new = torch.stack([k, v]).reshape(2, count, spec.kv_heads, spec.head_dim)
        for row in range(count):
            page, slot = divmod(position + row, PAGE_TOKENS)
            pages[page - first_page][:, slot] = new[:, row]
        held = self._range(first_page * PAGE_TOKENS, position + count)
        keys, values = torch.cat(pages, 1)[:, : len(held)].float()

        queries = q.reshape(count, spec.kv_heads, -1, spec.head_dim) * transformer.score_scale(spec)
        scores = torch.einsum("tkgd,skd->tkgs", queries, keys).flatten(1, 2)  # [tokens, heads, held]
        distance = self._range(position, position + count)[:, None, None] - held
        scores = scores.masked_fill((distance < 0) | (distance >= window), -torch.inf)
        if sinks is not None:
            scores = torch.cat([scores, self._vector(sinks)[..., None].expand(count, -1, 1)], -1)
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
        return choose_experts(scores, experts)

    def spread(self, x: Tensor, choices: Choices) -> Tensor:
        return x.repeat_interleave(choices.experts.shape[1], 0)

    def mix(self, x: Tensor, choices: Choices) -> Tensor:
        return mix_experts(x, choices)


class TorchBackend:
    """Runs layers in plain torch. On the CPU, unless `low_bits` is given, it reads weights where they are mapped."""

    name = "torch-cpu"

    def __init__(self, weights: Weights, threads: int, device: str = "cpu", low_bits: bool | None = None) -> None:
        self._weights = weights
        self._device = torch.device(device)
        self.name = f"torch-{self._device.type}"
        torch.set_num_threads(threads)
        bring: Callable[[Matrix], Product] = in_place
        if device != "cpu" or low_bits is not None:
            bring = partial(on_device, device=self._device, low_bits=low_bits is not False)
        with computing_on(self._device):
            self._resident = Resident(weights, self._device, bring)

    def new_cache(self, layers: Range) -> KvCache:
        if self._device.type != "cpu":
            return DeviceCache(self._weights, layers, self._device)
        return KvCache(layers, new_states(self._weights.spec, layers, self._weights.precision, HostMemory()))

    def run_layers(self, layers: Range, extensions: Sequence[Extension], hidden: Floats) -> Floats:
        with computing_on(self._device):
            operations = TorchOperations(self._weights, extensions, self._resident)
            x = torch.from_numpy(hidden).to(self._device)
            for index in range(*layers):
                x = transformer.run_layer(operations, self._weights, index, x)
            return x.cpu().numpy()

    def run_head(self, hidden: Floats) -> Floats:
        with computing_on(self._device):
            operations = TorchOperations(self._weights, (), self._resident)
            x = torch.from_numpy(hidden).to(self._device)
            return transformer.run_head(operations, self._weights, x).cpu().numpy()

    def close(self) -> None:
        pass
