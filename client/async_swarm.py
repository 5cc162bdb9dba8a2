"""The client, for asyncio."""

import asyncio
import dataclasses
import math
import os
import threading
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import TYPE_CHECKING, Any, Self, Unpack

import numpy as np
from msgspec.structs import replace

from layerswarm.client.audit.audited_generation import AuditedGeneration
from layerswarm.client.decoding.drafters import Drafter, NgramDrafter
from layerswarm.client.decoding.generation import Generation, Token
from layerswarm.client.decoding.grammar import Grammars
from layerswarm.client.decoding.speculation import Odds, Speculation
from layerswarm.client.discovery.connection import Connection, Join, client_host, read_join
from layerswarm.client.discovery.directory import Directory
from layerswarm.client.discovery.prefix_affinity import PrefixAffinity
from layerswarm.client.discovery.trust import Trust, read_trust
from layerswarm.client.errors import ContextLengthError
from layerswarm.client.options import Options, check_number, read_activations, read_ids, read_options
from layerswarm.client.session.dispatcher import Dispatcher
from layerswarm.client.session.failure_detector import Timing
from layerswarm.client.session.request import Request
from layerswarm.client.session.router import RouteRequirements
from layerswarm.client.session.session import Session
from layerswarm.client.stream import AsyncStream
from layerswarm.common.errors import LocalError, SwarmError, explain_missing_extra
from layerswarm.common.progress import Track, track_silently
from layerswarm.common.tasks import Tasks
from layerswarm.common.units import Range, check_range
from layerswarm.grammar.matcher import BaseMatcher
from layerswarm.model.cache import resolve_cache
from layerswarm.model.checkpoint import Checkpoint, open_checkpoint
from layerswarm.model.sources.backoff import run_stoppably
from layerswarm.model.sources.source import MissingWeightsError
from layerswarm.model.spec import ModelSpec
from layerswarm.model.template import Messages
from layerswarm.model.tokenizer import Tokenizer, TooManyTokensError
from layerswarm.protocol.features import needed_features
from layerswarm.protocol.host import Compute, Host
from layerswarm.protocol.identity.secret import read_secret
from layerswarm.protocol.messages import MAX_TOP_LOGPROBS, PRECISIONS, Fingerprint, Precision, Sampling, Wire
from layerswarm.protocol.tensors import Floats

if TYPE_CHECKING:
    from layerswarm.client.decoding.draft_model import DraftModel

Prompt = str | Sequence[int]
DEFAULT_AUDIT = 0.05
_SHORT_TEXT = 1000  # characters; the way to a thread and back would take longer than tokenizing them


@contextmanager
def _explaining_length() -> Iterator[None]:
    try:
        yield
    except TooManyTokensError as error:
        count = str(error.tokens) if error.is_exact else f"at least {error.tokens}"
        raise ContextLengthError(f"The prompt has {count} tokens, but the model's context is {error.limit}.") from None


@dataclasses.dataclass(frozen=True)
class _Started:
    spec: ModelSpec
    tokenizer: Tokenizer
    dispatcher: Dispatcher
    grammars: Grammars
    compute: Compute
    background: Compute
    draft_model: "DraftModel | None"


