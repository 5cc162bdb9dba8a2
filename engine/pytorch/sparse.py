"""Sparse attention in plain torch. Gradients pass through the tokens of one write, and not through the choice."""

from collections.abc import Sequence

import torch
from torch import Tensor

from layerswarm.engine.kv_cache import Extension
from layerswarm.engine.layer_state import PagedState
from layerswarm.engine.transformer import score_scale
from layerswarm.model.formats import PAGE_TOKENS, TORCH_QUERY_TOKENS, sparse_page
from layerswarm.model.spec import Indexer, ModelSpec

_GATHERING_TOKENS = 4  # each has its own copy of the rows that it chose


def block_means(rows: Tensor, block: int) -> Tensor:
    """Give each row the mean of its block's. That of an unfinished block means nothing."""
    padded = torch.nn.functional.pad(rows, (0, 0, 0, -len(rows) % block))
    return torch.unflatten(padded, 0, (-1, block)).mean(1).repeat_interleave(block, 0)[: len(rows)]


def choose_tokens(indexer: Indexer, q: Tensor, keys: Tensor, weights: Tensor | None, positions: Tensor) -> Tensor:
    """Return the positions [tokens, places] that the tokens attend to, with -1 in a place that stays empty."""
    spans = [slice(first, first + TORCH_QUERY_TOKENS) for first in range(0, len(q), TORCH_QUERY_TOKENS)]
    return torch.cat(
        [_choose(indexer, q[some], keys, None if weights is None else weights[some], positions[some]) for some in spans]
    )


def _choose(indexer: Indexer, q: Tensor, keys: Tensor, weights: Tensor | None, positions: Tensor) -> Tensor:
    scores = torch.einsum("thd,sd->ths", torch.unflatten(q, 1, (indexer.heads, indexer.size)), keys).relu()
    scores = (scores if weights is None else scores * weights[..., None]).sum(1)
    whole_blocks = (positions[:, None] + 1) // indexer.block
    scores = scores.masked_fill(torch.arange(len(keys), device=q.device) >= whole_blocks, -torch.inf)
    best = scores.sort(descending=True, stable=True).indices[:, : indexer.budget // indexer.block]
    within = torch.arange(indexer.block, device=q.device)
    in_blocks = torch.where((best < whole_blocks)[..., None], best[..., None] * indexer.block + within, -1)
    unfinished = whole_blocks * indexer.block + within[:-1]
    return torch.cat([in_blocks.flatten(1), torch.where(unfinished <= positions[:, None], unfinished, -1)], 1)


class SparseLayer:
    """One layer's part of a stream's pages, for the tokens of one write."""

    def __init__(self, spec: ModelSpec, layer: int, extension: Extension, dtype: torch.dtype) -> None:
        kind = spec.layers[layer].state_kind
        state = extension.cache.states[kind]
        assert isinstance(state, PagedState)
        assert kind.indexer is not None
        place = state.ranks.index(spec.state_rank(layer))
        self._spec = spec
        self._kind = kind
        self._indexer = kind.indexer
        self._position = extension.position
        self._dtype = dtype
        self._sizes = sparse_page(spec, kind)
        self._pages = [torch.as_tensor(page).view(dtype).view(len(state.ranks), -1)[place] for page in state.pages]

    def _rows(self, first_column: int, width: int, first_page: int = 0) -> list[Tensor]:
        size = PAGE_TOKENS * self._sizes.row_values
        columns = slice(first_column, first_column + width)
        return [page[:size].view(PAGE_TOKENS, -1)[:, columns] for page in self._pages[first_page:]]

    def _extend(self, pages: Sequence[Tensor], first: int, new: Tensor) -> Tensor:
        """Write rows from this one on, and return all rows up to their end, as they are held."""
        rounded = new.detach().to(self._dtype)
        for number, row in enumerate(rounded):
            page, slot = divmod(first + number, len(pages[0]))
            pages[page][slot] = row
        earlier = torch.cat(list(pages))[:first].float()
        return torch.cat([earlier, new + (rounded.float() - new.detach())])

    def pool(self, k: Tensor) -> Tensor:
        first_page, first = divmod(self._position, PAGE_TOKENS)
        raw = self._extend(self._rows(self._sizes.kv_values, k.shape[1], first_page), first, k.detach())
        return block_means(raw, self._indexer.block)[first:]

    @torch.no_grad()
    def select(self, q: Tensor, k: Tensor, weights: Tensor | None) -> Tensor:
        indexer = self._indexer
        sizes = self._sizes
        regions = (page[PAGE_TOKENS * sizes.row_values :].view(sizes.slots, -1) for page in self._pages)
        pages = [region[: PAGE_TOKENS // indexer.block, : indexer.size] for region in regions]
        ends_of_blocks = k[(-self._position - 1) % indexer.block :: indexer.block]
        keys = self._extend(pages, self._position // indexer.block, ends_of_blocks)
        positions = torch.arange(self._position, self._position + len(q), device=q.device)
        return choose_tokens(indexer, q, keys, weights, positions)

    def attend(self, q: Tensor, new: Tensor, choices: Tensor) -> Tensor:
        """`new` has each token's keys and then its values, or what is both. Return [tokens, heads, head size]."""
        heads = self._spec.kv_heads_of(self._kind)
        held = self._extend(self._rows(0, new.shape[1]), self._position, new)
        held = torch.unflatten(held, 1, (-1, heads.count, heads.size))  # [held, keys and values, KV heads, size]
        queries = q.reshape(len(q), heads.count, -1, heads.size) * score_scale(self._spec)
        outputs = []
        for own, places in zip(*(torch.split(each, _GATHERING_TOKENS) for each in (queries, choices)), strict=True):
            chosen = held[places.clamp(min=0)]
            scores = torch.einsum("tkgd,tskd->tkgs", own, chosen[:, :, 0])
            shares = scores.masked_fill(places[:, None, None] < 0, -torch.inf).softmax(-1)
            outputs.append(torch.einsum("tkgs,tskd->tkgd", shares, chosen[:, :, -1]))
        return torch.cat(outputs).flatten(1, 2)
