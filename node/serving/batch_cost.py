"""How long batches and sessions take on this machine at present. It reads no clock: the worker gives it the times."""

import dataclasses
import statistics
from collections import Counter, deque
from collections.abc import Callable, Mapping
from typing import NamedTuple
from weakref import WeakKeyDictionary

from layerswarm.common.units import Range
from layerswarm.engine.adapters import AdaptedLayer, Adapter
from layerswarm.model.formats import LANES, is_routed, round_up
from layerswarm.model.spec import LayerSpec, ModelSpec
from layerswarm.node.serving.hop import Hop
from layerswarm.node.serving.scheduler import MIN_PROMPT_TOKENS, Demand

TIMED_TOKENS = 8  # in the batch with which a node first measures its prefill
_DRAFTS_PER_BATCH = 3  # so many draft tokens take about as long as one token does
_SAMPLES = 5
_LEAST_FIXED_SHARE = 0.05  # of a batch
_DECAY = 0.7
_OUTLIER = 3.0  # a batch counts as at most so many times its estimate, since the machine may have slept through it
_LEAST_S = 1e-9
_MATRICES = 3  # a token reads about so many times a layer's `_matrix_size`
_ADAPTER_SLOWNESS = 4  # a weight of an adapter takes so many times as long, since no other token shares its product


class Load(NamedTuple):
    """The work of one batch. The head counts as some layers, and a token late in a stream as more than one."""

    layers: float
    token_layers: float
    tokens: int
    is_one_decode_batch: bool  # it holds decoding steps of one client, and nothing else
    effort: float = 0.0  # `token_layers` without the head


class BatchCost:
    """Fits `seconds = layers * fixed_s + token_layers * token_s` to the latest batches.

    Batches of one client's decoding steps set `fixed_s`, and fuller ones set `token_s`. So the fit is right for both,
    although real cost is no straight line: it is flat while memory is the limit, and steeper after.

    While clients contend, a batch of one token never counts as longer than it did before. A flood of messages slows
    every batch, and that time must go on the account of the flood's tokens, or it would lengthen the flood's turns.
    """

    def __init__(self, step_s: float, token_s: float) -> None:
        """`step_s` is one layer's time in a batch of one token."""
        self.token_s = token_s
        self._fixed_samples_s = deque([step_s], maxlen=_SAMPLES)
        self._calm_steps_s = deque([step_s], maxlen=_SAMPLES)
        self._token_layers = 0.0  # a decaying sum, which is the weight of `token_s` against a new batch
        self.fixed_s = self._fit_fixed_s()

    def observe(self, load: Load, seconds: float, *, is_contended: bool) -> None:
        fixed_s = load.layers * self.fixed_s
        tokens_s = load.token_layers * self.token_s
        if load.is_one_decode_batch or load.tokens < MIN_PROMPT_TOKENS:
            self._fixed_samples_s.append(max(seconds - tokens_s, _LEAST_FIXED_SHARE * seconds) / load.layers)
            if not is_contended and load.token_layers < MIN_PROMPT_TOKENS * load.layers:
                further_s = min(tokens_s - load.layers * self.token_s, seconds / 2)
                self._calm_steps_s.append((seconds - further_s) / load.layers)
        else:
            error_s = min(seconds, _OUTLIER * (fixed_s + tokens_s)) - fixed_s - tokens_s
            self._token_layers = _DECAY * self._token_layers + load.token_layers
            # Noise in a short batch must not make tokens look free, so the estimate at most halves.
            self.token_s = max(self.token_s + error_s / self._token_layers, self.token_s / 2, _LEAST_S)
        self.fixed_s = self._fit_fixed_s()

    def _fit_fixed_s(self) -> float:
        step_s = statistics.median_low(self._calm_steps_s)
        return min(statistics.median_low(self._fixed_samples_s), max(step_s - self.token_s, step_s / 2))


@dataclasses.dataclass
class SessionTiming:
    """When a session was served, and how long its tokens take."""

    served_at: float = 0.0
    due_since: float = 0.0  # when the work that waits now arrived
    token_s: float = 0.0  # from a decoding step's arrival to its result, smoothed
    round_trip_s: float = 0.0  # the latest, from a result to the next step

    def note_due(self, now: float) -> None:
        self.due_since = now

    def note_round_trip(self) -> None:
        if self.due_since > self.served_at > 0:
            self.round_trip_s = self.due_since - self.served_at

    def note_served(self, now: float, decoded_tokens: int) -> None:
        waited_s = now - self.due_since
        self.served_at = now
        self.due_since = now
        if decoded_tokens:
            spent_s = waited_s / max(1.0, decoded_tokens / _DRAFTS_PER_BATCH)
            self.token_s = 0.8 * self.token_s + 0.2 * spent_s if self.token_s else spent_s


class _Attention(NamedTuple):
    """About what earlier tokens add to a layer's time, each as a share of the time of its matrices."""

    most_seen: int
    seen_share: float
    scored_share: float  # for every earlier token, in a layer that runs an indexer

    def share_at(self, position: int) -> float:
        return min(position, self.most_seen) * self.seen_share + position * self.scored_share


def _matrix_size(spec: ModelSpec, layer: LayerSpec) -> int:
    experts = layer.experts
    width = spec.mlp_width if experts is None or experts.beside_mlp else 0
    if experts:
        width += experts.chosen * experts.width + experts.shared_width
    return (spec.hidden_size + width) * spec.hidden_size


