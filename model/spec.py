"""What the one transformer needs to know about a model. A family is only a way to fill this in.

`fingerprint.py` hashes each field under its `name`, and leaves it out at its default. So a released `name` or default
never changes, whatever the attribute is called, and a new field needs a default that means what earlier releases did.
"""

from collections import Counter
from typing import Literal

from msgspec import Struct, field

from layerswarm.common.errors import LocalError
from layerswarm.common.units import Range, check_range, format_ranges

Activation = Literal["silu", "gelu_tanh", "clamped_swiglu"]

FORBIDDEN_CUT = "cannot cut the model between layers that share an indexer"  # a node's reason for a refusal


class Rope(Struct, frozen=True, omit_defaults=True):
    """How a layer rotates queries and keys by their position."""

    theta: float = field(name="theta")
    dims: int = field(name="dims")  # how much of a head is rotated
    kind: Literal["default", "linear", "llama3", "yarn", "longrope"] = field(name="kind", default="default")
    factor: float = field(name="factor", default=1.0)
    original_context: int = field(name="original_context", default=0)
    # llama3 and yarn divide frequencies that turn less often than `slow_turns` in that context,
    # keep those that turn more often than `fast_turns`, and blend those between.
    slow_turns: float = field(name="slow_turns", default=0.0)
    fast_turns: float = field(name="fast_turns", default=0.0)
    truncate: bool = field(name="truncate", default=True)
    # scales cosine and sine; None takes the kind's own formula
    attention_factor: float | None = field(name="attention_factor", default=None)
    mscales: tuple[float, float] | None = field(name="mscales", default=None)
    divisors: tuple[float, ...] = field(name="divisors", default=())  # longrope's, one per frequency
    interleaved: bool = field(name="interleaved", default=False)  # a pair is two neighbours, not one from each half
    still_pairs: int = field(name="still_pairs", default=0)  # so many of the slowest pairs do not turn at all


class Experts(Struct, frozen=True, omit_defaults=True):
    """A layer's mixture of experts, which stands in for its MLP."""

    count: int = field(name="count")
    chosen: int = field(name="chosen")
    width: int = field(name="width")
    renormalised: bool = field(name="renormalised")  # the chosen experts' shares add up to one
    mxfp4: bool = field(name="mxfp4", default=False)
    # Shares are sigmoids and not a softmax, and a bias on them steers only the choice.
    sigmoid: bool = field(name="sigmoid", default=False)
    # Experts are chosen only from the best `chosen_groups` groups. A group counts as the sum of its best two.
    groups: int = field(name="groups", default=1)
    chosen_groups: int = field(name="chosen_groups", default=1)
    scale: float = field(name="scale", default=1.0)  # on every share
    shared_width: int = field(name="shared_width", default=0)  # of an expert that every token goes through
    shared_gate: bool = field(name="shared_gate", default=False)  # a sigmoid scales that expert's output
    # The MLP stays. It, the router and the experts have norms of their own, and each expert has a scale.
    beside_mlp: bool = field(name="beside_mlp", default=False)


class KvHeads(Struct, frozen=True, omit_defaults=True):
    """The heads of a layer whose attention has other sizes than the model's."""

    count: int = field(name="count")
    size: int = field(name="size")  # of a query head too
    value_from_key: bool = field(name="value_from_key", default=False)  # one projection serves both


class LatentAttention(Struct, frozen=True, omit_defaults=True):
    """Multi-head latent attention (MLA): all heads make their keys and values from one short vector for each token."""

    query_rank: int = field(name="query_rank")  # 0 if queries are projected in one step
    rank: int = field(name="rank")
    rope_dim: int = field(name="rope_dim")  # the rotated part of a query, and of the key that all heads share
    nope_dim: int = field(name="nope_dim")  # the rest of a head's query and key
    value_dim: int = field(name="value_dim")
    norm_eps: float = field(name="norm_eps")


class DeltaNet(Struct, frozen=True, omit_defaults=True):
    """A gated delta net, which keeps a state of fixed size in place of keys and values."""

    key_heads: int = field(name="key_heads")
    value_heads: int = field(name="value_heads")
    key_dim: int = field(name="key_dim")
    value_dim: int = field(name="value_dim")
    conv_width: int = field(name="conv_width")
    # Value head j uses key head `j % key_heads`. Otherwise neighbouring value heads share one.
    tiled_heads: bool = field(name="tiled_heads", default=False)
    sigmoid_gate: bool = field(name="sigmoid_gate", default=False)  # on its output, in place of SiLU

    @property
    def channels(self) -> int:
        """The queries, keys and values of one token, which pass the convolution."""
        return 2 * self.key_heads * self.key_dim + self.value_heads * self.value_dim


