"""Learn a soft prompt through the swarm: python examples/prompt_tuning.py [MODEL HOST:PORT [STEPS]]

Without arguments, it uses the saved swarm. It needs torch, here and on the nodes.
"""

import sys

from layerswarm.client import Swarm

if len(sys.argv) not in (1, 3, 4):
    sys.exit(__doc__)

import torch

from layerswarm.nn import RemoteLoss

model = sys.argv[1] if len(sys.argv) > 1 else None
steps = int(sys.argv[3]) if len(sys.argv) == 4 else 30
with Swarm(model, join=sys.argv[2:3]) as swarm:
    answer = swarm.tokenizer.encode(" Bees dance the news.", add_special_tokens=False)
    prompt = torch.tensor(swarm.embed("Say what comes to your mind:"), requires_grad=True)
    embedded_answer = torch.tensor(swarm.embed(answer))
    labels = torch.tensor([-100] * len(prompt) + answer)
    optimizer = torch.optim.Adam([prompt], lr=0.02)
    for step in range(steps):
        loss = RemoteLoss(swarm)(torch.cat([prompt, embedded_answer]), labels)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        print(f"Step {step + 1}: loss {loss.item():.3f}")
    stream = swarm.generate(prompt.detach(), max_tokens=len(answer), temperature=0)
    print("The soft prompt gives:" + "".join(token.text for token in stream))
