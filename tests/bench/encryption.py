"""What encryption costs a channel, beside a clear one and `openssl speed`.

python -m tests.bench.encryption
"""

import statistics
import subprocess
import time

import numpy as np

import ranklink
from tests.bench.kill_to_error import two_nodes

ROUNDS, LARGE = 15, 64 << 20


def cipher_speed():
    """Bytes a second, on one core, for whole records."""
    command = ["openssl", "speed", "-mr", "-seconds", "1", "-bytes", "16384", "-evp", "aes-128-gcm"]
    said = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    return float(said.rpartition(":")[2])


def one_way(channel, data, count):
    """Half of a round trip, in seconds."""
    first, second = (channel.send, channel.recv)[:: 1 if channel.role == "server" else -1]
    first(data), second(data)
    began = time.perf_counter()
    for _ in range(count):
        first(data)
        second(data)
    return (time.perf_counter() - began) / count / 2


def rank():
    with (
        ranklink.init(job="clear") as clear,
        ranklink.init(job="encrypted", encrypt=True) as encrypted,
    ):
        channels = [group.create_channel(1 - group.rank, "t") for group in (clear, encrypted)]
        assert [channel.encrypted for channel in channels] == [False, True]
        work = (np.ones(8, np.uint8), 2000), (np.ones(LARGE, np.uint8), 2)
        return [
            [[one_way(channel, *each) for channel in channels] for _ in range(ROUNDS)]
            for each in work
        ]


def main():
    with two_nodes() as (launch, _, _):
        (small, large), _ = launch(rank)
    clear, encrypted = (1e6 * statistics.median(times) for times in zip(*small, strict=True))
    added = 1e6 * statistics.median(ours - theirs for theirs, ours in small)
    print(f"8 B: {clear:.1f} µs clear, {encrypted:.1f} encrypted; {added:+.1f} (target: 3 or less)")
    clear, encrypted = (LARGE / statistics.median(times) for times in zip(*large, strict=True))
    cipher = cipher_speed()
    print(
        f"64 MiB: {clear / 1e9:.2f} GB/s clear, {encrypted / 1e9:.2f} encrypted, and the cipher "
        f"{cipher / 1e9:.2f}; {encrypted / min(clear, cipher):.0%} of the slower (target: 70%)"
    )


if __name__ == "__main__":
    main()
