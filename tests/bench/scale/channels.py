"""How fast the library makes, reuses, updates and destroys TCP channels between two daemons."""

import asyncio
import resource
import statistics
import time
from functools import partial

import grpc
import uvloop

import ranklink
from ranklink.cli.output import print_table
from tests.bench.scale.harness import Team, cpu_seconds, daemons, placed

ROUNDS = 7
BATCH = 2000
SINGLES = 100


def serve_echo(path, _rank):
    """The daemon's kind of server, with no protobuf and no work. It stops when told to."""

    async def serve():
        async def echo(data, _context):
            if not data:
                stop.set()
            return data

        stop, server = asyncio.Event(), grpc.aio.server()
        handlers = {"Echo": grpc.unary_unary_rpc_method_handler(echo)}
        server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler("Bare", handlers)])
        server.add_insecure_port(f"unix:{path}")
        await server.start()
        await stop.wait()
        await server.stop(1)

    yield
    uvloop.run(serve())


def median_seconds(call, arguments):
    times = []
    for each in arguments:
        started = time.perf_counter()
        call(each)
        times.append(time.perf_counter() - started)
    return statistics.median(times)


def rank_of_two(nodes, path, rank):
    with (
        ranklink.init(**placed(nodes, rank, 2)) as group,
        grpc.insecure_channel(f"unix:{path}") as bare,
    ):
        yield group.barrier()
        echo = partial(bare.unary_unary("/Bare/Echo"), wait_for_ready=True)
        region = group.register(bytearray(8), "region")
        for _ in range(ROUNDS):
            yield from batches(group)
            yield from singles(group, region, echo)
        if rank == 0:
            echo(b"")


def batches(group):
    specs = [ranklink.ChannelSpec(1 - group.rank, "batch", reuse_index=n) for n in range(BATCH)]
    made = group.create_channels(specs)
    yield
    reused = group.create_channels(specs)
    yield
    assert made == reused
    for new, old in zip(made, reused, strict=True):
        assert (new.transport, new.reused, old.reused) == ("tcp", False, True)
    made[-1].send(bytes([group.rank]))
    made[-1].recv(heard := bytearray(1))
    assert heard[0] == 1 - group.rank
    group.barrier()
    yield [pair.close() for pair in group.endpoint_pairs() if group.rank == 0]


def singles(group, region, echo):
    """Both ranks create. One alone makes the other calls, while its peer sleeps."""
    made, mine = [], range(SINGLES if group.rank == 0 else 0)

    def timed(call):
        return median_seconds(call, mine) if mine else None

    yield timed(lambda _: echo(bytes(64)))
    yield median_seconds(
        lambda n: made.append(group.create_channel(1 - group.rank, "single", reuse_index=n)),
        range(SINGLES),
    )
    yield timed(lambda n: made[n].update_mem(add=[region]))
    assert group.rank == 0 or all(channel.remote("region").nbytes == 8 for channel in made)
    yield
    yield timed(lambda n: made[n].destroy())


def one_round(team, nodes):
    pids = [nodes[0].process.pid, nodes[1].process.pid, *(each.pid for each in team.processes)]
    before = list(map(cpu_seconds, pids))
    new, _ = team.step()
    costs = [(cpu_seconds(pid) - was) / BATCH for pid, was in zip(pids, before, strict=True)]
    reuse, _ = team.step()
    team.step()
    bare, create, update, _, destroy = (team.step()[1][0] for _ in range(5))
    return {
        "new channels a second": BATCH / new,
        "  CPU for each at the server's daemon, us": 1e6 * costs[0],
        "  at the client's daemon, us": 1e6 * costs[1],
        "  at each rank, us": 1e6 * statistics.mean(costs[2:]),
        "reuses a second, at each rank": BATCH / reuse,
        "a bare gRPC call, us": 1e6 * bare,
        "create, in bare calls": create / bare,
        "update_mem, in bare calls": update / bare,
        "destroy, in bare calls": destroy / bare,
    }


def main():
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    with daemons(2) as nodes:
        path = nodes[0].run_dir.with_name("bare.sock")
        with Team(partial(serve_echo, path), 1) as server:
            server.step()
            server.release()
            with Team(partial(rank_of_two, nodes, path), 2) as team:
                team.step()
                rounds = [one_round(team, nodes) for _ in range(ROUNDS)]
    rows = []
    for name in rounds[0]:
        values = [each[name] for each in rounds]
        rows.append([name, *(f"{pick(values):,.1f}" for pick in (statistics.median, min, max))])
    print_table(("work", "median", "least", "most"), rows)


if __name__ == "__main__":
    main()
