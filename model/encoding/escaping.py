"""Encoding a prompt whose texts spell control tokens, so that they stay text."""

import secrets
from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Any

import tokenizers

from layerswarm.model.encoding.added_tokens import AddedToken
from layerswarm.model.encoding.markup import Prompt
from layerswarm.model.encoding.windows import Encoded, WindowedEncoder

COMPILES = hasattr(tokenizers, "CompiledTokenizer")  # from 1.0 on; transformers holds its users below that
_STEPS = ("normalizer", "piece_normalizer", "pre_tokenizer", "decoder")


class EscapingEncoder:
    """A copy of a tokenizer, on the same model, that knows the control tokens only by secret names.

    The prompt goes through it in one piece, so a prefix space or a token's `rstrip` acts just as in the original.
    """

    def __init__(
        self,
        loaded: Any,
        original: WindowedEncoder,
        added: Sequence[AddedToken],
        controls: Collection[int],
        unknown: int | None,
    ) -> None:
        """`unknown` is the id that the model gives to text for which it has no piece, if there can be such text."""
        self._original = original.tokenizer
        self._unknown = unknown
        secret = secrets.token_hex(12)
        self._names = {token: f"\U0010fffd{secret}{token}\U0010fffd" for token in controls}
        escaping: Any = tokenizers.Tokenizer(loaded.model)
        for step in _STEPS:
            component = getattr(loaded, step, None)
            if component is not None:
                setattr(escaping, step, component)
        escaping.add_tokens([self._escaped(token) for token in added])
        escaping = escaping.compile() if COMPILES else escaping
        self._encoder = replace(original, tokenizer=escaping)
        # A control token can be a piece of the model's vocabulary too, which the model may put together from text.
        self._meanings = {
            token.id: self._spell(token)
            for token in added
            if token.id in controls and escaping.token_to_id(token.content) is not None
        }
        for token in added:
            self._meanings[escaping.token_to_id(self._names.get(token.id, token.content))] = [token.id]

    def encode(self, prompt: Prompt, most: int | None) -> Encoded:
        ids, is_whole = self._encoder.encode(prompt.spell(self._names), most)
        return Encoded([meant for token in ids for meant in self._meanings.get(token, (token,))], is_whole)

    def _escaped(self, token: AddedToken) -> Any:
        is_text = token.id not in self._names
        return tokenizers.AddedToken(
            self._names.get(token.id, token.content),
            lstrip=token.lstrip,
            rstrip=token.rstrip,
            single_word=is_text and token.single_word,
            normalized=is_text and bool(token.normalized),
        )

    def _spell(self, token: AddedToken) -> list[int]:
        """Return a piece's characters as pieces of their own, or failing that as bytes."""
        if token.id == self._unknown:
            return [token.id]
        ids: list[Any] = []
        for character in token.content:
            pieces = [self._original.token_to_id(character)]
            if pieces[0] in (None, token.id):
                pieces = [self._original.token_to_id(f"<0x{byte:02X}>") for byte in character.encode()]
            ids += [self._unknown] if None in pieces else pieces
        return [token.id] if None in ids else ids
