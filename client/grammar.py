"""Answers that fit a JSON schema or a grammar. llguidance works out, here in the client, which tokens may come next."""

import copy
import json
from collections.abc import Mapping
from functools import cached_property, lru_cache
from typing import TYPE_CHECKING, Any

from layerswarm.model.checkpoint import Checkpoint
from layerswarm.model.tokenizer import Tokenizer, describe_tokenizer
from layerswarm.protocol.errors import LocalError, printable

if TYPE_CHECKING:
    from llguidance import LLMatcher, LLTokenizer

MAX_GRAMMAR_CHARACTERS = 1 << 18
# Left free, a small model can fill its whole answer with white space.
_JSON_STYLE = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
# Forced text would be tokenized as a prompt is, so a constant that spells a special token would become that token.
_NO_FORCING = '%llguidance {"no_forcing": true}'


class GrammarError(LocalError):
    """A schema or grammar is invalid, or uses what cannot be enforced."""


def json_rule(schema: Mapping[str, Any]) -> str:
    """Return the part of a Lark grammar that stands for JSON of this schema."""
    try:
        return "%json " + json.dumps({"x-guidance": _JSON_STYLE, **schema}, allow_nan=False)
    except (TypeError, ValueError, RecursionError):
        raise GrammarError(
            "json_schema must be a dict that JSON can hold, such as Model.model_json_schema()."
        ) from None


class Matcher:
    """Follows one answer."""

    def __init__(self, matcher: "LLMatcher") -> None:
        self._matcher = matcher
        self._mask = matcher.compute_bitmask()

    def copy(self) -> "Matcher":
        other = copy.copy(self)
        other._matcher = self._matcher.deep_copy()
        return other

    def mask(self) -> bytes:
        return self._mask

    def take(self, token: int) -> str | None:
        """Return what is wrong, if the answer cannot go on."""
        self._matcher.consume_token(token)
        self._mask = self._matcher.compute_bitmask()
        return f"The grammar cannot go on: {_first_line(self._matcher)}" if self._matcher.is_error() else None


class Grammars:
    def __init__(self, checkpoint: Checkpoint, tokenizer: Tokenizer) -> None:
        self._checkpoint, self._tokenizer = checkpoint, tokenizer
        self._compiled = lru_cache(16)(self._compile)

    @cached_property
    def tokens(self) -> "LLTokenizer":
        """It takes a few tenths of a second to build, so a server asks for it on another thread first."""
        from llguidance import LLTokenizer

        source, end_ids = self._checkpoint.source, sorted(self._tokenizer.end_ids)
        size = max(self._checkpoint.spec.vocab_size, max(self._tokenizer.vocabulary().values()) + 1)
        try:
            return LLTokenizer(describe_tokenizer(source), size, end_ids or None)
        except ValueError as error:
            raise GrammarError(f"Grammars cannot use the tokenizer of {source.name}: {printable(str(error))}") from None

    def matcher(self, json_schema: Mapping[str, Any] | None, grammar: str | None) -> Matcher | None:
        """The last few are remembered, so a server can have a large one compiled on another thread first."""
        if json_schema is None and grammar is None:
            return None
        if json_schema is not None and grammar is not None:
            raise GrammarError("Give json_schema or grammar, not both.")
        text = grammar if json_schema is None else f"start: {json_rule(json_schema)}"
        if not isinstance(text, str) or len(text) > MAX_GRAMMAR_CHARACTERS:
            raise GrammarError(f"A grammar or schema is text of at most {MAX_GRAMMAR_CHARACTERS} characters.")
        return self._compiled(text).copy()

    def _compile(self, text: str) -> Matcher:
        from llguidance import LLMatcher

        try:
            compiled = LLMatcher(self.tokens, LLMatcher.grammar_from_lark(f"{text}\n{_NO_FORCING}"), log_level=0)
        except (ValueError, UnicodeError) as error:
            raise GrammarError(f"The schema or grammar cannot be read: {printable(str(error))}") from None
        matcher = Matcher(compiled)
        if compiled.is_error():
            raise GrammarError(f"The schema or grammar cannot be enforced: {_first_line(compiled)}")
        return matcher


def _first_line(matcher: "LLMatcher") -> str:
    return printable(matcher.get_error().strip().partition("\n")[0])
