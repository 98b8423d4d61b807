"""Prepares the standard streams and the encoding, for both `ranklink` and `ranklinkd`."""

import io
import os
import sys


def prepare() -> None:
    """Call it first, since it may start the program again."""
    # The C locale covers only ASCII, and Python picks the encoding of paths only when it starts.
    if sys.getfilesystemencoding() == "ascii":
        os.execv(sys.executable, [sys.executable, "-X", "utf8", *sys.orig_argv[1:]])
    _fill_closed_streams()
    if isinstance(sys.stdout, io.TextIOWrapper) and sys.stdout.encoding != "utf-8":
        sys.stdout.reconfigure(errors="backslashreplace")


def _fill_closed_streams() -> None:
    """Otherwise a socket could get a closed stderr's descriptor, and receive the log."""
    while (number := os.open(os.devnull, os.O_RDWR)) <= 2:
        os.set_inheritable(number, True)
    os.close(number)
    sys.stdout = sys.stdout or os.fdopen(1, "w", closefd=False)
    sys.stderr = sys.stderr or os.fdopen(2, "w", errors="backslashreplace", closefd=False)
