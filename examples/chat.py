"""Stream one answer: python examples/chat.py [MODEL HOST:PORT]

Without arguments, it asks the saved swarm.
"""

import sys

from layerswarm.client import Swarm

if len(sys.argv) not in (1, 3):
    sys.exit(__doc__)
model = sys.argv[1] if len(sys.argv) > 1 else None
with Swarm(model, join=sys.argv[2:]) as swarm:
    stream = swarm.chat([{"role": "user", "content": "Why do bees swarm?"}], max_tokens=64)
    for token in stream:
        print(token.text, end="", flush=True)
    print("\nRoute:", " -> ".join(map(str, stream.route)))
