"""Text to token ids, and a stream of ids back to text."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import msgspec
import tokenizers
from tokenizers.decoders import DecodeStream

from layerswarm.model.checkpoint import Checkpoint
from layerswarm.model.source import Source, read_json
from layerswarm.model.template import ChatTemplate, special_tokens
from layerswarm.protocol.errors import LocalError, printable

_CONTEXT_TOKENS = 8  # of the prompt; enough to tell whether the first word of the answer follows a space
_BROKEN = "\ufffd"
_COMPILES = hasattr(tokenizers, "CompiledTokenizer")  # from 1.0 on; transformers holds its users below that


def describe_tokenizer(source: Source) -> str:
    """Return `tokenizer.json` without the truncation and padding that training may have left in it."""
    description = (read_json(source, "tokenizer.json") or {}) | {"truncation": None, "padding": None}
    return msgspec.json.encode(description).decode()


class Tokenizer:
    def __init__(self, checkpoint: Checkpoint) -> None:
        source = checkpoint.source
        description = describe_tokenizer(source)
        try:
            loaded: Any = tokenizers.Tokenizer.from_str(description)
            self._tokenizer = loaded.compile() if _COMPILES else loaded
        except Exception as error:  # the library raises no narrower type
            raise LocalError(f"tokenizer.json of {source.name} is damaged: {printable(str(error))}.") from None
        self.template = ChatTemplate(source)
        end_token = special_tokens(source).get("eos_token")
        end_id = self._tokenizer.token_to_id(end_token) if end_token else None
        self.end_ids = checkpoint.end_ids | ({end_id} if end_id is not None else set())
        self.longest_token = max(map(len, self._tokenizer.get_vocab()))  # in characters

    def encode(self, text: str, *, add_special_tokens: bool = True) -> list[int]:
        try:
            return list(self._tokenizer.encode(text, add_special_tokens=add_special_tokens).ids)
        except (TypeError, UnicodeError):
            raise LocalError("The prompt is not valid Unicode text.") from None

    def vocabulary(self) -> dict[str, int]:
        return dict(self._tokenizer.get_vocab())

    def decoder(self, prompt: Sequence[int]) -> "Decoder":
        return Decoder(self._tokenizer, prompt)


class Decoder:
    """Gives an answer's text as its tokens come, and never half of a character."""

    def __init__(self, tokenizer: Any, prompt: Sequence[int]) -> None:
        self._tokenizer = tokenizer
        context = list(prompt[-_CONTEXT_TOKENS:])
        while tokenizer.decode(context).startswith(_BROKEN):
            del context[0]
        self._step = self._start([] if tokenizer.decode(context).endswith(_BROKEN) else context)
        self._held: list[int] = []

    def _start(self, context: list[int]) -> Callable[[int], str | None]:
        if _COMPILES:
            stream = self._tokenizer.decode_stream(context, skip_special_tokens=True)
            return partial(stream.step)
        return partial(DecodeStream(ids=context, skip_special_tokens=True).step, self._tokenizer)

    def step(self, token: int) -> str:
        try:
            text = self._step(token)
        except Exception:  # bytes that never form a character can alter text already given, which the library refuses
            self._step = self._start([])
            text = self._step(token)
        self._held = [] if text else [*self._held, token]
        return text or ""

    def release(self) -> str:
        """At the end of an answer, give the whole characters that wait in front of an unfinished one."""
        return str(self._tokenizer.decode(self._held, skip_special_tokens=True)).rstrip(_BROKEN)


def open_end(text: str, markers: Sequence[str]) -> int:
    """Return from where on the text could be the beginning of a marker."""
    return next((at for at in range(len(text)) if any(marker.startswith(text[at:]) for marker in markers)), len(text))


class StopStrings:
    """Holds back text that may turn out to begin a stop string."""

    def __init__(self, stops: Sequence[str]) -> None:
        self._stops = stops
        self._held = ""
        self.matched = False

    def feed(self, text: str) -> str:
        text = self._held + text
        if found := [at for stop in self._stops if (at := text.find(stop)) >= 0]:
            self.matched, self._held = True, ""
            return text[: min(found)]
        safe = open_end(text, self._stops)
        self._held = text[safe:]
        return text[:safe]

    def release(self) -> str:
        held, self._held = self._held, ""
        return held
