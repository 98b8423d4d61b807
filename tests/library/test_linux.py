import fcntl
import os
import select
import subprocess

import pytest

from ranklink import _linux


def test_a_memfd_is_closed_on_exec_and_keeps_its_size_once_sealed():
    with os.fdopen(_linux.memfd_create("m"), "w+b") as file:
        assert not os.get_inheritable(file.fileno())
        file.truncate(8)
        fcntl.fcntl(file, _linux.F_ADD_SEALS, _linux.F_SEAL_SHRINK)
        assert fcntl.fcntl(file, _linux.F_GET_SEALS) == _linux.F_SEAL_SHRINK
        file.truncate(16)
        fcntl.fcntl(file, _linux.F_ADD_SEALS, _linux.F_SEAL_GROW | _linux.F_SEAL_SEAL)
        for size in (8, 32):
            with pytest.raises(PermissionError):
                file.truncate(size)
        with pytest.raises(PermissionError):
            fcntl.fcntl(file, _linux.F_ADD_SEALS, _linux.F_SEAL_SHRINK)


def test_a_pidfd_becomes_readable_at_the_exit_and_a_reaped_process_has_none():
    with (
        subprocess.Popen(["cat"], stdin=subprocess.PIPE) as process,
        os.fdopen(_linux.pidfd_open(process.pid), "rb") as pidfd,
    ):
        assert not select.select([pidfd], [], [], 0)[0]
        process.communicate()
        assert select.select([pidfd], [], [], 0)[0]
    with pytest.raises(ProcessLookupError):
        _linux.pidfd_open(process.pid)
