"""Text to token ids, and a stream of ids back to text."""

from collections.abc import Sequence

import tokenizers
from tokenizers.decoders import DecodeStream

from layerswarm.model.checkpoint import Checkpoint
from layerswarm.model.source import read_text
from layerswarm.model.template import ChatTemplate, special_tokens
from layerswarm.protocol.errors import LocalError, printable

_CONTEXT_TOKENS = 8  # of the prompt; enough to tell whether the first word of the answer follows a space
_BROKEN = "\ufffd"


class Tokenizer:
    def __init__(self, checkpoint: Checkpoint) -> None:
        source = checkpoint.source
        try:
            self._tokenizer = tokenizers.Tokenizer.from_str(read_text(source, "tokenizer.json") or "")
        except Exception as error:  # the library raises no narrower type
            raise LocalError(f"tokenizer.json of {source.name} is damaged: {printable(str(error))}.") from None
        self._tokenizer.no_truncation()
        self._tokenizer.no_padding()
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

    def decoder(self, prompt: Sequence[int]) -> "Decoder":
        return Decoder(self._tokenizer, prompt)


class Decoder:
    """Gives an answer's text as its tokens come, and never half of a character."""

    def __init__(self, tokenizer: tokenizers.Tokenizer, prompt: Sequence[int]) -> None:
        self._tokenizer = tokenizer
        context = list(prompt[-_CONTEXT_TOKENS:])
        while tokenizer.decode(context).startswith(_BROKEN):
            del context[0]
        if tokenizer.decode(context).endswith(_BROKEN):
            context = []
        self._stream = DecodeStream(ids=context, skip_special_tokens=True)
        self._held: list[int] = []

    def step(self, token: int) -> str:
        try:
            text = self._stream.step(self._tokenizer, token)
        except Exception:  # bytes that never form a character can alter text already given, which the library refuses
            self._stream = DecodeStream(skip_special_tokens=True)
            text = self._stream.step(self._tokenizer, token)
        self._held = [] if text else [*self._held, token]
        return text or ""

    def release(self) -> str:
        """At the end of an answer, give the whole characters that wait in front of an unfinished one."""
        return str(self._tokenizer.decode(self._held, skip_special_tokens=True)).rstrip(_BROKEN)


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
        open_ends = (at for at in range(len(text)) if any(stop.startswith(text[at:]) for stop in self._stops))
        safe = next(open_ends, len(text))
        self._held = text[safe:]
        return text[:safe]

    def release(self) -> str:
        held, self._held = self._held, ""
        return held
