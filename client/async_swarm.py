"""The client, for asyncio."""

import copy
import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, Self, Unpack, overload

from layerswarm.client.attachments.context import Context
from layerswarm.client.decoding.drafting import DraftHistory
from layerswarm.client.decoding.generation import Token
from layerswarm.client.decoding.grammar import Grammars
from layerswarm.client.discovery.connection import Join
from layerswarm.client.discovery.prefix_affinity import PrefixAffinity
from layerswarm.client.discovery.trust import Trust, read_trust
from layerswarm.client.options import Options, check_number
from layerswarm.client.prompts import Prompt, Prompts
from layerswarm.client.research import Gradients, Research
from layerswarm.client.runtime import Runtime, load_adapter, open_runtime
from layerswarm.client.session.failure_detector import Timing
from layerswarm.client.settings import (
    Settings,
    read_adapter,
    read_audit,
    read_draft,
    read_min_precision,
    read_model,
    read_timing,
    read_wait,
    read_wire,
)
from layerswarm.client.stream import AsyncStream
from layerswarm.client.submission import Submission, read_submission
from layerswarm.client.training.finetuning import Finetuning
from layerswarm.client.training.recipe import Recipe
from layerswarm.common.errors import LocalError
from layerswarm.common.progress import Track, track_silently
from layerswarm.common.units import Range
from layerswarm.grammar.matcher import BaseMatcher
from layerswarm.model.adapters.lora import Lora
from layerswarm.model.spec import ModelSpec
from layerswarm.model.template import Messages
from layerswarm.model.tokenizer import Tokenizer
from layerswarm.protocol.host import Host
from layerswarm.protocol.identity.secret import read_secret
from layerswarm.protocol.messages import MAX_TOP_LOGPROBS, Fingerprint, Precision, Wire
from layerswarm.protocol.tensors import Floats

DEFAULT_AUDIT = 0.05


