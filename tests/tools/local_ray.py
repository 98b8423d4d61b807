"""Starts a Ray for a test or a benchmark. Run it in a network namespace of its own."""

import os
import socket


def start(**options):
    assert [name for _, name in socket.if_nameindex() if name.startswith(("e", "w"))] == []
    os.environ |= {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
    import ray

    ray.init(
        "local",
        num_cpus=2,
        include_dashboard=False,
        _temp_dir=f"{os.environ['XDG_RUNTIME_DIR']}/ray",
        **options,
    )
    return ray
