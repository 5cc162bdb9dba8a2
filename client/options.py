"""Checks on what a caller asks for."""

import math
import numbers
import random
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypedDict

import numpy as np

from layerswarm.client.errors import ContextLengthError
from layerswarm.common.errors import LocalError, printable
from layerswarm.grammar.matcher import BaseMatcher
from layerswarm.model.spec import ModelSpec
from layerswarm.protocol.messages import MAX_BIASED_TOKENS, MAX_TOP_LOGPROBS, Sampling
from layerswarm.protocol.tensors import Floats

DEFAULT_TEMPERATURE = 0.7
MAX_STOPS, MAX_STOP_LENGTH = 64, 1024
_LARGEST_BF16 = 3.3895e38


class Options(TypedDict, total=False):
    max_tokens: int | None  # None runs to an end token, or to the end of the route's context
    temperature: float | None  # 0 is greedy
    top_p: float | None
    top_k: int | None
    seed: int | None
    stop: str | Sequence[str] | None
    ignore_eos: bool
    min_p: float | None
    presence_penalty: float | None
    frequency_penalty: float | None
    logit_bias: Mapping[int, float] | None
    top_logprobs: int | None
    json_schema: Mapping[str, Any] | None  # the answer is JSON that fits it
    grammar: str | BaseMatcher | None  # the answer fits this grammar, in llguidance's dialect of Lark


@dataclass(frozen=True)
class Ending:
    max_tokens: int | None
    stops: tuple[str, ...]
    ignore_eos: bool


def check_number(name: str, value: Any, low: float, high: float, *, whole: bool = False) -> Any:
    is_number = isinstance(value, numbers.Integral if whole else numbers.Real) and not isinstance(value, bool)
    if not is_number or not low <= value <= high:
        bounds = (
            "" if low == -math.inf else f" of at least {low:g}" if high == math.inf else f" from {low:g} to {high:g}"
        )
        raise LocalError(f"{name} must be a {'whole ' * whole}number{bounds}, not {printable(repr(value), 40)}.")
    return int(value) if whole else math.inf if value > sys.float_info.max else float(value)


def read_options(options: Options, rng: random.Random) -> tuple[Sampling, Ending]:
    if unknown := sorted(set(options) - set(Options.__annotations__)):
        raise LocalError(f"There is no option {unknown[0]}. The options are {', '.join(Options.__annotations__)}.")

    def number(name: str, default: Any, low: float, high: float, whole: bool = False) -> Any:
        value = options.get(name)
        return default if value is None else check_number(name, value, low, high, whole=whole)

    sampling = Sampling(
        temperature=number("temperature", DEFAULT_TEMPERATURE, 0, 1000),
        top_k=min(number("top_k", 0, 0, math.inf, whole=True), 2**31 - 1),
        top_p=max(number("top_p", 1.0, 0, 1), 1e-30),
        seed=number("seed", rng.getrandbits(63), -math.inf, math.inf, whole=True) % 2**63,
        min_p=number("min_p", 0.0, 0, 1),
        presence_penalty=number("presence_penalty", 0.0, -2, 2),
        frequency_penalty=number("frequency_penalty", 0.0, -2, 2),
        logit_bias=_read_bias(options.get("logit_bias")),
        top_logprobs=number("top_logprobs", 0, 0, MAX_TOP_LOGPROBS, whole=True),
    )
    stop = options.get("stop")
    stops = () if stop is None else tuple(stop) if isinstance(stop, list | tuple) else (stop,)
    texts = tuple(each for each in stops if isinstance(each, str) and 0 < len(each) <= MAX_STOP_LENGTH)
    if len(texts) < len(stops) or len(stops) > MAX_STOPS:
        raise LocalError(f"stop must be up to {MAX_STOPS} strings, each of 1 to {MAX_STOP_LENGTH} characters.")
    return sampling, Ending(number("max_tokens", None, 1, math.inf, whole=True), texts, bool(options.get("ignore_eos")))


def _read_bias(bias: Any) -> tuple[tuple[int, float], ...]:
    if bias is None:
        return ()
    if not isinstance(bias, Mapping) or len(bias) > MAX_BIASED_TOKENS:
        raise LocalError(f"logit_bias must map up to {MAX_BIASED_TOKENS} token ids to numbers, such as {{42: -100}}.")
    tokens = [check_number("A token id in logit_bias", token, 0, 2**31 - 1, whole=True) for token in bias]
    amounts = [check_number("A value in logit_bias", amount, -100, 100) for amount in bias.values()]
    return tuple(sorted(zip(tokens, amounts, strict=True)))


def check_length(tokens: int, spec: ModelSpec) -> None:
    if not tokens:
        raise LocalError("The prompt is empty.")
    if tokens > spec.context:
        raise ContextLengthError(f"The prompt has {tokens} tokens, but the model's context is {spec.context}.")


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


def read_activations(x: Any, spec: ModelSpec) -> Floats:
    try:
        values = np.array(x, np.float32)
    except (TypeError, ValueError):
        values = np.zeros(0, np.float32)
    if values.ndim != 2 or values.shape[1] != spec.hidden_size:
        raise LocalError(f"After layer 0 the input is activations of shape [tokens, {spec.hidden_size}].")
    check_length(len(values), spec)
    if not (np.abs(values) <= _LARGEST_BF16).all():
        raise LocalError("The activations hold NaN or infinity, or values too large for bfloat16.")
    return np.ascontiguousarray(values)
