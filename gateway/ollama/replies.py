"""An answer as Ollama's lines of JSON, or as the one object that they add up to."""

from collections.abc import AsyncGenerator, Sequence
from datetime import UTC, datetime

from layerswarm.gateway.answers import Answers
from layerswarm.gateway.core.blocks import Block, Closes, Grows, changes_of
from layerswarm.gateway.core.reply import Reply, describe_logprobs
from layerswarm.gateway.core.sending import Json, new_id
from layerswarm.gateway.ollama.bodies import Body, ChatBody


def line(body: Body, content: str = "", thinking: str = "", calls: Sequence[Json] = ()) -> Json:
    """Return a line that is not the last. With nothing in it, it keeps a stream alive."""
    heading = {"model": body.model, "created_at": datetime.now(UTC), "done": False}
    extras = {name: value for name, value in (("thinking", thinking), ("tool_calls", calls)) if value}
    if isinstance(body, ChatBody):
        return heading | {"message": {"role": "assistant", "content": content, **extras}}
    return heading | {"response": content, **extras}


def loaded(body: Body) -> Json:
    """Return the reply to a request without a prompt, with which clients load or unload a model."""
    return line(body) | {"done": True, "done_reason": "unload" if body.keep_alive in (0, "0", "0s") else "load"}


class LineWriter:
    """The `ReplyWriter` whose events are lines. A call goes out only when it is whole."""

    def __init__(self, body: Body, reply: Reply, answers: Answers) -> None:
        self._body = body
        self._reply = reply
        self._answers = answers
        self._texts: dict[str, list[str]] = {"content": [], "reasoning": []}
        self._calls: list[Json] = []
        self._logprobs: list[Json] = []

    async def events(self) -> AsyncGenerator[Json]:
        async for change in changes_of(self._reply):
            match change:
                case Grows(Block("content" | "reasoning" as kind), text, tokens):
                    self._texts[kind].append(text)
                    logprobs = describe_logprobs(tokens, self._answers.served) if self._body.logprobs else []
                    self._logprobs += logprobs
                    said = line(self._body, text) if kind == "content" else line(self._body, thinking=text)
                    yield said | ({"logprobs": logprobs} if logprobs else {})
                case Closes(Block("call") as block) if block.is_whole:
                    function = {"index": len(self._calls), "name": block.name, "arguments": block.arguments()}
                    self._calls.append({"id": new_id("call_"), "function": function})
                    yield line(self._body, calls=self._calls[-1:])
        yield line(self._body) | self._ending()

    def whole(self) -> Json:
        said = line(self._body, "".join(self._texts["content"]), "".join(self._texts["reasoning"]), self._calls)
        return said | self._ending() | ({"logprobs": self._logprobs} if self._logprobs else {})

    def _ending(self) -> Json:
        total_ns = round(self._answers.elapsed_s * 1e9)
        prompt_ns = round((self._answers.first_token_s or 0.0) * 1e9)
        return {
            "done": True,
            "done_reason": "length" if self._reply.is_cut_off else "stop",
            "total_duration": total_ns,
            "load_duration": 0,
            "prompt_eval_count": self._reply.prompt_tokens,
            "prompt_eval_duration": prompt_ns,
            "eval_count": self._reply.completion_tokens,
            "eval_duration": max(1, total_ns - prompt_ns),  # clients divide by it
        }