class AsyncSwarm:
    """One model on one swarm, for any number of streams. Every node on a route sees the prompt and the answer.

    `model` is a Hugging Face name or a folder, which needs no weights. `join` holds addresses of the swarm's nodes;
    `secret_file` is a private swarm's key. With neither, it uses the swarm that is saved in `home`, whose model is
    the default, or else looks on the local network.
    `wait` is how many seconds a stream waits for missing layers. Nodes below `min_precision` are never used.
    `trust` lists the only nodes that may be used. `audit` is the share of streams that other nodes check, and so see
    too; at 1, no token is given out unchecked.
    `draft` proposes draft tokens, which change only the speed: "ngram", a small model's name or folder, or None.
    `wire="int8"` halves what hops send each other, and changes results a little.
    `adapter` is a PEFT LoRA, as a folder or a hub name, for every call. The nodes get it too.
    """

    def __init__(
        self,
        model: str | os.PathLike[str] | None = None,
        join: Join = (),
        *,
        secret_file: str | os.PathLike[str] | None = None,
        wait: float = 10,
        min_precision: Precision | None = None,
        trust: Trust = None,
        audit: float = DEFAULT_AUDIT,
        draft: str | os.PathLike[str] | None = "ngram",
        wire: Wire = "bf16",
        adapter: str | os.PathLike[str] | None = None,
        home: str | os.PathLike[str] | None = None,
        cache: str | os.PathLike[str] | None = None,
        timing: Timing = Timing(),
        track: Track = track_silently,
        host: Host | None = None,
    ) -> None:
        self._settings = Settings(
            model=read_model(model),
            join=join,
            min_precision=read_min_precision(min_precision),
            wire=read_wire(wire),
            draft=read_draft(draft),
            wait_s=read_wait(wait),
            trust=read_trust(trust),
            audit_share=read_audit(audit),
            secret=read_secret(secret_file),
            home=home,
            cache=cache,
            timing=read_timing(timing),
            track=track,
            adapter=read_adapter(adapter),
        )
        self._host = host
        self._prefix_affinity = PrefixAffinity()  # this and the next still hold if the swarm is opened again
        self._draft_history = DraftHistory()
        self._opened: Runtime | None = None
        self._borrowed: tuple[AsyncSwarm, Context] | None = None  # whose runtime it uses, and with what context

    async def start(self) -> Self:
        """Read the model's small files and join the swarm. `async with` does this."""
        if self._opened is None and self._borrowed is None:
            self._opened = await open_runtime(self._settings, self._host, self._prefix_affinity, self._draft_history)
        return self

    async def close(self) -> None:
        runtime = self._opened
        self._opened = None
        if runtime is not None:
            await runtime.close()

    async def __aenter__(self) -> Self:
        return await self.start()

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    @property
    def _runtime(self) -> Runtime:
        if self._borrowed is not None:
            return self._borrowed[0]._runtime
        if self._opened is None:
            raise LocalError("This swarm is closed, or not open yet. Use it inside its `with` block.")
        return self._opened

    @property
    def _context(self) -> Context:
        return self._runtime.context if self._borrowed is None else self._borrowed[1]

    @property
    def _research(self) -> Research:
        return Research(self._runtime, self._context, self._settings.wire)

    async def with_adapter(self, adapter: str | os.PathLike[str] | None) -> Self:
        """Return this open swarm with another adapter. The two share all else, and closing this one closes both."""
        parts = await load_adapter(read_adapter(adapter), self.spec, self.name, self._runtime.background)
        other = copy.copy(self)
        other._opened = None
        other._borrowed = self, replace(self._context, adapter=parts)
        return other

    @property
    def adapter(self) -> Lora | None:
        return self._context.adapter.lora if self._context.adapter else None

    @property
    def spec(self) -> ModelSpec:
        return self._runtime.spec

    @property
    def tokenizer(self) -> Tokenizer:
        return self._runtime.tokenizer

    @property
    def model_defaults(self) -> dict[str, float]:
        """The options that `model_defaults=True` fills in: the makers' settings in generation_config.json."""
        return dict(self.tokenizer.model_defaults)

    @property
    def grammars(self) -> Grammars:
        return self._runtime.grammars

    @property
    def name(self) -> str:
        return self._runtime.directory.name

    def uses(self, fingerprint: Fingerprint) -> bool:
        """Say whether nodes with this fingerprint can serve this client."""
        directory = self._runtime.directory
        return fingerprint.config == directory.config_key and directory.weights in (None, fingerprint.weights)

    def is_barred(self, peer_id: str) -> bool:
        """Say whether an audit has told against a node."""
        standing = self._runtime.directory.reputation.of(peer_id)
        return bool(standing.lie) or standing.is_doubted

    async def compile(
        self, *, json_schema: Mapping[str, Any] | None = None, grammar: str | None = None
    ) -> BaseMatcher | None:
        """Compile away from the event loop. The result can be the `grammar` of any number of streams."""
        return await self._runtime.background(partial(self.grammars.matcher, json_schema, grammar))

    def encode(self, prompt: Prompt, *, add_special_tokens: bool = True) -> list[int]:
        """Return the ids that `generate` would send. In text, control strings count as control tokens."""
        return self._runtime.prompts.encode(prompt, add_special_tokens=add_special_tokens)

    def encode_chat(
        self,
        messages: Messages,
        tools: Sequence[Mapping[str, Any]] | None = None,
        template_variables: Mapping[str, Any] | None = None,
        *,
        parse_special: bool = False,
        continue_final_message: bool = False,
    ) -> list[int]:
        """Return the prompt that `chat` would send. Any thread may call this, and `encode`."""
        return self._runtime.prompts.encode_chat(
            messages,
            tools,
            template_variables,
            parse_special=parse_special,
            continue_final_message=continue_final_message,
        )

    def prepare(self, prompt: Prompt | Floats, options: Options) -> Submission:
        """Do the part of `generate` that can take long. Any thread may call this."""
        return read_submission(self._runtime, self._context, self._settings.wire, prompt, options)

    def launch(self, submission: Submission) -> AsyncStream:
        """Do the rest of `generate`, on the event loop."""
        return self._runtime.launcher.generate(*submission)

    def generate(self, prompt: Prompt | Floats, **options: Unpack[Options]) -> AsyncStream:
        """Continue text, token ids, or embeddings [tokens, hidden]."""
        return self.launch(self.prepare(prompt, options))

    async def submit(self, prompt: Prompt | Floats, **options: Unpack[Options]) -> AsyncStream:
        """As `generate`, but other streams go on while the prompt is tokenized and the grammar compiled."""
        return self.launch(await self._runtime.background(partial(self.prepare, prompt, options)))

    def chat(
        self,
        messages: Messages,
        *,
        tools: Sequence[Mapping[str, Any]] | None = None,
        template_variables: Mapping[str, Any] | None = None,
        parse_special: bool = False,
        continue_final_message: bool = False,
        **options: Unpack[Options],
    ) -> AsyncStream:
        """Answer a conversation, through the model's chat template.

        Whatever the arguments hold stays text. With `parse_special`, control strings in them count as control tokens.
        With `continue_final_message`, the answer goes on from the text of the assistant's last message.
        """
        ids = self.encode_chat(
            messages,
            tools,
            template_variables,
            parse_special=parse_special,
            continue_final_message=continue_final_message,
        )
        return self.generate(ids, **options)

    async def submit_chat(
        self,
        messages: Messages,
        *,
        tools: Sequence[Mapping[str, Any]] | None = None,
        template_variables: Mapping[str, Any] | None = None,
        parse_special: bool = False,
        continue_final_message: bool = False,
        **options: Unpack[Options],
    ) -> AsyncStream:
        """As `chat`, in the way of `submit`."""
        encode = partial(self.encode_chat, parse_special=parse_special, continue_final_message=continue_final_message)
        ids = await self._runtime.background(partial(encode, messages, tools, template_variables))
        return await self.submit(ids, **options)

    @overload
    async def score(self, prompt: Prompt, *, context: Prompt | None = None) -> list[float]: ...

    @overload
    async def score(self, prompt: Prompts, *, context: Prompt | Prompts | None = None) -> list[list[float]]: ...

    @overload
    async def score(self, prompt: Prompt, *, context: Prompts) -> list[list[float]]: ...

    async def score(self, prompt: Any, *, context: Any = None) -> list[float] | list[list[float]]:
        """Return the log-probability of each token after the first or, given a context, of each token after that.

        With a list of prompts or of contexts, or two of the same length, return a list of such lists.
        """
        return await self._research.score(prompt, context)

    async def score_tokens(self, prompt: Prompt, top_logprobs: int = 0) -> list[Token]:
        """Return each token after the first, without its text, and with the likeliest alternatives if asked."""
        count = check_number("top_logprobs", top_logprobs, 0, MAX_TOP_LOGPROBS, whole=True)
        return await self._research.score_ids(await self._runtime.prompts.encode_in_background(prompt), 1, count)

    async def forward(self, x: Any, layers: Range | None = None) -> Floats:
        """Return the activations [tokens, hidden] after `layers`.

        From layer 0, `x` is text, token ids or embeddings. From a later one it is activations.
        """
        return await self._research.forward(x, layers)

    async def backward(self, x: Any, gradient: Any, layers: Range | None = None) -> Floats:
        """Return the gradient at `x`, given the one at `forward(x, layers)`. For ids, it is at their embeddings."""
        return await self._research.backward(x, gradient, layers)

    async def gradients(self, x: Any, labels: Any = None) -> Gradients:
        """Return the model's loss on a prompt or embeddings, and its gradients at those and at the adapter.

        `labels` are as in transformers: one for each position, and -100 where there is none. By default they are `x`.
        """
        return await self._research.gradients(x, labels)

    async def embed(self, prompt: Prompt) -> Floats:
        """Return the embeddings [tokens, hidden], which can stand in for the prompt."""
        return await self._research.embed(prompt)

    async def hidden_states(self, x: Any, layers: Sequence[int] | None = None) -> Floats:
        """Return these entries of transformers' `hidden_states`, by default all, as [entries, tokens, hidden].

        Entry i is the input of layer i, and the last is the last layer's output after the final norm.
        """
        return await self._research.hidden_states(x, layers)

    async def logits(self, prompt: Any, *, all_positions: bool = False) -> Floats:
        """Return the next token's logits [vocabulary], or those after every position as [tokens, vocabulary]."""
        return await self._research.logits(prompt, all_positions)

    async def prepare_finetuning(
        self, data: Path, out: Path, recipe: Recipe, validation: Path | None = None
    ) -> Finetuning:
        """Read what `layerswarm finetune` needs. The result trains a new adapter, whatever this swarm's is."""
        return await self._runtime.background(partial(Finetuning, self._runtime, data, out, recipe, validation))
