"""Requests that each have one right answer, for the chaos runs and the soak."""

import random
from pathlib import Path
from typing import NamedTuple

import numpy as np

from layerswarm.client import AsyncStream, AsyncSwarm, Token
from layerswarm.grammar.matcher import BaseMatcher
from layerswarm.model.adapters.files import save_adapter
from layerswarm.model.adapters.new import new_adapter
from layerswarm.model.checkpoint import Checkpoint
from layerswarm.protocol.tensors import Floats

GRAMMAR = 'start: ("name: " /[a-z]{1,4}/ ", age: " /[0-9]{1,2}/ "; ")~3'  # at least 51 characters


class Question(NamedTuple):
    """A request that has one right answer, whatever happens to the swarm."""

    ids: list[int] | Floats  # or their embeddings
    temperature: float
    seed: int
    tokens: int
    grammar: str | BaseMatcher | None = None
    adapter: Path | None = None

    def ask(self, client: AsyncSwarm) -> AsyncStream:
        """The client must have the question's adapter."""
        return client.generate(
            self.ids,
            temperature=self.temperature,
            seed=self.seed,
            max_tokens=self.tokens,
            ignore_eos=self.grammar is None,
            grammar=self.grammar,
        )

    async def answer(self, client: AsyncSwarm) -> list[Token]:
        return [token async for token in self.ask(await client.with_adapter(self.adapter))]


def write_random_adapter(checkpoint: Checkpoint, folder: Path, seed: int) -> Path:
    """Save a LoRA that changes every layer, and return its folder."""
    lora, config = new_adapter(checkpoint, rank=2, alpha=4, modules=(), seed=seed)
    rng = np.random.default_rng(seed)
    tensors = {name: rng.normal(0, 0.06, values.shape).astype(np.float32) for name, values in lora.tensors.items()}
    folder.mkdir(parents=True, exist_ok=True)
    save_adapter(folder, config, tensors)
    return folder


def random_prompt(rng: random.Random, vocab_size: int, lengths: range | list[int]) -> list[int]:
    """Some prompts have only a few different tokens, so that n-grams find something to draft."""
    vocabulary = range(4, min(vocab_size, rng.choice([8, 999])))
    return rng.choices(vocabulary, k=rng.choice(lengths))
