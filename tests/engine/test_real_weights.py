import numpy as np
import pytest
import torch
import transformers

from layerswarm.model.checkpoint import open_checkpoint
from layerswarm.model.tokenizer import Tokenizer
from layerswarm.sim_net.processes import even_ranges
from layerswarm.sim_net.virtual import VirtualSwarm
from support import checkpoints
from support.swarms import virtual

pytestmark = [pytest.mark.hub, pytest.mark.slow]

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEXT = (
    "A transformer is a chain of layers, and one token crosses a cut in that chain as a single vector. Machines that "
    "cannot hold a whole model can therefore each hold a few layers, and they need only an ordinary network between "
    "them. When one of them fails, another computes the lost layers again, and the answer goes on where it stopped. "
    "Bees do something similar: a colony of 40,000 workers keeps its brood at 35 degrees, although no bee is in charge."
)


@pytest.mark.parametrize("name", [SMOL, "openai-community/gpt2"])
@virtual
async def test_three_nodes_score_like_transformers(name, home):
    reference = checkpoints.load_reference(name)
    checkpoint = open_checkpoint(name, home / "cache")
    ids = Tokenizer(checkpoint).encode(TEXT)
    exact = checkpoints.reference_scores(reference, ids)
    theirs = np.abs(checkpoints.reference_scores(checkpoints.load_reference(name, torch.bfloat16), ids) - exact)
    errors = {}
    for precision in ("float32", "bf16"):
        async with VirtualSwarm(name, home) as swarm:
            for layers in even_ranges(checkpoint.spec.layer_count, 3):
                await swarm.add_node(layers, precision=precision)
            errors[precision] = np.abs(await (await swarm.add_client()).score(ids) - exact)
    print({key: (value.mean(), value.max()) for key, value in (errors | {"transformers' bf16": theirs}).items()})
    assert errors["float32"].max() < 1e-3
    assert errors["bf16"].mean() <= theirs.mean()
    assert errors["bf16"].max() <= theirs.max()


def test_a_real_chat_template_renders_as_in_transformers(home):
    messages = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Yes?"}] * 2
    expected = transformers.AutoTokenizer.from_pretrained(SMOL).apply_chat_template(
        messages, tokenize=False, add_generation_prompt=True
    )
    assert Tokenizer(open_checkpoint(SMOL, home / "cache")).template.render(messages) == expected
