"""Checks on what a caller gives the model: token ids, embeddings, activations and ranges of layers."""

import math
import numbers
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from layerswarm.client.errors import ContextLengthError
from layerswarm.client.options import check_number
from layerswarm.common.errors import LocalError, printable
from layerswarm.common.units import Range
from layerswarm.model.families.long_context import suggest_long_context
from layerswarm.model.spec import ModelSpec
from layerswarm.protocol.tensors import Floats

_LARGEST_BF16 = 3.3895e38


def needs_ids() -> LocalError:
    return LocalError("This model looks up n-grams of the tokens' ids, which embeddings do not have.")


def too_long(count_text: str, spec: ModelSpec) -> ContextLengthError:
    message = f"The prompt has {count_text} tokens, but the model's context is {spec.context}."
    return ContextLengthError(message + suggest_long_context(spec))


def check_length(tokens: int, spec: ModelSpec) -> None:
    if not tokens:
        raise LocalError("The prompt is empty.")
    if tokens > spec.context:
        raise too_long(str(tokens), spec)


def read_ids(prompt: Any, spec: ModelSpec) -> list[int]:
    ids = prompt.tolist() if hasattr(prompt, "tolist") else prompt
    if not isinstance(ids, Sequence) or isinstance(ids, bytes):
        raise LocalError(f"A prompt is text or a list of token ids, not {type(ids).__name__}.")
    check_length(len(ids), spec)
    if set(map(type, ids)) == {int} and min(ids) >= 0 and max(ids) < spec.vocab_size:
        return list(ids)  # many times faster than the loop, which a long prompt would spend on the event loop
    for token in ids:
        if isinstance(token, bool) or not isinstance(token, numbers.Integral):
            raise LocalError(f"A token id is a whole number, not {printable(repr(token), 40)}.")
        if not 0 <= int(token) < spec.vocab_size:
            raise LocalError(f"The token id {token} is outside the vocabulary, which has 0 to {spec.vocab_size - 1}.")
    return [int(token) for token in ids]


def read_layers(layers: Any, spec: ModelSpec) -> Range:
    """None stands for all of them."""
    if layers is None:
        return 0, spec.layer_count
    if not isinstance(layers, tuple | list) or len(layers) != 2:
        raise LocalError("layers must be a pair, such as (0, 10).")
    start = check_number("A layer", layers[0], -math.inf, math.inf, whole=True)
    stop = check_number("A layer", layers[1], -math.inf, math.inf, whole=True)
    spec.check_layers((start, stop))
    with_ngrams = [index for index in range(start, stop) if spec.layers[index].ngrams]
    if start and with_ngrams:
        raise LocalError(
            f"Layer {with_ngrams[-1]} looks up the tokens' ids, which activations do not have. "
            f"Begin at layer 0, or after layer {with_ngrams[-1]}."
        )
    return start, stop


def is_rows(x: Any) -> bool:
    """Say whether an input is meant as a row for each token, and not as text or ids."""
    if hasattr(x, "ndim"):
        return bool(x.ndim > 1)
    return isinstance(x, list | tuple) and len(x) > 0 and not isinstance(x[0], str) and hasattr(x[0], "__len__")


def _as_array(x: Any) -> NDArray[Any]:
    """Return integers as they are, and other numbers as float32. What holds no numbers gives no dimensions."""
    if hasattr(x, "detach"):  # a torch tensor, which NumPy cannot read on a GPU, in bfloat16 or under autograd
        x = x.detach().cpu()
        x = x.float() if x.is_floating_point() else x
    try:
        values = np.asarray(x)
        return values if values.dtype.kind in "iu" else values.astype(np.float32, copy=False)
    except (TypeError, ValueError, RuntimeError):
        return np.zeros((), np.float32)


def _instead(values: NDArray[Any]) -> str:
    return f", not {list(values.shape)}" if values.ndim else ""


def read_rows(x: Any, spec: ModelSpec, *, are_embeddings: bool = False) -> Floats:
    """Return a copy of embeddings or activations, which the caller may then change."""
    given = _as_array(x)
    if are_embeddings and given.dtype.kind in "iu":
        raise LocalError(f"Token ids are one sequence of shape [tokens]{_instead(given)}. Give a batch row by row.")
    width = spec.hidden_size if are_embeddings else spec.residual_size
    if given.ndim != 2 or given.shape[1] != width:
        what = (
            "A prompt is text, token ids or embeddings" if are_embeddings else "After layer 0 the input is activations"
        )
        raise LocalError(f"{what} of shape [tokens, {width}]{_instead(given)}.")
    check_length(len(given), spec)
    values = given.astype(np.float32, order="C")
    if not (np.abs(values) <= _LARGEST_BF16).all():
        raise LocalError("The activations hold NaN or infinity, or values too large for bfloat16.")
    return values


def read_gradient(gradient: Any, tokens: int, spec: ModelSpec) -> Floats:
    shape = tokens, spec.residual_size
    values = _as_array(gradient)
    if values.shape != shape or not np.isfinite(values).all():
        raise LocalError(f"The gradient must be finite, and have the shape of forward's result: {list(shape)}.")
    return values.astype(np.float32, copy=False)
