"""Runs torchft's lighthouse and three replicas, kills the first, and starts it again.

It prints the sizes of the quorums that each replica has trained in, and its parameters.
"""

import multiprocessing
import os
import signal
from datetime import timedelta
from itertools import groupby

import torch
import torch._dynamo  # The optimizer would import it in each replica.
import torch.distributed as dist
import torchft
from torchft.coordination import LighthouseServer

from ranklink.torch.ft import ProcessGroupRanklink

STEPS_PER_PHASE = 3
TIMEOUT = timedelta(seconds=60)


def replica(name, addresses, has_shrunk, results):
    torch.manual_seed(os.getpid())
    model = torch.nn.Linear(4, 1)
    # The quorum's size in each step that counts: three replicas, then two, then three again.
    history = []
    store = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)

    def load(state):
        model.load_state_dict(state["model"])
        history[:] = state["history"]

    manager = torchft.Manager(
        ProcessGroupRanklink(TIMEOUT),
        load,
        lambda: {"model": model.state_dict(), "history": history},
        min_replica_size=2,
        use_async_quorum=False,
        rank=0,
        world_size=1,
        store_addr="127.0.0.1",
        store_port=store.port,
        lighthouse_addr=addresses.get(),
        replica_id=name,
        hostname="127.0.0.1",
    )
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    phases = [3, 2, 3]
    while len(history) < len(phases) * STEPS_PER_PHASE:
        manager.start_quorum()
        optimizer.zero_grad()
        model(torch.randn(8, 4)).square().mean().backward()
        if name == "a" and len(history) == STEPS_PER_PHASE:
            os.kill(os.getpid(), signal.SIGKILL)
        for parameter in model.parameters():
            manager.allreduce(parameter.grad).wait()
        if manager.should_commit():
            optimizer.step()
            if manager.num_participants() == phases[len(history) // STEPS_PER_PHASE]:
                history.append(manager.num_participants())
        if len(history) == 2 * STEPS_PER_PHASE:
            has_shrunk.set()
    results.put(([size for size, _ in groupby(history)], model.weight.tolist()))
    manager.shutdown()


def main():
    # The lighthouse has threads, so every fork comes before it.
    context = multiprocessing.get_context("fork")
    addresses, results, has_shrunk = context.SimpleQueue(), context.SimpleQueue(), context.Event()

    def start(name, wait=lambda: None):
        process = context.Process(
            target=lambda: (wait(), replica(name, addresses, has_shrunk, results)), daemon=True
        )
        process.start()
        return process

    replicas = [*map(start, "abc"), start("a-again", has_shrunk.wait)]
    lighthouse = LighthouseServer("127.0.0.1:0", 2, heartbeat_timeout_ms=1000, quorum_tick_ms=10)
    for _ in replicas:
        addresses.put(f"http://127.0.0.1:{lighthouse.address().rpartition(':')[2]}")
    for process, status in zip(replicas, (-signal.SIGKILL, 0, 0, 0), strict=True):
        process.join(2 * TIMEOUT.total_seconds())
        assert process.exitcode == status, process
    lighthouse.shutdown()
    for _ in range(3):
        print("result", results.get())


if __name__ == "__main__":
    main()
