"""The options of `generate` and `chat`, and the checks on them."""

import math
import numbers
import random
import sys
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypedDict, cast

from msgspec.structs import replace

from layerswarm.common.errors import LocalError, printable
from layerswarm.grammar.matcher import BaseMatcher
from layerswarm.model.spec import ModelSpec
from layerswarm.protocol.messages import (
    HIGHEST_REPETITION_PENALTY,
    LOWEST_REPETITION_PENALTY,
    MAX_BIASED_TOKENS,
    MAX_CONTEXT,
    MAX_END_IDS,
    MAX_TOP_LOGPROBS,
    Sampling,
)

DEFAULT_TEMPERATURE = 0.7
MAX_STOPS = 64
MAX_STOP_LENGTH = 1024
MAX_STOP_TOKEN_IDS = 256


class Options(TypedDict, total=False):
    """The keyword arguments of `generate` and `chat`. None stands for the default."""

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
    repetition_penalty: float | None  # as in transformers: for the tokens of the prompt and the answer
    min_tokens: int | None  # so many tokens come before any end token or stop token
    stop_token_ids: Sequence[int] | None  # these end the answer as an end token does
    model_defaults: bool  # options that are left out come from the model's generation_config.json


@dataclass(frozen=True)
class Ending:
    """The options that say where an answer ends, which only the client needs to know."""

    max_tokens: int | None
    stops: tuple[str, ...]
    ignore_eos: bool
    stop_token_ids: frozenset[int] = frozenset()
    min_tokens: int = 0  # `fit_ending` passes it on to the last hop

    def final_ids(self, end_ids: Collection[int]) -> frozenset[int]:
        """Return the tokens that end the answer, given the model's end tokens."""
        return self.stop_token_ids.union(() if self.ignore_eos else end_ids)


def check_number(name: str, value: Any, low: float, high: float, *, whole: bool = False) -> Any:
    is_number = isinstance(value, numbers.Integral if whole else numbers.Real) and not isinstance(value, bool)
    if not is_number or not low <= value <= high:
        raise LocalError(f"{name} must be {_describe_number(low, high, whole)}, not {printable(repr(value), 40)}.")
    if whole:
        return int(value)
    return math.inf if value > sys.float_info.max else float(value)


def _describe_number(low: float, high: float, whole: bool) -> str:
    kind = "a whole number" if whole else "a number"
    if low == -math.inf:
        return kind
    if high == math.inf:
        return f"{kind} of at least {low:g}"
    return f"{kind} from {low:.10g} to {high:.10g}"


def with_model_defaults(options: Options, defaults: Mapping[str, float]) -> Options:
    """Fill the options that the caller left out, if the caller asked for that."""
    if not options.get("model_defaults"):
        return options
    filled = {name: value for name, value in defaults.items() if options.get(name) is None}
    try:
        read_options(cast(Options, filled), random.Random(0))
    except LocalError as error:
        raise LocalError(f"The model's generation_config.json has a setting that cannot be used: {error}") from None
    return cast(Options, {**options, **filled})


def read_options(options: Options, rng: random.Random) -> tuple[Sampling, Ending]:
    unknown = sorted(set(options) - set(Options.__annotations__))
    if unknown:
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
        repetition_penalty=number("repetition_penalty", 1.0, LOWEST_REPETITION_PENALTY, HIGHEST_REPETITION_PENALTY),
    )
    ending = Ending(
        stops=_read_stops(options.get("stop")),
        max_tokens=number("max_tokens", None, 1, math.inf, whole=True),
        ignore_eos=bool(options.get("ignore_eos")),
        stop_token_ids=_read_stop_ids(options.get("stop_token_ids")),
        min_tokens=number("min_tokens", 0, 0, math.inf, whole=True),
    )
    return sampling, ending


def fit_sampling(sampling: Sampling, prompt_tokens: int, spec: ModelSpec) -> Sampling:
    """Check the options against the model, and tell the penalties where the answer begins."""
    if sampling.logit_bias:
        token, _ = sampling.logit_bias[-1]  # they are sorted
        if token >= spec.vocab_size:
            raise LocalError(f"logit_bias names token {token}, which is outside the vocabulary of {spec.vocab_size}.")
    if sampling.has_penalties:
        return replace(sampling, prompt_tokens=prompt_tokens)
    return sampling


def fit_ending(
    sampling: Sampling, ending: Ending, end_ids: Collection[int], prompt_tokens: int, spec: ModelSpec
) -> Sampling:
    """Check the stop tokens against the model, and tell the last hop which tokens to hold off until when."""
    highest = max(ending.stop_token_ids, default=0)
    if highest >= spec.vocab_size:
        raise LocalError(f"stop_token_ids names token {highest}, which is outside the vocabulary of {spec.vocab_size}.")
    final_ids = sorted(token for token in ending.final_ids(end_ids) if 0 <= token < spec.vocab_size)
    if not ending.min_tokens or not final_ids:
        return sampling
    if len(final_ids) > MAX_END_IDS:
        raise LocalError(f"min_tokens can hold off {MAX_END_IDS} end and stop tokens, not {len(final_ids)}.")
    return replace(sampling, min_length=min(prompt_tokens + ending.min_tokens, MAX_CONTEXT), end_ids=tuple(final_ids))


def _read_stop_ids(ids: Any) -> frozenset[int]:
    if ids is None:
        return frozenset()
    if not isinstance(ids, list | tuple | set | frozenset) or len(ids) > MAX_STOP_TOKEN_IDS:
        raise LocalError(f"stop_token_ids must be a list of up to {MAX_STOP_TOKEN_IDS} token ids.")
    return frozenset(check_number("A token id in stop_token_ids", token, 0, math.inf, whole=True) for token in ids)


def _read_stops(stop: Any) -> tuple[str, ...]:
    if stop is None:
        return ()
    stops = tuple(stop) if isinstance(stop, list | tuple) else (stop,)
    are_texts = all(isinstance(each, str) and 0 < len(each) <= MAX_STOP_LENGTH for each in stops)
    if not are_texts or len(stops) > MAX_STOPS:
        raise LocalError(f"stop must be up to {MAX_STOPS} strings, each of 1 to {MAX_STOP_LENGTH} characters.")
    return stops


def _read_bias(bias: Any) -> tuple[tuple[int, float], ...]:
    if bias is None:
        return ()
    if not isinstance(bias, Mapping) or len(bias) > MAX_BIASED_TOKENS:
        raise LocalError(f"logit_bias must map up to {MAX_BIASED_TOKENS} token ids to numbers, such as {{42: -100}}.")
    tokens = [check_number("A token id in logit_bias", token, 0, 2**31 - 1, whole=True) for token in bias]
    amounts = [check_number("A value in logit_bias", amount, -100, 100) for amount in bias.values()]
    return tuple(sorted(zip(tokens, amounts, strict=True)))
