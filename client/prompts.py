"""Turns what a caller gives as a prompt into token ids that fit the model."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

from layerswarm.client.inputs import read_ids, too_long
from layerswarm.model.spec import ModelSpec
from layerswarm.model.template import Messages
from layerswarm.model.tokenizer import Tokenizer, TooManyTokensError
from layerswarm.protocol.host import Compute

Prompt = str | Sequence[int]
Prompts = list[str] | list[list[int]]

_SHORT_TEXT = 1000  # characters; the way to a thread and back would take longer than tokenizing them


@contextmanager
def _explaining_length(spec: ModelSpec) -> Iterator[None]:
    try:
        yield
    except TooManyTokensError as error:
        raise too_long(error.count_text, spec) from None


class PromptEncoder:
    """Tokenizes and checks prompts for one model. Any thread may use it."""

    def __init__(self, tokenizer: Tokenizer, spec: ModelSpec, background: Compute) -> None:
        self._tokenizer = tokenizer
        self._spec = spec
        self._background = background

    def encode(self, prompt: Prompt, *, add_special_tokens: bool = True) -> list[int]:
        if isinstance(prompt, str) and prompt:
            with _explaining_length(self._spec):
                prompt = self._tokenizer.encode(prompt, add_special_tokens=add_special_tokens, limit=self._spec.context)
        return read_ids(prompt, self._spec)

    async def encode_in_background(self, prompt: Prompt) -> list[int]:
        if isinstance(prompt, str) and len(prompt) > _SHORT_TEXT:
            return await self._background(partial(self.encode, prompt))
        return self.encode(prompt)

    def encode_chat(
        self,
        messages: Messages,
        tools: Sequence[Mapping[str, Any]] | None,
        template_variables: Mapping[str, Any] | None,
        *,
        parse_special: bool,
        continue_final_message: bool = False,
    ) -> list[int]:
        with _explaining_length(self._spec):
            ids = self._tokenizer.encode_chat(
                messages,
                tools,
                template_variables,
                parse_special=parse_special,
                continue_final_message=continue_final_message,
                limit=self._spec.context,
            )
        return read_ids(ids, self._spec)
