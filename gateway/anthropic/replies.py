"""An answer as one of Anthropic's messages, and as the events that stream it."""

from collections.abc import AsyncGenerator, Iterator

import msgspec

from layerswarm.gateway.anthropic.bodies import MessagesBody
from layerswarm.gateway.core.blocks import Block, Change, Closes, Grows, Opens, changes_of
from layerswarm.gateway.core.reply import Reply
from layerswarm.gateway.core.sending import Json, new_id

_SIGNATURE = "unsigned"  # clients drop thinking whose signature is empty
_STOP_REASONS = {
    "stop": "end_turn",
    "tool_calls": "tool_use",
    "length": "max_tokens",
    "context": "model_context_window_exceeded",
}


class MessageWriter:
    """The `ReplyWriter` of a message.

    A call goes out only when it is whole, since its input must be an object. Thinking goes out only on request.
    """

    def __init__(self, body: MessagesBody, reply: Reply, model: str) -> None:
        self._body = body
        self._reply = reply
        self._content: list[Json] = []
        self._heading = {"id": new_id("msg_"), "type": "message", "role": "assistant", "model": model}

    def whole(self) -> Json:
        return self._heading | {"content": self._content, **self._ending(), "usage": self._usage()}

    async def events(self) -> AsyncGenerator[Json]:
        unfinished: Json = {"content": [], "stop_reason": None, "stop_sequence": None}
        yield {"type": "message_start", "message": self.whole() | unfinished}
        async for change in changes_of(self._reply):
            for event in self._events_of(change):
                yield event
        yield {"type": "message_delta", "delta": self._ending(), "usage": self._usage()}
        yield {"type": "message_stop"}

    def _events_of(self, change: Change) -> Iterator[Json]:
        if change.block.kind == "reasoning" and not self._body.wants_thinking:
            return
        shows_thinking = self._body.thinking.display != "omitted"
        match change:
            case Opens(Block("content")):
                yield self._start({"type": "text", "text": ""})
            case Grows(Block("content"), text):
                yield self._delta({"type": "text_delta", "text": text})
            case Closes(Block("content") as block):
                yield self._stop({"type": "text", "text": block.text})
            case Opens(Block("reasoning")):
                yield self._start({"type": "thinking", "thinking": "", "signature": ""})
            case Grows(Block("reasoning"), text) if shows_thinking:
                yield self._delta({"type": "thinking_delta", "thinking": text})
            case Closes(Block("reasoning") as block):
                yield self._delta({"type": "signature_delta", "signature": _SIGNATURE})
                thinking = block.text if shows_thinking else ""
                yield self._stop({"type": "thinking", "thinking": thinking, "signature": _SIGNATURE})
            case Closes(Block("call") as block) if block.is_whole:
                call = {"type": "tool_use", "id": new_id("toolu_"), "name": block.name}
                arguments = block.arguments()
                yield self._start(call | {"input": {}})
                yield self._delta({"type": "input_json_delta", "partial_json": msgspec.json.encode(arguments).decode()})
                yield self._stop(call | {"input": arguments})

    def _start(self, block: Json) -> Json:
        return {"type": "content_block_start", "index": len(self._content), "content_block": block}

    def _delta(self, delta: Json) -> Json:
        return {"type": "content_block_delta", "index": len(self._content), "delta": delta}

    def _stop(self, block: Json) -> Json:
        self._content.append(block)
        return {"type": "content_block_stop", "index": len(self._content) - 1}

    def _ending(self) -> Json:
        stop_string = self._reply.stop_string
        reason = _STOP_REASONS[self._reply.finish] if stop_string is None else "stop_sequence"
        return {"stop_reason": reason, "stop_sequence": stop_string}

    def _usage(self) -> Json:
        """Anthropic's `input_tokens` leaves out those that came from the cache."""
        reply = self._reply
        return {
            "input_tokens": reply.prompt_tokens - reply.cached_tokens,
            "cache_read_input_tokens": reply.cached_tokens,
            "cache_creation_input_tokens": 0,
            "output_tokens": reply.completion_tokens,
        }
