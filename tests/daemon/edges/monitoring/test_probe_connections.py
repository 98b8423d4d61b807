import asyncio
import socket
from contextlib import ExitStack, closing
from types import SimpleNamespace

from ranklinkd.edges.monitoring.probe_connections import ProbeConnections


async def test_a_probe_has_many_turns_before_the_strays_behind_it_push_it_out():
    outcome = asyncio.get_running_loop().create_future()

    async def serve(probe):
        probe.has_sent = True
        if probe.connection.recv(5) == b"stray":
            await asyncio.Event().wait()
        try:
            for _ in range(50):
                await asyncio.sleep(0)
        except asyncio.CancelledError:
            outcome.set_result("pushed out")
            raise
        outcome.set_result("answered")

    with ExitStack() as stack:
        listener = stack.enter_context(socket.create_server(("127.0.0.1", 0), backlog=128))
        for words in [b"probe"] + [b"stray"] * 100:
            stack.enter_context(socket.create_connection(listener.getsockname())).sendall(words)
        probes = ProbeConnections(
            64, SimpleNamespace(spawn=asyncio.create_task), serve, lambda: None
        )
        with closing(probes.fill_from(listener)):
            assert await outcome == "answered"
        for task in probes.serving.values():
            task.cancel()
        await asyncio.gather(*probes.serving.values(), return_exceptions=True)
