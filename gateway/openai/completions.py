"""`/v1/completions`."""

from collections.abc import AsyncGenerator, Sequence
from functools import partial
from typing import Any

from layerswarm.client import Token
from layerswarm.common.tasks import gather_or_cancel
from layerswarm.gateway.answers import Answers, PendingStream
from layerswarm.gateway.openai.bodies import CompletionBody
from layerswarm.gateway.openai.replies import Choice, Choices
from layerswarm.gateway.served import Served

DEFAULT_MAX_TOKENS = 16
_LISTS = ("tokens", "token_logprobs", "top_logprobs", "text_offset")


def new_choices(answers: Answers) -> Choices:
    return Choices(answers, "cmpl-", ("text_completion", "text_completion"), _join)


async def start(body: CompletionBody, prompts: Sequence[str | list[int]], choices: Choices) -> None:
    answers = choices.answers
    longest = DEFAULT_MAX_TOKENS if body.longest is None else body.longest
    all_options = [body.sampling(longest or None, body.stop, choice) for choice in range(body.n)]
    encoded = await answers.offloader.run(partial(_encode_prompts, prompts, body, answers.served))
    answers.offloader.end_turn()
    all_ids = [ids for _, ids in encoded]
    constrained_by = "grammar" if body.grammar else "response_format"
    matcher = await answers.compile(body.schema(), body.grammar or None, body.stop, constrained_by)
    answers.prompt_tokens = sum(map(len, all_ids))
    wants_scores = body.echo and body.logprobs is not None
    # Scoring comes first, so that generating finds the prompt in the nodes' caches.
    scores = await gather_or_cancel(answers.score(ids, body.logprobs or 0) for ids in all_ids if wants_scores)
    for number, (text, ids) in enumerate(encoded):
        scored = [Token(ids[0], "", 0.0), *scores[number]] if wants_scores else []
        for options in all_options:
            pending = None
            if longest:
                pending = answers.generate(ids, options | {"top_logprobs": body.logprobs, "grammar": matcher})
            choices.chunks.append(_choice(len(choices.chunks), text, scored, pending, body, answers))


def _encode_prompts(
    prompts: Sequence[str | list[int]], body: CompletionBody, served: Served
) -> list[tuple[str, list[int]]]:
    """Return each prompt's text and ids."""
    encoded = []
    for prompt in prompts:
        ids = served.swarm.encode(prompt, add_special_tokens=body.add_special_tokens)
        text = prompt if isinstance(prompt, str) else served.bytes_of(ids).decode(errors="replace")
        encoded.append((text, ids))
    return encoded


async def _choice(
    index: int,
    prompt: str,
    scored: Sequence[Token],
    pending: PendingStream | None,
    body: CompletionBody,
    answers: Answers,
) -> AsyncGenerator[Choice]:
    def chunk(text: str, logprobs: dict[str, list[Any]] | None = None, finish_reason: str | None = None) -> Choice:
        return {"index": index, "text": text, "logprobs": logprobs, "finish_reason": finish_reason}

    def lists(tokens: Sequence[Token], offset: int, text: str) -> dict[str, list[Any]] | None:
        return None if body.logprobs is None else _lists(tokens, offset, offset + len(text), answers.served)

    if body.echo:
        logprobs = await answers.offloader.run(partial(lists, scored, 0, prompt))
        if logprobs is not None:
            logprobs["token_logprobs"][0] = None
            logprobs["top_logprobs"][0] = None
        yield chunk(prompt, logprobs)
    offset = len(prompt)
    if pending is None:
        yield chunk("", finish_reason="length")
        return
    stream = await pending
    # A scorer counts on one entry for each generated token, even for an end token.
    async for text, tokens in answers.pieces(stream, keep_all=body.echo):
        yield chunk(text, lists(tokens, offset, text))
        offset += len(text)
    yield chunk("", finish_reason=stream.finish_reason)


def _lists(tokens: Sequence[Token], offset: int, end: int, served: Served) -> dict[str, list[Any]]:
    lists: dict[str, list[Any]] = {name: [] for name in _LISTS}
    for token in tokens:
        top: dict[str, float] = {}
        for each, logprob in (*token.top, (token.id, token.logprob)):  # of two with one text, the likelier stays
            top.setdefault(served.text_of(each), logprob)
        for name, value in zip(_LISTS, (served.text_of(token.id), token.logprob, top, min(offset, end)), strict=True):
            lists[name].append(value)
        offset += sum(byte & 0xC0 != 0x80 for byte in served.bytes_of([token.id]))  # characters that begin in it
    return lists


def _join(chunks: Sequence[Choice]) -> Choice:
    parts = [chunk["logprobs"] for chunk in chunks if chunk["logprobs"]]
    logprobs = {name: [value for part in parts for value in part[name]] for name in _LISTS} if parts else None
    return chunks[-1] | {"text": "".join(chunk["text"] for chunk in chunks), "logprobs": logprobs}
