"""A relay on the path to a host's daemon, which alters the bytes that it carries.

The test's firewall sends the daemon's port here. `python -m tests.tools.relay ADDRESS ORDERS`
reads the file ORDERS for each chunk. It has the kind of connection, the fault and its chance.
"""

import asyncio
import random
import subprocess
import sys
from contextlib import contextmanager, suppress
from pathlib import Path

from ranklinkd.peers import preamble
from tests.tools.paths import ROOT

PORT, DAEMON_PORT = 17000, 16600
FAULTS = ("flip", "drop", "repeat", "reorder")


def alter(chunk, fault, chance):
    """A chunk is often whole records, so half of the faults take all of it."""
    start, end = sorted(chance.randrange(len(chunk)) for _ in range(2))
    if chance.random() < 0.5 and fault in ("drop", "repeat"):
        start, end = 0, len(chunk) - 1
    before, part, after = chunk[:start], chunk[start : end + 1], chunk[end + 1 :]
    return {
        "flip": before + bytes([part[0] ^ 1 << chance.randrange(8)]) + part[1:] + after,
        "drop": before + after,
        "repeat": before + part + part + after,
        "reorder": part + after + before,
        "drop all": b"",
        "drop end": chunk[:-3],
    }[fault]


async def carry(reader, writer, kind, orders, chance, skipped=0):
    with suppress(OSError, EOFError):
        writer.write(await reader.readexactly(skipped))
        while chunk := await reader.read(1 << 16):
            target, fault, share = orders.read_text().split(",")
            if target == kind and chance.random() < float(share.removeprefix("once ")):
                chunk = alter(chunk, fault, chance)
                print(fault, flush=True)
                if share.startswith("once"):
                    give_orders(orders)
            writer.write(chunk)
            await writer.drain()
    writer.close()


async def serve(address, orders):
    chance = random.Random(0)

    async def on_connection(reader, writer):
        with suppress(OSError, EOFError):
            first = await reader.readexactly(preamble.SIZE)
            purpose = preamble.unpack(first)[0]
            kind = "link" if purpose is preamble.Purpose.LINK else "data"
            answer = preamble.ANSWER_SIZE * (purpose is preamble.Purpose.RAIL)
            far_reader, far_writer = await asyncio.open_connection(address, DAEMON_PORT)
            far_writer.write(first)
            await asyncio.gather(
                carry(reader, far_writer, kind, orders, chance),
                carry(far_reader, writer, kind, orders, chance, answer),
            )

    server = await asyncio.start_server(on_connection, address, PORT)
    print("ready", flush=True)
    await server.serve_forever()


def give_orders(orders, kind="", fault="", share="0"):
    orders.with_suffix(".new").write_text(f"{kind},{fault},{share}")
    orders.with_suffix(".new").replace(orders)


@contextmanager
def relaying(host, orders):
    """Yields a list that has, afterwards, a line for each fault."""
    give_orders(orders)
    command = [*host.prefix, sys.executable, "-m", __name__, host.address, orders]
    faults = []
    with subprocess.Popen(command, cwd=ROOT, stdout=subprocess.PIPE, text=True) as process:
        try:
            assert process.stdout.readline() == "ready\n"
            host.redirect(DAEMON_PORT, PORT)
            yield faults
        finally:
            process.kill()
            faults += process.stdout.read().splitlines()


if __name__ == "__main__":
    asyncio.run(serve(sys.argv[1], Path(sys.argv[2])))
