"""What changes the maths of a request: an adapter, and embeddings in place of its first tokens."""

import asyncio
import threading
from collections.abc import Sequence
from dataclasses import dataclass, field

from layerswarm.client.attachments.upload import Blob, Uploader, failure_of
from layerswarm.client.session.failure_detector import Failure
from layerswarm.common.errors import PeerError
from layerswarm.common.units import Range
from layerswarm.model.adapters.lora import Lora
from layerswarm.model.formats import dtype_for
from layerswarm.protocol.features import Feature
from layerswarm.protocol.messages import Dtype, Precision
from layerswarm.protocol.transport.link import Link
from layerswarm.routing.route import Hop, Route


class AdapterParts:
    """An adapter as nodes get it: layer by layer, in bfloat16 for all but `float32` nodes.

    It encodes a layer once, so changed tensors need a new one.
    """

    def __init__(self, lora: Lora) -> None:
        self.lora = lora
        self._blobs: dict[tuple[int, Dtype], Blob] = {}
        self._encoding = threading.Lock()  # micro-batches ask for the same layers at once, each on its own thread

    def blobs(self, layers: Range, precision: Precision) -> list[Blob]:
        start, stop = layers
        return [self._blob(index, dtype_for(precision)) for index in self.lora.layers if start <= index < stop]

    def keys(self) -> list[bytes]:
        """Return those of all that has been encoded."""
        return [blob.key for blob in self._blobs.copy().values()]

    def _blob(self, index: int, dtype: Dtype) -> Blob:
        if (index, dtype) not in self._blobs:
            self._encode(index, dtype)
        return self._blobs[index, dtype]

    def _encode(self, index: int, dtype: Dtype) -> None:
        with self._encoding:
            if (index, dtype) not in self._blobs:
                self._blobs[index, dtype] = Blob.of(self.lora.layer_part(index, dtype), f"Layer {index} of the adapter")


@dataclass(frozen=True)
class Context:
    """Each hop gets the attachments that concern its layers. Their keys enter its seals and its prefix cache."""

    uploader: Uploader = field(default_factory=Uploader)
    adapter: AdapterParts | None = None
    embeddings: Blob | None = None

    @property
    def features(self) -> frozenset[Feature]:
        needs = {Feature.ADAPTERS: self.adapter, Feature.EMBEDDINGS: self.embeddings}
        return frozenset(feature for feature, value in needs.items() if value is not None)

    def blobs_for(self, hop: Hop) -> list[Blob]:
        blobs = self.adapter.blobs(hop.layers, hop.precision) if self.adapter else []
        if self.embeddings is not None and hop.layers[0] == 0:
            blobs.append(self.embeddings)
        return blobs

    def keys_for(self, hop: Hop) -> tuple[bytes, ...]:
        return tuple(blob.key for blob in self.blobs_for(hop))

    async def deliver(self, route: Route, links: Sequence[Link]) -> Failure | None:
        """Upload what each hop lacks, and return the first failure."""
        if not self.features:
            return None
        uploads = (self.uploader.ensure(link, self.blobs_for(hop)) for hop, link in zip(route, links, strict=True))
        for index, outcome in enumerate(await asyncio.gather(*uploads, return_exceptions=True)):
            if isinstance(outcome, PeerError):
                return failure_of(outcome, index, links[index])
            if outcome is not None:
                raise outcome
        return None


NO_CONTEXT = Context()
