"""What a pass costs on this machine at present: a fixed time for the weights, and a time for each token."""

import statistics
from collections import deque
from typing import NamedTuple

from layerswarm.node.serving.scheduler import MIN_PROMPT_TOKENS

_SAMPLES = 5
_LEAST_FIXED_SHARE = 0.05  # of a pass
_DECAY = 0.7
_OUTLIER = 3.0  # a pass counts as at most so many times its estimate, since the machine may have slept through it
_LEAST_S = 1e-9


class Load(NamedTuple):
    """The work of one pass. The head counts as some layers, and a token late in a stream as more than one."""

    layers: float
    token_layers: float
    tokens: int
    is_one_decode_batch: bool  # it holds decoding steps of one client, and nothing else


class BatchCost:
    """Fits `seconds = layers * fixed_s + token_layers * token_s` to the latest passes.

    Passes of one client's decoding steps set `fixed_s`, and fuller ones set `token_s`. So the fit is right for both,
    although real cost is no straight line: it is flat while memory is the limit, and steeper after.

    While clients contend, a pass of one token never counts as longer than it did before. A flood of messages slows
    every pass, and that time must go on the account of the flood's tokens, or it would lengthen the flood's turns.
    """

    def __init__(self, step_s: float, token_s: float) -> None:
        """`step_s` is one layer's time in a pass of one token."""
        self.token_s = token_s
        self._fixed_samples_s = deque([step_s], maxlen=_SAMPLES)
        self._calm_steps_s = deque([step_s], maxlen=_SAMPLES)
        self._token_layers = 0.0  # a decaying sum, which is the weight of `token_s` against a new pass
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
            # Noise in a short pass must not make tokens look free, so the estimate at most halves.
            self.token_s = max(self.token_s + error_s / self._token_layers, self.token_s / 2, _LEAST_S)
        self.fixed_s = self._fit_fixed_s()

    def _fit_fixed_s(self) -> float:
        step_s = statistics.median_low(self._calm_steps_s)
        return min(statistics.median_low(self._fixed_samples_s), max(step_s - self.token_s, step_s / 2))
