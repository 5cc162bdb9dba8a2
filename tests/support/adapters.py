"""LoRA adapters written by PEFT, and what PEFT computes with them."""

import json
import shutil
import warnings

import numpy as np

from layerswarm.protocol import codec


def random_adapter(model, folder, seed=0, **settings):
    """Save an adapter whose two factors are both random. Return the model with it, which changes `model` too."""
    import peft
    import torch

    torch.manual_seed(seed)
    config = peft.LoraConfig(**({"r": 5, "lora_alpha": 7, "target_modules": "all-linear"} | settings))
    with warnings.catch_warnings(action="ignore"):
        adapted = peft.get_peft_model(model, config)
        with torch.no_grad():
            for name, parameter in adapted.named_parameters():
                if "lora_" in name:
                    parameter.normal_(0, 0.06)
        adapted.save_pretrained(folder, save_embedding_layers=False)
    return adapted.eval()


def reference_gradients(adapted, ids):
    """Return the mean loss on all tokens but the first, its gradient at the embeddings, and those by tensor name."""
    import torch

    embeddings = adapted.get_input_embeddings()(torch.tensor([ids])).detach().requires_grad_()
    with adapted.get_input_embeddings().register_forward_hook(lambda *_: embeddings):  # n-grams need the ids too
        logits = adapted(torch.tensor([ids]), use_cache=False).logits[0, :-1]
    loss = torch.nn.functional.cross_entropy(logits, torch.tensor(ids[1:]))
    adapted.zero_grad()
    loss.backward()
    parameters = [(name, each) for name, each in adapted.named_parameters() if each.grad is not None]
    gradients = {name.replace(".default", ""): each.grad.numpy() for name, each in parameters}
    return loss.item(), embeddings.grad[0].numpy(), gradients


def copy_with(folder, target, **config):
    shutil.copytree(folder, target)
    path = target / "adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | config))
    return target


def count_sent(swarm, kind):
    """Return a list that gets each such message on a virtual swarm's network, with its receiver's id."""
    sent = []

    def note(_sender, receiver, payload):
        message = codec.decode(payload).message
        if isinstance(message, kind):
            sent.append((receiver.peer_id, message))
        return payload

    swarm.net.tamper = note
    return sent


def distance(found, expected):
    """Return the norm of the difference, as a share of the expected norm."""
    return np.linalg.norm(found - expected) / np.linalg.norm(expected)
