"""How many of the daemon's descriptors one user may take."""

import resource

from ranklinkd.edges.runtime.runner import Runner

SETTING = "max_descriptors_per_user"
# An attached process costs its socket, a pidfd, its page and a gRPC connection.
PER_SESSION = 4


def per_user(runner: Runner) -> int:
    """The setting, or half of the limit on open files if that is less."""
    files, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    return min(runner.node.limits.max_descriptors_per_user, files // 2)
