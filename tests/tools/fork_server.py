"""Imports the modules that it is given, and then forks a process for each request of `forks`."""

import gc
import importlib
import json
import mmap
import os
import runpy
import select
import signal
import socket
import sys

from ranklink._linux import pidfd_open


def serve(requests):
    """Returns only in a child, with that child's request and standard streams."""
    reports = {}
    while True:
        for ready in select.select([requests, *reports], [], [])[0]:
            if ready is not requests:
                pid, report = reports.pop(ready)
                status = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
                try:
                    os.write(report, b"%d" % status)
                except BrokenPipeError:
                    print(f"nobody waited for process {pid}", file=sys.stderr)
                os.close(report)
                os.close(ready)
                continue
            request, descriptors, _, _ = socket.recv_fds(requests, 1 << 18, 4)
            if not request:
                for pid, _ in reports.values():
                    os.kill(pid, signal.SIGKILL)
                    os.waitpid(pid, 0)
                os._exit(0)
            report, *streams = descriptors
            assert len(os.listdir("/proc/self/task")) == 1, "an import has started a thread"  # noqa: PTH208
            if not (pid := os.fork()):
                requests.close()
                for descriptor in (report, *reports, *(each for _, each in reports.values())):
                    os.close(descriptor)
                return json.loads(request), streams
            handle = pidfd_open(pid)
            reports[handle] = pid, report
            socket.send_fds(requests, [b"%d" % pid], [handle])
            for stream in streams:
                os.close(stream)


def main():
    # Imports make many objects and little garbage.
    gc.disable()
    for name in sys.argv[2:]:
        importlib.import_module(name)
    # Otherwise each child's collector would copy every page that holds an object.
    gc.freeze()
    gc.enable()
    request, streams = serve(socket.socket(fileno=int(sys.argv[1])))
    for number, stream in enumerate(streams):
        os.dup2(stream, number)
        os.close(stream)
    # The server's own object would remember whether its stream could seek.
    sys.stdout = os.fdopen(1, "w", encoding=sys.stdout.encoding, closefd=False)
    os.chdir(request["cwd"])
    os.environ.clear()
    os.environ.update(request["env"])
    sys.argv = request["args"]
    with mmap.mmap(-1, 1 + (request["layout"] << 26), mmap.MAP_PRIVATE, prot=0):
        runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)


main()