def _adapter_share(spec: ModelSpec, adapted: AdaptedLayer) -> float:
    """Return about what an adapter adds to a layer's time, as a share of the time of its matrices."""
    layer = spec.layers[adapted.index]
    weights = 0
    for patch in adapted.patches:
        copies, rank, columns = patch.down.shape
        if layer.experts and is_routed(patch.role):
            copies = layer.experts.chosen
        weights += copies * (round_up(rank, LANES) * columns + rank * patch.up.shape[1])
    return _ADAPTER_SLOWNESS * weights / (_MATRICES * _matrix_size(spec, layer))


def _attention_of(spec: ModelSpec, layer: LayerSpec) -> _Attention:
    if layer.delta_net:
        return _Attention(0, 0.0, 0.0)
    matrices = _matrix_size(spec, layer)
    seen_share = spec.heads * spec.kv_heads_of(layer.state_kind).size / matrices
    indexer = layer.indexer
    if indexer is None:
        return _Attention(layer.window or spec.context, seen_share, 0.0)
    scored = 0 if indexer.is_shared else indexer.heads * indexer.size / indexer.block / 2  # it has no values
    return _Attention(indexer.budget, seen_share, scored / matrices)


class CostModel:
    """Turns hops into the demands that the schedulers weigh, and learns from the time of each batch.

    A token's effort is the number of its layers, weighted by what attention adds at its position, and by its adapter.
    """

    def __init__(self, spec: ModelSpec, adapter_of: Callable[[Hop], Adapter | None] = lambda _hop: None) -> None:
        self.layer_s = 0.0  # one layer, one token
        self.head_s = 0.0
        self.effort_s = 1e-6  # the time of one layer for one token of a prefill, near its start
        self._fit = BatchCost(self.effort_s, self.effort_s)
        self._attention = [_attention_of(spec, layer) for layer in spec.layers]
        self._attention_by_range: dict[Range, Counter[_Attention]] = {}
        self._spec = spec
        self._adapter_of = adapter_of
        self._adapter_efforts: WeakKeyDictionary[Adapter, float] = WeakKeyDictionary()

    def calibrate(self, layer_s: float, head_s: float, several_s: float) -> None:
        """`several_s` is one layer's time for `TIMED_TOKENS` tokens."""
        self.layer_s = layer_s
        self.head_s = head_s
        self.effort_s = max(_LEAST_S, several_s / TIMED_TOKENS)
        self._fit = BatchCost(layer_s, self.effort_s)

    def demand(self, hop: Hop, timing: SessionTiming, now: float) -> Demand:
        """Its `token_s` is an average, which includes a share of the fixed cost of a batch."""
        return Demand(
            waiting=hop.waiting,
            decoding=hop.is_decoding,
            hop_count=hop.plan.hop_count,
            served_at=timing.served_at,
            token_s=self._effort(hop) * self.effort_s,
            client=hop.plan.key.client,
            due_in_s=timing.served_at + timing.round_trip_s - now,
            is_first_hop=hop.plan.place == 0,
        )

    def priced(self, hop: Hop, demand: Demand) -> Demand:
        """Tell the fixed cost of a batch from that of a token, as fair queueing needs."""
        key = hop.plan.key
        head = self._head_layers(hop)
        fixed_s = (key.stop - key.start + head) * self._fit.fixed_s
        token_s = (self._effort(hop) + head) * self._fit.token_s
        return dataclasses.replace(demand, fixed_s=fixed_s, token_s=token_s)

    def load(self, batch: Mapping[Hop, int]) -> Load:
        """`batch` says how many tokens each hop is about to compute."""
        layers: set[int] = set()
        for start, stop in {(hop.plan.key.start, hop.plan.key.stop) for hop in batch}:
            layers.update(range(start, stop))
        clients = {hop.plan.key.client for hop in batch}
        return Load(
            layers=len(layers) + max(map(self._head_layers, batch)),
            token_layers=sum((self._effort(hop) + self._head_layers(hop)) * tokens for hop, tokens in batch.items()),
            tokens=sum(batch.values()),
            is_one_decode_batch=len(clients) == 1 and all(hop.is_decoding for hop in batch),
            effort=sum(self._effort(hop) * tokens for hop, tokens in batch.items()),
        )

    def observe(self, load: Load, seconds: float, *, is_contended: bool) -> None:
        self._fit.observe(load, seconds, is_contended=is_contended)
        if load.tokens >= MIN_PROMPT_TOKENS:
            self.effort_s = max(_LEAST_S, (self.effort_s + seconds / load.effort) / 2)

    def _effort(self, hop: Hop) -> float:
        key = hop.plan.key
        layers = (key.start, key.stop)
        if layers not in self._attention_by_range:
            self._attention_by_range[layers] = Counter(self._attention[key.start : key.stop])
        kinds = self._attention_by_range[layers].items()
        effort = sum(count * (1 + attention.share_at(hop.computed)) for attention, count in kinds)
        return effort + self._adapter_effort(hop)

    def _adapter_effort(self, hop: Hop) -> float:
        adapter = self._adapter_of(hop)
        if adapter is None:
            return 0.0
        if adapter not in self._adapter_efforts:
            self._adapter_efforts[adapter] = sum(_adapter_share(self._spec, layer) for layer in adapter.layers)
        return self._adapter_efforts[adapter]

    def _head_layers(self, hop: Hop) -> float:
        """Return how many layers the head counts as, if the hop's next token goes through it."""
        needs_head = hop.predicts and hop.computed >= hop.plan.delivered
        return self.head_s / self.layer_s if needs_head and self.layer_s else 0.0
