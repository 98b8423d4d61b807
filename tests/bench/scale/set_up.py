"""`init` and `new_group`, each with its first barrier: ranklink and Gloo in turns."""

import os
import statistics
from functools import partial

# Gloo's store warns of each client whose address has no name.
os.environ["TORCH_CPP_LOG_LEVEL"] = "ERROR"

import torch.distributed as dist

import ranklink
from ranklink.cli.output import print_table
from tests.bench.scale.harness import Team, daemons, placed
from tests.tools.daemons import free_port

RANKS = 32
ROUNDS = 7


def with_ranklink(nodes, rank):
    with ranklink.init(**placed(nodes, rank, RANKS)) as group:
        yield group.barrier()
        yield group.new_group(range(RANKS)).barrier()


def with_gloo(rank, **meeting):
    dist.init_process_group("gloo", rank=rank, world_size=RANKS, **meeting)
    yield dist.barrier()
    yield dist.barrier(dist.new_group())
    dist.destroy_process_group()


def host_store(port, _rank):
    store = dist.TCPStore("127.0.0.1", port, is_master=True, wait_for_workers=False)
    yield store.port


def with_store(port, rank):
    yield from with_gloo(rank, store=dist.TCPStore("127.0.0.1", port))


def with_env(port, rank):
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port))
    yield from with_gloo(rank, init_method="env://")


def timed(work):
    with Team(work, RANKS) as team:
        return team.step()[0], team.step()[0]


def one_round(nodes):
    ours = timed(partial(with_ranklink, nodes))
    with Team(partial(host_store, 0), 1) as host:
        _, (port,) = host.step()
        gloo = timed(partial(with_store, port))
    return ours, gloo, timed(partial(with_env, free_port()))


def main():
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    with daemons(1) as nodes:
        rounds = [one_round(nodes) for _ in range(ROUNDS)]
    rows = []
    for step, name in enumerate(("init", "new_group")):
        ours, gloo, env = ([side[step] for side in sides] for sides in zip(*rounds, strict=True))
        ratios = [mine / theirs for mine, theirs in zip(ours, gloo, strict=True)]
        times = (f"{1000 * statistics.median(each):.1f}" for each in (ours, gloo, env))
        spread = f"{min(ratios):.2f}-{max(ratios):.2f}"
        rows.append([name, *times, f"{statistics.median(ratios):.2f}", spread])
    print_table((f"{RANKS} ranks", "ranklink ms", "Gloo ms", "env:// ms", "ratio", "range"), rows)


if __name__ == "__main__":
    main()