class Indexer(Struct, frozen=True, omit_defaults=True):
    """Sparse attention: a few small heads score the earlier tokens, and a token attends only to the best of them."""

    heads: int = field(name="heads")
    size: int = field(name="size")  # of each head's query, and of the one key that they share
    budget: int = field(name="budget")  # tokens
    # So many tokens have one key and are chosen together. Those of the unfinished block are seen beside the budget.
    block: int = field(name="block", default=1)
    interleaved: bool = field(name="interleaved", default=False)  # its RoPE's pairs; the rest is the layer's
    is_shared: bool = field(name="is_shared", default=False)  # the layer takes the choice of the layer before it

    @property
    def most_tokens(self) -> int:
        return self.budget + self.block - 1


class ResidualStreams(Struct, frozen=True, omit_defaults=True):
    """Hyper-connections: the residual is several streams. A block reads a gated mean of them, and adds to each."""

    count: int = field(name="count")
    rank: int = field(name="rank")  # of the matrix that gives the gates


class Ngrams(Struct, frozen=True, omit_defaults=True):
    """A table from which a layer adds the embeddings of the n-grams that end in a token. Each head hashes one."""

    multipliers: tuple[int, ...] = field(name="multipliers")  # for the token itself, the one before it, and so on
    head_rows: tuple[int, ...] = field(name="head_rows")  # of each head's part of the table; shorter n-grams first
    size: int = field(name="size")  # of a row
    end_id: int = field(name="end_id")  # no n-gram reaches back past this token
    conv_width: int = field(name="conv_width")
    rows: int = field(name="rows")  # with padding
    shard_rows: int = field(name="shard_rows")  # so many rows are fetched and stored together

    @property
    def length(self) -> int:
        """That of the longest n-gram. The taps of the convolution lie so many tokens apart."""
        return len(self.multipliers)

    @property
    def width(self) -> int:
        """The values that a token looks up."""
        return len(self.head_rows) * self.size

    @property
    def history(self) -> int:
        """How far back the convolution sees."""
        return (self.conv_width - 1) * self.length

    @property
    def shard_count(self) -> int:
        return -(-self.rows // self.shard_rows)


class QueryScaling(Struct, frozen=True, omit_defaults=True):
    """Queries are scaled by 1 + `strength` * ln(1 + position // `period`)."""

    strength: float = field(name="strength")
    period: int = field(name="period")


class StoredTensor(Struct, frozen=True):
    """A tensor of a GGUF file. That of a layer is named without the `blk.N.` in front."""

    name: str = field(name="name")
    type: str = field(name="type")  # as ggml calls it
    shape: tuple[int, ...] = field(name="shape")


class Gguf(Struct, frozen=True, omit_defaults=True):
    """How a GGUF file holds a model. Each layer has its own tensors, so layers of different sizes are unequal."""

    architecture: str = field(name="architecture")
    tensors: tuple[StoredTensor, ...] = field(name="tensors")  # of the embedding and the head
    # Matrices keep the file's types. A node sets this in its own copy, so it is no part of a fingerprint.
    own_values: bool = field(name="own_values", default=False)


class StateKind(Struct, frozen=True):
    """What a layer remembers of a stream. It follows from the spec, so it is no part of a fingerprint."""

    window: int  # the keys and values of so many tokens; 0 is all
    kv_heads: KvHeads | None = None
    latent: LatentAttention | None = None
    delta_net: DeltaNet | None = None
    indexer: Indexer | None = None
    ngrams: Ngrams | None = None


class LayerSpec(Struct, frozen=True, omit_defaults=True):
    """What can differ from one layer to the next."""

    rope: Rope | None = field(name="rope")
    window: int = field(name="window", default=0)  # a token sees itself and the `window - 1` before it; 0 is no limit
    experts: Experts | None = field(name="experts", default=None)
    # At most one of these three is set. With none, the layer has the model's own attention.
    kv_heads: KvHeads | None = field(name="kv_heads", default=None)
    latent: LatentAttention | None = field(name="latent", default=None)
    delta_net: DeltaNet | None = field(name="delta_net", default=None)
    tensors: tuple[StoredTensor, ...] = field(name="tensors", default=())  # in a GGUF file
    indexer: Indexer | None = field(name="indexer", default=None)  # not with a delta net
    ngrams: Ngrams | None = field(name="ngrams", default=None)  # only with a delta net and residual streams

    @property
    def state_kind(self) -> StateKind:
        return StateKind(self.window, self.kv_heads, self.latent, self.delta_net, self.indexer, self.ngrams)


class ModelSpec(Struct, frozen=True, omit_defaults=True):
    """A model's sizes and maths, without its weights."""

    family: str = field(name="family")
    layers: tuple[LayerSpec, ...] = field(name="layers")
    vocab_size: int = field(name="vocab_size")
    context: int = field(name="context")
    hidden_size: int = field(name="hidden_size")
    heads: int = field(name="heads")
    kv_heads: int = field(name="kv_heads")
    head_dim: int = field(name="head_dim")
    mlp_width: int = field(name="mlp_width")
    norm_eps: float = field(name="norm_eps")
    tied_head: bool = field(name="tied_head")
    activation: Activation = field(name="activation", default="silu")
    gated: bool = field(name="gated", default=True)
    score_divisor_squared: float | None = field(name="score_divisor_squared", default=None)  # None means `head_dim`
    layer_norm: bool = field(name="layer_norm", default=False)  # norms subtract the mean and add a bias
    norm_offset: float = field(name="norm_offset", default=0.0)  # added to every norm weight
    qk_norm: bool = field(name="qk_norm", default=False)
    # attention and MLP outputs are normed before they join the residual
    output_norms: bool = field(name="output_norms", default=False)
    qkv_bias: bool = field(name="qkv_bias", default=False)
    out_bias: bool = field(name="out_bias", default=False)
    mlp_bias: bool = field(name="mlp_bias", default=False)  # on the router and experts too
    sinks: bool = field(name="sinks", default=False)
    scaled_embedding: bool = field(name="scaled_embedding", default=False)
    learned_positions: bool = field(name="learned_positions", default=False)
    logit_cap: float = field(name="logit_cap", default=0.0)
    attention_gate: bool = field(name="attention_gate", default=False)  # a sigmoid scales each of attention's outputs
    qk_norm_across_heads: bool = field(name="qk_norm_across_heads", default=False)
    value_norm: bool = field(name="value_norm", default=False)  # without weights
    layer_scale: bool = field(name="layer_scale", default=False)  # one number scales each layer's whole output
    query_scaling: QueryScaling | None = field(name="query_scaling", default=None)
    gguf: Gguf | None = field(name="gguf", default=None)
    streams: ResidualStreams | None = field(name="streams", default=None)

    @property
    def layer_count(self) -> int:
        return len(self.layers)

    @property
    def residual_size(self) -> int:
        """The values of one token between two layers, and so on the wire."""
        return self.hidden_size * (self.streams.count if self.streams else 1)

    @property
    def forbidden_cuts(self) -> tuple[int, ...]:
        """The layers at which no range can begin or end, since they need more of the layer before than its rows."""
        return tuple(index for index in range(self.layer_count) if not self.can_cut(index))

    @property
    def has_recurrent_layers(self) -> bool:
        return any(layer.delta_net for layer in self.layers)

    def can_cut(self, layer: int) -> bool:
        indexer = self.layers[layer].indexer if layer < self.layer_count else None
        return indexer is None or not indexer.is_shared

    def widened(self, layers: Range) -> Range:
        """Return the least range that has these layers, and allowed cuts at both ends."""
        start, stop = layers
        while not self.can_cut(start):
            start -= 1
        while not self.can_cut(stop):
            stop += 1
        return start, stop

    def check_layers(self, layers: Range) -> None:
        """Refuse what is no range of this model, and name the nearest ranges if only a cut is wrong."""
        check_range(layers, self.layer_count)
        wrong = [cut for cut in layers if not self.can_cut(cut)]
        if not wrong:
            return
        starts, stops = (sorted(set(self.widened((cut, cut)))) for cut in layers)
        nearest = [(start, stop) for start in starts for stop in stops if start < stop]
        raise LocalError(
            f"Layers {format_ranges(layers)} cut the model at {wrong[0]}, but that layer reuses the indexer's choice "
            f"of the layer before it. The nearest allowed: {format_ranges(*nearest)}."
        )

    def kv_heads_of(self, kind: StateKind) -> KvHeads:
        """Return the heads that attention has in layers of this kind. Latent attention has one, for all queries."""
        if kind.latent:
            return KvHeads(1, kind.latent.rank + kind.latent.rope_dim, value_from_key=True)
        return kind.kv_heads or KvHeads(self.kv_heads, self.head_dim)

    def state_rank(self, layer: int) -> int:
        """Return how many layers before this one have its kind of state."""
        kind = self.layers[layer].state_kind
        return sum(earlier.state_kind == kind for earlier in self.layers[:layer])

    def state_ranks(self, layers: Range) -> dict[StateKind, range]:
        """Return the kinds of state in a range of layers, each with the `state_rank`s of its layers there."""
        start, stop = layers
        before = Counter(layer.state_kind for layer in self.layers[:start])
        within = Counter(layer.state_kind for layer in self.layers[start:stop])
        return {kind: range(before[kind], before[kind] + count) for kind, count in within.items()}
