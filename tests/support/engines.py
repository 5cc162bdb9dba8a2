"""Running the engine without a network."""

import numpy as np

from layerswarm.engine.runner import Engine, Job
from layerswarm.engine.weights.loader import Loader
from layerswarm.model.checkpoint import open_checkpoint


def load(model, cache, precision="bf16", threads=1, backend=None):
    checkpoint = open_checkpoint(model, cache)
    return Engine(Loader(checkpoint, precision, cache).load((0, checkpoint.spec.layer_count)), threads, backend)


def scores(engine, ids, chunk=96):
    cache, following, found = engine.new_cache(engine.layers), [*ids[1:], 0], []
    for at in range(0, len(ids), chunk):
        part = ids[at : at + chunk]
        found += engine.run([Job(cache, at, part, predict=len(part), targets=following[at : at + chunk])])[0].logprobs
    return np.array(found[:-1])
