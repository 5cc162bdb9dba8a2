"""Continue several prompts together: python examples/many_at_once.py [MODEL HOST:PORT]

Without arguments, it asks the saved swarm.
"""

import asyncio
import sys

from layerswarm.client import AsyncSwarm

PROMPTS = ["The capital of France is", "Two plus two is", "Honey is made by"]


async def complete(swarm: AsyncSwarm, prompt: str) -> str:
    return prompt + "".join([token.text async for token in swarm.generate(prompt, max_tokens=12, stop="\n")])


async def main() -> None:
    model = sys.argv[1] if len(sys.argv) > 1 else None
    async with AsyncSwarm(model, join=sys.argv[2:]) as swarm:
        for line in await asyncio.gather(*(complete(swarm, prompt) for prompt in PROMPTS)):
            print(line)


if len(sys.argv) not in (1, 3):
    sys.exit(__doc__)
asyncio.run(main())