class AsyncSwarm:
    """One model on one swarm, for any number of streams. Every node on a route sees the prompt and the answer.

    `model` is a Hugging Face name or a folder, which needs no weights. `join` holds addresses of the swarm's nodes;
    without any, it looks on the local network. `secret_file` is a private swarm's key.
    `wait` is how many seconds a stream waits for missing layers. Nodes below `min_precision` are never used.
    `trust` lists the only nodes that may be used. `audit` is the share of streams that other nodes check, and so see
    too; at 1, no token is given out unchecked.
    `draft` guesses tokens ahead, which changes only the speed: "ngram", a small model's name or folder, or None.
    `wire="int8"` halves what hops send each other, and changes results a little.
    """

    def __init__(
        self,
        model: str | os.PathLike[str],
        join: Join = (),
        *,
        secret_file: str | os.PathLike[str] | None = None,
        wait: float = 10,
        min_precision: Precision | None = None,
        trust: Trust = None,
        audit: float = DEFAULT_AUDIT,
        draft: str | os.PathLike[str] | None = "ngram",
        wire: Wire = "bf16",
        home: str | os.PathLike[str] | None = None,
        cache: str | os.PathLike[str] | None = None,
        timing: Timing = Timing(),
        track: Track = track_silently,
        host: Host | None = None,
    ) -> None:
        if not isinstance(model, str | os.PathLike):
            raise LocalError(f"model must be a hub name or a folder, not {type(model).__name__}.")
        if min_precision not in (None, *PRECISIONS):
            raise LocalError(f"min_precision must be one of {', '.join(PRECISIONS)}, not {min_precision!r}.")
        if wire not in ("bf16", "int8"):
            raise LocalError(f"wire must be bf16 or int8, not {wire!r}.")
        if not isinstance(draft, str | os.PathLike | None):
            raise LocalError(f'draft must be "ngram", a model or None, not {type(draft).__name__}.')
        self._draft, self._wire = None if draft == "none" else draft, wire
        self._odds = defaultdict[bool, Odds](Odds)  # for greedy streams, and for the others
        self._model, self._join, self._home, self._cache, self._host = model, join, home, cache, host
        self._wait_s: float = check_number("wait", wait, 0, math.inf)
        self._min_precision, self._timing, self._track = min_precision, timing, track
        self._trust, self._audit_share = read_trust(trust), check_number("audit", audit, 0, 1)
        self._secret = read_secret(secret_file)
        self._started: _Started | None = None
        self._tasks, self._prefix_affinity = Tasks(), PrefixAffinity()

    async def start(self) -> Self:
        """Read the model's small files and join the swarm. `async with` does this."""
        if self._started is not None:
            return self
        addresses, host = read_join(self._join), self._host or client_host(self._home)
        connection, stop = Connection(host, addresses, self._secret), threading.Event()
        try:
            checkpoint, tokenizer, weights = await run_stoppably(host.compute, self._read_model)
            directory = Directory(connection, checkpoint.source.name, checkpoint.config_key, weights, self._trust)
            await connection.join()
            draft_model = (
                await host.compute(partial(self._load_draft, tokenizer, stop)) if self._has_draft_model else None
            )
        except BaseException:
            stop.set()
            await connection.close()
            raise
        board, grammars = Dispatcher(connection, directory, self._timing), Grammars(checkpoint, tokenizer)
        background = host.background or host.compute
        self._started = _Started(checkpoint.spec, tokenizer, board, grammars, host.compute, background, draft_model)
        return self

    @property
    def _has_draft_model(self) -> bool:
        return self._draft not in (None, "ngram")

    def _load_draft(self, tokenizer: Tokenizer, stop: threading.Event) -> "DraftModel":
        try:
            from layerswarm.client.decoding.draft_model import DraftModel
        except ModuleNotFoundError:
            raise LocalError(explain_missing_extra("A draft model")) from None
        try:
            return DraftModel(self._draft or "", tokenizer, resolve_cache(self._cache, self._home), self._track, stop)
        except LocalError as error:
            raise LocalError(f"The draft is neither ngram nor none, and cannot be used as a model. {error}") from None

    def _new_drafter(self, sampling: Sampling) -> Drafter:
        if (model := self._ready.draft_model) is None:
            return NgramDrafter()
        from layerswarm.client.decoding.draft_model import ModelDrafter

        return ModelDrafter(model, replace(sampling, top_logprobs=0), self._ready.compute)

    def _read_model(self) -> tuple[Checkpoint, Tokenizer, str | None]:
        checkpoint = open_checkpoint(self._model, resolve_cache(self._cache, self._home))
        try:
            weights = checkpoint.weights(self._track)[0].weights
        except MissingWeightsError:
            weights = None
        return checkpoint, Tokenizer(checkpoint), weights

    async def close(self) -> None:
        started, self._started = self._started, None
        if started is not None:
            await self._tasks.close()
            started.grammars.close()
            await started.dispatcher.directory.close()
            await started.dispatcher.connection.close()
            if started.draft_model is not None:
                started.draft_model.close()

    async def __aenter__(self) -> Self:
        return await self.start()

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    @property
    def _ready(self) -> _Started:
        if self._started is None:
            raise LocalError("This swarm is not open. Use it inside `async with`.")
        return self._started

    @property
    def spec(self) -> ModelSpec:
        return self._ready.spec

    @property
    def tokenizer(self) -> Tokenizer:
        return self._ready.tokenizer

    @property
    def name(self) -> str:
        return self._ready.dispatcher.directory.name

    def uses(self, fingerprint: Fingerprint) -> bool:
        """Say whether nodes with this fingerprint can serve this client."""
        directory = self._ready.dispatcher.directory
        return fingerprint.config == directory.config_key and directory.weights in (None, fingerprint.weights)

    def is_barred(self, peer_id: str) -> bool:
        """Say whether an audit has told against a node."""
        standing = self._ready.dispatcher.directory.reputation.of(peer_id)
        return bool(standing.lie) or standing.is_doubted

    @property
    def grammars(self) -> Grammars:
        return self._ready.grammars

    async def compile(
        self, *, json_schema: Mapping[str, Any] | None = None, grammar: str | None = None
    ) -> BaseMatcher | None:
        """Compile away from the event loop. The result can be the `grammar` of any number of streams."""
        return await self._ready.background(partial(self.grammars.matcher, json_schema, grammar))

    def generate(self, prompt: Prompt, **options: Unpack[Options]) -> AsyncStream:
        """Continue text or token ids."""
        ids, board = self.encode(prompt), self._ready.dispatcher
        sampling, ending = read_options(options, board.connection.rng)
        if sampling.logit_bias and (token := sampling.logit_bias[-1][0]) >= self.spec.vocab_size:
            raise LocalError(
                f"logit_bias names token {token}, which is outside the vocabulary of {self.spec.vocab_size}."
            )
        if sampling.has_penalties:
            sampling = replace(sampling, prompt_tokens=len(ids))
        matcher = self.grammars.matcher(options.get("json_schema"), options.get("grammar"))
        if matcher is not None and (ending.ignore_eos or ending.stops):
            raise LocalError(
                "stop and ignore_eos cannot go with a schema or grammar, which decides where the answer ends."
            )
        expected = min(self.spec.context, len(ids) + (ending.max_tokens or self.spec.context))
        start = partial(self._start_answer, ids, sampling, matcher, expected)
        background = self._ready.background
        generation: Generation
        if board.connection.rng.random() < self._audit_share:
            is_strict = self._audit_share == 1
            generation = AuditedGeneration(start, self.tokenizer, ending, is_strict=is_strict, background=background)
        else:
            session, matcher = start((), (), ())
            generation = Generation(session, self.tokenizer, ending, matcher, background=background)
        task = self._tasks.spawn(generation.run())
        task.add_done_callback(lambda _: self._remember(generation.session))
        return AsyncStream(generation, task)

    def _start_answer(
        self,
        prompt: list[int],
        sampling: Sampling,
        unused: BaseMatcher | None,
        expected_tokens: int,
        answer: Sequence[int],
        shunned: Collection[str],
        second_choice: Collection[str],
    ) -> tuple[Session, BaseMatcher | None]:
        """Make the session that goes on after the part of an answer that is already known."""
        ids, matcher = [*prompt, *answer], unused and unused.copy()
        request = Request("generate", self.spec, ids, sampling, delivered=len(ids) - 1)
        if matcher is not None:
            request.mask = matcher.mask
            for token in answer:
                matcher.push(token)
        elif self._draft is not None:
            odds = self._odds[sampling.temperature == 0]
            request.speculation = Speculation(self._new_drafter(sampling), odds, ids, self.spec.vocab_size)
        warm = self._prefix_affinity.find(ids, asyncio.get_running_loop().time())
        wish = self._wish(request, (0, self.spec.layer_count), expected_tokens)
        wish = dataclasses.replace(wish, warm=warm, shunned=frozenset(shunned), second_choice=frozenset(second_choice))
        return Session(self._ready.dispatcher, request, wish), matcher

    def _remember(self, session: Session) -> None:
        self._prefix_affinity.remember(session.request.ids, session.route, asyncio.get_running_loop().time())

    def chat(
        self,
        messages: Messages,
        *,
        tools: Sequence[Mapping[str, Any]] | None = None,
        template_variables: Mapping[str, Any] | None = None,
        parse_special: bool = False,
        **options: Unpack[Options],
    ) -> AsyncStream:
        """Answer a conversation, through the model's chat template.

        Whatever the arguments hold stays text. With `parse_special`, control strings in them count as control tokens.
        """
        ids = self.encode_chat(messages, tools, template_variables, parse_special=parse_special)
        return self.generate(ids, **options)

    def encode_chat(
        self,
        messages: Messages,
        tools: Sequence[Mapping[str, Any]] | None = None,
        template_variables: Mapping[str, Any] | None = None,
        *,
        parse_special: bool = False,
    ) -> list[int]:
        """Return the prompt that `chat` would send. Any thread may call this, and `encode`."""
        with _explaining_length():
            ids = self.tokenizer.encode_chat(
                messages, tools, template_variables, parse_special=parse_special, limit=self.spec.context
            )
        return read_ids(ids, self.spec)

    async def score(self, prompt: Prompt) -> list[float]:
        """Return the log-probability of each token after the first."""
        return [token.logprob for token in await self.score_tokens(prompt)]

    async def score_tokens(self, prompt: Prompt, top_logprobs: int = 0) -> list[Token]:
        """Return each token after the first, without its text, and with the likeliest alternatives if asked."""
        count = check_number("top_logprobs", top_logprobs, 0, MAX_TOP_LOGPROBS, whole=True)
        request = Request("score", self.spec, await self._encode_in_background(prompt), Sampling(top_logprobs=count))
        await self._complete(request, (0, self.spec.layer_count))
        results = zip(request.ids[1:], request.logprobs, request.tops, strict=False)
        return [Token(token, "", logprob, top) for token, logprob, top in results]

    async def forward(self, x: Any, layers: Range | None = None) -> Floats:
        """Return the activations [tokens, hidden] after `layers`, for token ids (from layer 0) or activations."""
        if layers is not None and (not isinstance(layers, tuple | list) or len(layers) != 2):
            raise LocalError("layers must be a pair, such as (0, 10).")
        start, stop = (
            check_number("A layer", each, -math.inf, math.inf, whole=True)
            for each in layers or (0, self.spec.layer_count)
        )
        check_range((start, stop), self.spec.layer_count)
        inputs = read_activations(x, self.spec) if start else None
        ids = await self._encode_in_background(x) if inputs is None else [0] * len(inputs)
        request = Request("forward", self.spec, ids, inputs=inputs)
        await self._complete(request, (start, stop))
        return np.concatenate(request.outputs)

    def encode(self, prompt: Prompt, *, add_special_tokens: bool = True) -> list[int]:
        """Return the ids that `generate` would send. In text, control strings count as control tokens."""
        if isinstance(prompt, str) and prompt:
            with _explaining_length():
                prompt = self.tokenizer.encode(prompt, add_special_tokens=add_special_tokens, limit=self.spec.context)
        return read_ids(prompt, self.spec)

    async def _encode_in_background(self, prompt: Prompt) -> list[int]:
        if isinstance(prompt, str) and len(prompt) > _SHORT_TEXT:
            return await self._ready.background(partial(self.encode, prompt))
        return self.encode(prompt)

    def _wish(self, request: Request, layers: Range, expected_tokens: int) -> RouteRequirements:
        request.wire, is_narrow, is_masked = self._wire, self._wire == "int8", request.mask is not None
        return RouteRequirements(
            layers,
            expected_tokens,
            self._wait_s,
            self._min_precision,
            ring=self._timing.ring and request.goal == "generate" and not is_masked,
            row_bytes=self.spec.hidden_size * (1 if is_narrow else 2),
            features=needed_features(request.sampling, self._wire, is_masked=is_masked),
            is_narrow=is_narrow,
            wants_twins=self._audit_share == 1 and request.goal == "generate",
        )

    async def _complete(self, request: Request, layers: Range) -> None:
        async def run() -> SwarmError | None:
            try:
                await session.run()
            except SwarmError as error:
                return error
            return None

        session = Session(self._ready.dispatcher, request, self._wish(request, layers, len(request.ids)))
        task = self._tasks.spawn(run())  # so that `close` ends it
        try:
            await asyncio.wait([task])
        finally:
            task.cancel()
        if error := SwarmError("The swarm was closed before the work ended.") if task.cancelled() else task.result():
            raise error
