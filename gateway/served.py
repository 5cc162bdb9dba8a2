"""A model that the gateway serves, and what its tokens look like as text."""

from collections.abc import Sequence

from layerswarm.client import AsyncSwarm
from layerswarm.gateway.parsers import reasoning, tool_formats


class Served:
    """Making one takes a moment, so do that on another thread."""

    def __init__(self, swarm: AsyncSwarm, given_as: str) -> None:
        self.swarm = swarm
        self.name = swarm.name
        self.names = {swarm.name, given_as}
        vocabulary = swarm.tokenizer.vocabulary()
        markers = (*tool_formats.MARKERS, reasoning.OPENER, reasoning.CLOSER)
        self.marker_ids = {marker: vocabulary[marker] for marker in markers if marker in vocabulary}
        # Decoding leaves out special tokens, and the parsers need these.
        self.hidden_markers = {
            i: marker for marker, i in self.marker_ids.items() if not swarm.tokenizer.decoder([]).step(i)
        }
        self._tokens = swarm.grammars.tokens

    def bytes_of(self, ids: Sequence[int]) -> bytes:
        return self._tokens.decode_bytes(list(ids))

    def text_of(self, token: int) -> str:
        """Part of a character is written as OpenAI does it."""
        try:
            return self.bytes_of([token]).decode()
        except UnicodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in self.bytes_of([token]))
