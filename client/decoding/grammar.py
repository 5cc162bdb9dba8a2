"""Answers that fit a JSON schema or a grammar. The client's grammar workers work out which tokens may come next."""

from collections.abc import Mapping
from functools import cached_property, lru_cache
from typing import TYPE_CHECKING, Any

from layerswarm.common.errors import printable
from layerswarm.grammar.ipc import Vocabulary
from layerswarm.grammar.matcher import BaseMatcher, Matcher
from layerswarm.grammar.pool import WorkerPool
from layerswarm.grammar.remote import RemoteMatcher
from layerswarm.grammar.rules import MAX_GRAMMAR_CHARACTERS, GrammarError, grammar_text, json_rule
from layerswarm.model.checkpoint import Checkpoint
from layerswarm.model.tokenizer import Tokenizer, describe_tokenizer

if TYPE_CHECKING:
    from llguidance import LLTokenizer

__all__ = ["MAX_GRAMMAR_CHARACTERS", "GrammarError", "Grammars", "Matcher", "json_rule"]


class Grammars:
    """Compiles schemas and grammars for one model's tokenizer. Any thread may use it."""

    def __init__(self, checkpoint: Checkpoint, tokenizer: Tokenizer) -> None:
        self._checkpoint = checkpoint
        self._tokenizer = tokenizer
        self._pool = WorkerPool(lambda: self._vocabulary)
        self._compiled = lru_cache(16)(self._compile)

    @cached_property
    def _vocabulary(self) -> Vocabulary:
        size = max(self._checkpoint.spec.vocab_size, max(self._tokenizer.vocabulary().values()) + 1)
        return Vocabulary(describe_tokenizer(self._checkpoint.source), size, sorted(self._tokenizer.end_ids))

    @cached_property
    def tokens(self) -> "LLTokenizer":
        """It takes a few tenths of a second to build, so a server asks for it on another thread first."""
        from llguidance import LLTokenizer

        vocabulary = self._vocabulary
        try:
            return LLTokenizer(vocabulary.tokenizer, vocabulary.size, vocabulary.end_ids or None)
        except ValueError as error:
            name = self._checkpoint.source.name
            raise GrammarError(f"Grammars cannot use the tokenizer of {name}: {printable(str(error))}") from None

    def matcher(self, json_schema: Mapping[str, Any] | None, grammar: str | BaseMatcher | None) -> BaseMatcher | None:
        """Compiling can take seconds, so a server calls this on another thread, and gives the result as `grammar`."""
        if isinstance(grammar, BaseMatcher) and json_schema is None:
            return grammar.copy()
        text = grammar_text(json_schema, grammar)
        return None if text is None else self._compiled(text).copy()

    def _compile(self, text: str) -> RemoteMatcher:
        matcher = RemoteMatcher(self._pool, text)
        matcher.compute()
        return matcher

    def close(self) -> None:
        self._pool.close()
