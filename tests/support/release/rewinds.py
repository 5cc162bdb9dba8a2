"""A client, of either release, that takes hops far back. It prints a line for each route."""

import hashlib
import json
import sys

import numpy as np

from layerswarm.client import Swarm

LONG = 1100


def work(swarm):
    first = np.random.default_rng(0).normal(size=(LONG, swarm.spec.hidden_size))
    second = np.concatenate([first[:200], -first[200:]])  # agrees with the stored prefix only part of the way
    outputs = [hashlib.sha256(swarm.forward(each, (2, 6)).tobytes()).hexdigest() for each in (first, second)]
    prompt = [4 + position * position % 251 for position in range(LONG)]
    turns = [prompt, [*prompt[:-3], 5, 6], prompt[:200]]
    answers = [[(token.id, token.logprob) for token in swarm.generate(ids, max_tokens=8, seed=1)] for ids in turns]
    return {"outputs": outputs, "answers": answers}


if __name__ == "__main__":
    model, home, address, *routes = sys.argv[1:]
    for route in routes:
        with Swarm(model, join=address, home=home, trust=route.split(","), audit=0) as swarm:
            print(json.dumps(work(swarm)))
