"""Runs two ranks with no daemon, each after the Python statements in its argument.

It prints, as JSON, what each met.
"""

import json
import os
import sys

import ranklink


def work(rank, preparation):
    try:
        exec(preparation, {"os": os, "sys": sys, "rank": rank})
        with ranklink.init(rank=rank, world_size=2, timeout=float(sys.argv[2])) as group:
            with group.create_channel(1 - rank, "t") as channel:
                channel.send(bytes([rank + 5]))
                channel.recv(inbox := bytearray(1))
                assert inbox[0] == 6 - rank
                group.barrier()
            directory = group._communicator.member.session.daemon.run_dir.path
            return [str(directory), channel.transport, group.name]
    except Exception as error:
        return f"{type(error).__name__}: {error}"


outcomes, report = os.pipe()
for number in range(2):
    if not os.fork():
        os.write(report, f"{json.dumps(work(number, sys.argv[1]))}\n".encode())
        os._exit(0)
os.close(report)
with os.fdopen(outcomes) as lines:
    print(json.dumps([*map(json.loads, lines)]))
