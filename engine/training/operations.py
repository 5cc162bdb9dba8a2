"""The transformer's operations for whole sequences, without a cache, so that autograd can follow them."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from layerswarm.engine import transformer
from layerswarm.engine.ngrams import table_rows
from layerswarm.engine.operations import DeltaVectors
from layerswarm.engine.pytorch.backend import AdaptedOperations
from layerswarm.engine.pytorch.device import Resident
from layerswarm.engine.pytorch.lora import AdaptedRows, Updates
from layerswarm.engine.pytorch.matrices import Product
from layerswarm.engine.pytorch.sparse import block_means, choose_tokens
from layerswarm.engine.pytorch.streams import convolve_last
from layerswarm.engine.training.delta_net import scan_sequence
from layerswarm.engine.weights.tables import Table
from layerswarm.engine.weights.units import Weights
from layerswarm.model.spec import Indexer
from layerswarm.protocol.attachments import TaskInput
from layerswarm.protocol.tensors import Floats


class SequenceOperations(AdaptedOperations):
    """The batch holds a task's sequences, one after another, which all have the same adapter."""

    def __init__(self, weights: Weights, resident: Resident[Product], inputs: TaskInput, updates: Updates) -> None:
        super().__init__(weights, (), resident, [AdaptedRows(0, sum(inputs.lengths), updates)])
        self._lengths = list(inputs.lengths)
        self._ids = inputs.ids
        self._all_positions = torch.cat([self._range(length) for length in inputs.lengths])
        self._sparse_masks: list[Tensor | None] = []  # for each sequence, of the latest indexer's choice

    def _positions(self) -> Tensor:
        return self._all_positions

    def _by_extension(self, x: Tensor) -> Sequence[Tensor]:
        return torch.split(x, self._lengths)

    def _attend(self, q: Tensor, new: Tensor, layer: int, sinks: Floats | None) -> Tensor:
        own = self._spec.layers[layer]
        masks = self._sparse_masks if own.indexer else (self._mask(count, own.window, sinks) for count in self._lengths)
        sequences = zip(self._by_extension(q), torch.split(new, self._lengths, 1), masks, strict=True)
        return torch.cat([self._attend_within(*each, layer, has_sinks=sinks is not None) for each in sequences])

    def _attend_within(self, q: Tensor, new: Tensor, mask: Tensor | None, layer: int, *, has_sinks: bool) -> Tensor:
        spec = self._spec
        heads = spec.kv_heads_of(spec.layers[layer].state_kind)
        count = len(q)
        queries = q.reshape(1, count, spec.heads, heads.size).transpose(1, 2)
        held = new.reshape(len(new), count, heads.count, heads.size).transpose(1, 2)
        held = held.repeat_interleave(spec.heads // heads.count, 1)  # [keys and values, heads, tokens, size]
        if has_sinks:  # a sink is one more key, whose score is its mask and whose value is zero
            held = functional.pad(held, (0, 0, 0, 1))
        attended = functional.scaled_dot_product_attention(
            queries, held[:1], held[-1:], mask, is_causal=mask is None, scale=transformer.score_scale(spec)
        )
        return attended.transpose(1, 2).reshape(count, -1)

    def _mask(self, count: int, window: int, sinks: Floats | None) -> Tensor | None:
        """Return what is added to the scores, or None if attention is only causal."""
        if sinks is None and not 0 < window < count:
            return None
        distance = self._range(count)[:, None] - self._range(count)
        mask = torch.where((distance < 0) | (distance >= (window or count)), -torch.inf, 0.0)
        if sinks is None:
            return mask
        scores = self._vector(sinks)[..., None, None].expand(-1, -1, count, 1)
        return torch.cat([mask.expand(1, self._spec.heads, -1, -1), scores], -1)

    def pool_keys(self, k: Tensor, layer: int) -> Tensor:
        indexer = self._spec.layers[layer].indexer
        assert indexer is not None
        return torch.cat([block_means(each, indexer.block) for each in self._by_extension(k)])

    @torch.no_grad()
    def select(self, q: Tensor, k: Tensor, weights: Tensor | None, layer: int) -> None:
        indexer = self._spec.layers[layer].indexer
        assert indexer is not None
        by_head = [None] * len(self._lengths) if weights is None else self._by_extension(weights)
        sequences = zip(self._by_extension(q), self._by_extension(k), by_head, strict=True)
        self._sparse_masks = [self._sparse_mask(indexer, *each) for each in sequences]

    def _sparse_mask(self, indexer: Indexer, q: Tensor, k: Tensor, weights: Tensor | None) -> Tensor | None:
        count = len(q)
        if count // indexer.block <= indexer.budget // indexer.block:
            return None
        places = choose_tokens(indexer, q, k[indexer.block - 1 :: indexer.block], weights, self._range(count))
        mask = q.new_full((count, count + 1), -torch.inf)  # the last column takes the empty places
        return mask.scatter_(1, places % (count + 1), 0.0)[:, :count]

    def attend_selected(self, q: Tensor, q_rope: Tensor | None, k: Tensor, v: Tensor, layer: int) -> Tensor:
        return self.attend(q, k, v, layer, None) if q_rope is None else self.attend_latent(q, q_rope, k, v, layer)

    def look_up(self, table: Table, layer: int) -> Tensor:
        ngrams = self._spec.layers[layer].ngrams
        assert ngrams is not None
        sequences = np.split(np.array(self._ids), np.cumsum(self._lengths)[:-1])
        rows = np.concatenate([table_rows(ngrams, ids.tolist(), 0, len(ids)) for ids in sequences])
        return torch.from_numpy(table.rows(rows.ravel()).reshape(len(rows), ngrams.width)).to(self._resident.device)

    def convolve(self, x: Tensor, taps: Floats, layer: int) -> Tensor:
        ngrams = self._spec.layers[layer].ngrams
        assert ngrams is not None
        return torch.cat([convolve_last(ngrams, rows, self._vector(taps), len(rows)) for rows in self._by_extension(x)])

    def scan(self, qkv: Tensor, strength: Tensor, step: Tensor, layer: int, vectors: DeltaVectors) -> Tensor:
        net = self._spec.layers[layer].delta_net
        assert net is not None
        log_decays = self._vector(vectors.decay_rate) * functional.softplus(step + self._vector(vectors.step_bias))
        sequences = zip(*map(self._by_extension, (qkv, strength, log_decays)), strict=True)
        return torch.cat([scan_sequence(net, self._vector(vectors.conv), *each) for each in sequences])
