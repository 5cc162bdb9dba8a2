"""Nodes with room for a given number of tokens."""

from layerswarm.model.checkpoint import open_checkpoint
from layerswarm.model.formats import weight_bytes
from layerswarm.node.placement.budget import session_bytes, working_bytes


def memory_for(model, home, layers, tokens, precision="bf16"):
    spec = open_checkpoint(model, home).spec
    fixed = weight_bytes(spec, layers, precision) + working_bytes(spec, uses_torch=False)
    return fixed + session_bytes(spec, layers, precision, tokens)
