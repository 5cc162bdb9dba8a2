"""Stream one answer: python examples/chat.py MODEL HOST:PORT"""

import sys

from layerswarm.client import Swarm

if len(sys.argv) != 3:
    sys.exit(__doc__)
model, address = sys.argv[1:]
with Swarm(model, join=[address]) as swarm:
    stream = swarm.chat([{"role": "user", "content": "Why do bees swarm?"}], max_tokens=64)
    for token in stream:
        print(token.text, end="", flush=True)
    print("\nRoute:", " -> ".join(map(str, stream.route)))
