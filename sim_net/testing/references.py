"""The questions of the chaos runs on one model, and what undisturbed nodes answer."""

import itertools
import random
from pathlib import Path

import msgspec

from layerswarm.client import Timing, Token
from layerswarm.engine.adapters import AdaptedLayer
from layerswarm.grammar.compiler import compile_grammar
from layerswarm.model.adapters.files import open_adapter
from layerswarm.model.checkpoint import open_checkpoint
from layerswarm.model.gguf.own_values import as_served
from layerswarm.node.attachments.store import HELD_PER_BYTE
from layerswarm.protocol.messages import Precision
from layerswarm.protocol.tensors import Floats
from layerswarm.sim_net.clock import run_in_virtual_time
from layerswarm.sim_net.testing.questions import GRAMMAR, Question, random_prompt, write_random_adapter
from layerswarm.sim_net.virtual import VirtualSwarm

Cuts = tuple[int, ...]  # the first layer of each hop but the first

PLAIN_QUESTIONS = 32
_WITH_GRAMMAR = 12  # so many further ones
_PROMPT_LENGTHS = [1, 9, 60, 130]
_UNDISTURBED = {"audit": 0, "draft": None, "timing": Timing(ring=False)}


class References:
    """`spec` and `precision` are those of a node that is given no precision.

    `adapter_bytes` is what all `adapters` take of a node for each layer, and `embedding_bytes` the same for the longest
    prompt's rows of `embeddings`.
    """

    embeddings: Floats  # of every token

    def __init__(self, model: str | Path, home: Path) -> None:
        checkpoint = open_checkpoint(model, home)
        self.spec, precision = as_served(checkpoint.spec, None)
        self.precision: Precision = precision or "bf16"
        folder = home / "chaos-adapters" / checkpoint.weights()[0].config
        self.adapters = [write_random_adapter(checkpoint, folder / str(seed), seed) for seed in range(2)]
        self.adapter_bytes = self._measure_adapters(checkpoint.source.name)
        self.embedding_bytes = HELD_PER_BYTE * (max(_PROMPT_LENGTHS) + 1) * self.spec.hidden_size * 4
        self.questions: list[Question] = []
        rng = random.Random(0)
        for number in range(PLAIN_QUESTIONS):
            ids = random_prompt(rng, self.spec.vocab_size, _PROMPT_LENGTHS)
            self.questions.append(Question(ids, rng.choice([0.0, 0.8]), number, tokens=rng.randrange(1, 30)))
        self._model = model
        self._home = home
        self._answers: dict[tuple[int, Path | None, Cuts], list[Token]] = {}
        run_in_virtual_time(self._prepare())

    def _measure_adapters(self, name: str) -> list[int]:
        lora = open_adapter(self.adapters[0], self.spec, name)
        sizes = []
        for index in range(self.spec.layer_count):
            part = lora.layer_part(index, "bf16")
            held_bytes = HELD_PER_BYTE * len(msgspec.msgpack.encode(part))
            sizes.append(len(self.adapters) * (held_bytes + AdaptedLayer(index, part.patches, ()).working_bytes))
        return sizes

    async def _prepare(self) -> None:
        async with VirtualSwarm(self._model, self._home) as swarm:
            await swarm.add_node((0, self.spec.layer_count))
            client = await swarm.add_client(None, None, **_UNDISTURBED)
            grammar = compile_grammar(client.grammars.tokens, GRAMMAR)  # a worker would take real time
            self.questions += [each._replace(grammar=grammar) for each in self.questions[:_WITH_GRAMMAR]]
            self.embeddings = await client.embed(list(range(min(self.spec.vocab_size, self.spec.context))))
            for number, question in enumerate(self.questions):
                self._answers[number, None, ()] = await question.answer(client)

    def answer(self, number: int, adapter: Path | None = None, cuts: Cuts = ()) -> list[Token]:
        """Return a question's answer, with the int8 wire at these cuts. Call it outside any event loop."""
        key = (number, adapter, cuts)
        if key not in self._answers:
            self._answers[key] = run_in_virtual_time(self._ask(self.questions[number]._replace(adapter=adapter), cuts))
        return self._answers[key]

    async def _ask(self, question: Question, cuts: Cuts) -> list[Token]:
        async with VirtualSwarm(self._model, self._home) as swarm:
            for layers in itertools.pairwise([0, *cuts, self.spec.layer_count]):
                await swarm.add_node(layers)
            return await question.answer(await swarm.add_client(None, None, wire="int8", **_UNDISTURBED))
