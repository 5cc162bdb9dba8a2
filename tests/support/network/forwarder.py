"""`python forwarder.py FROM_IP TO_IP PORT` forwards one TCP port, as a router does."""

import asyncio
import contextlib
import sys


async def _copy(reader, writer):
    with contextlib.suppress(OSError), contextlib.closing(writer):
        while content := await reader.read(1 << 16):
            writer.write(content)
            await writer.drain()


async def forward(listen, target, **options):
    async def serve(reader, writer):
        with contextlib.suppress(OSError), contextlib.closing(writer):
            onward_reader, onward_writer = await asyncio.open_connection(*target)
            await asyncio.gather(_copy(reader, onward_writer), _copy(onward_reader, writer))

    return await asyncio.start_server(serve, *listen, **options)


async def main(outside, inside, port):
    server = await forward((outside, int(port)), (inside, int(port)))
    print("ready", flush=True)
    await server.serve_forever()


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
