"""What a pass is, and the memory that it needs. This much works without torch."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

from layerswarm.common.units import Range
from layerswarm.engine.adapters import AdaptedLayer
from layerswarm.model.formats import is_routed
from layerswarm.model.layout import layer_unit, outline_of
from layerswarm.model.spec import ModelSpec
from layerswarm.protocol.attachments import TaskInput

SLAB_VALUES = 1 << 21  # of a matrix, unpacked at a time
LOSS_ROWS = 128  # whose logits are held at a time
SCAN_TOKENS = 64  # that a delta net takes at a time
_COPIES = 3  # of a product's input and output: autograd keeps them, what is made of them, and a gradient
_UNPACKING_COPIES = 8


@dataclass(frozen=True)
class Pass:
    """Sequences that go through some layers, and with targets through the head and the loss."""

    layers: Range
    inputs: TaskInput
    adapter: Sequence[AdaptedLayer]
    is_backward: bool

    def segments(self, spec: ModelSpec, *, keeps_all: bool) -> list[range]:
        """Return the runs of layers whose activations a backward pass holds at once. Of others it keeps the input."""
        start, stop = self.layers
        cuts = self.layers if keeps_all else filter(spec.can_cut, range(start, stop + 1))
        return [range(*pair) for pair in pairwise(cuts)]

    def memory_bytes(self, spec: ModelSpec, *, keeps_all: bool) -> int:
        """Estimate it from above."""
        tokens = sum(self.inputs.lengths)
        by_layer = {index: self._layer_values(spec, index) for index in range(*self.layers)}
        values = max(by_layer.values())
        if self.is_backward:
            values = max(sum(by_layer[index] for index in each) for each in self.segments(spec, keeps_all=keeps_all))
        values += (len(by_layer) + 4) * tokens * spec.residual_size
        values += _UNPACKING_COPIES * min(SLAB_VALUES, spec.hidden_size * max(spec.vocab_size, 2 * spec.mlp_width))
        if self.inputs.targets:
            values += 4 * min(tokens, LOSS_ROWS) * spec.vocab_size
        return 4 * values + 3 * sum(layer.working_bytes for layer in self.adapter)

    def _layer_values(self, spec: ModelSpec, index: int) -> int:
        layer = spec.layers[index]
        by_token = 0
        for part in outline_of(spec, layer_unit(index)):
            if part.kind == "matrix":
                rows = layer.experts.chosen if layer.experts and is_routed(part.role) else len(part.copies)
                by_token += _COPIES * rows * (part.rows + part.columns)
        longest = max(self.inputs.lengths)
        net = layer.delta_net
        if net:
            by_head = net.key_dim * net.value_dim // SCAN_TOKENS + 2 * SCAN_TOKENS + 2 * net.key_dim + 2 * net.value_dim
            by_token += _COPIES * net.value_heads * by_head + net.conv_width * net.channels
        elif spec.sinks or 0 < (layer.indexer.budget if layer.indexer else layer.window) < longest:  # these need a mask
            by_token += _COPIES * longest * (spec.heads if spec.sinks else 1)
        if layer.ngrams:
            by_token += (_COPIES + layer.ngrams.conv_width + layer.ngrams.history) * spec.residual_size
        return by_token * sum(self.inputs.lengths)
