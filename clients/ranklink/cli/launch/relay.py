"""Labels and copies the ranks' output on a thread, so a stalled reader holds up nothing else."""

import os
import select
import selectors
import sys
import threading
from dataclasses import dataclass, field
from typing import IO, Any

# A line this long is shown before its end. It is also the most that a pipe holds, so one read
# of this size empties it.
_MAX_HELD_BYTES = 1024 * 1024


@dataclass(eq=False)
class _Source:
    """A pipe whose lines go to `sink` under `label`."""

    pipe: IO[bytes]
    label: bytes
    sink: "_Sink"
    held: bytearray = field(default_factory=bytearray)
    is_mid_line: bool = False  # Part of the current line has been shown.

    def feed(self, data: bytes) -> None:
        """Shows whole lines, and an unfinished one that is very long or is being redrawn."""
        end = data.rfind(b"\n") + 1
        if end:
            self.held += data[:end]
            self.flush()
        self.held += data[end:]
        if self.is_mid_line or b"\r" in data[end:] or len(self.held) >= _MAX_HELD_BYTES:
            self.flush()

    def flush(self) -> None:
        if self.held:
            self.sink.show(self, bytes(self.held))
            self.is_mid_line = not self.held.endswith(b"\n")
            self.held.clear()

    def end(self) -> None:
        self.flush()
        self.sink.end_line_of(self)


class _Sink:
    """One of our output streams, on which no two sources ever share a line."""

    def __init__(self, stream: IO[Any] | None) -> None:
        self._stream = stream  # None if we were started with it closed.
        self._owner: _Source | None = None  # Whose line is unfinished.
        self._after_return = False
        self.error: OSError | None = None

    def show(self, source: _Source, text: bytes) -> None:
        if self._owner is source:
            starts_line = self._after_return and not text.startswith(b"\n")
        else:
            self.end_line_of(self._owner)
            if source.is_mid_line:
                text = text.removeprefix(b"\n")  # We ended its line when another source cut in.
            starts_line = True
        if text:
            # A lone carriage return ends a line too, or a progress bar would paint over its label.
            self._write(source.label * starts_line + source.label.join(text.splitlines(True)))
            self._owner = None if text.endswith(b"\n") else source
            self._after_return = text.endswith(b"\r")

    def end_line_of(self, source: _Source | None) -> None:
        if source and self._owner is source:
            self._write(b"\n")
            self._owner = None

    def _write(self, data: bytes) -> None:
        rest = memoryview(data)
        while rest and self._stream:
            try:
                rest = rest[os.write(self._stream.fileno(), rest) :]
            except BlockingIOError:
                select.select([], [self._stream], [])
            except OSError as error:
                self.error = error
                return


class Relay:
    """Copies the ranks' output to ours on a thread, with the launcher's own messages among it."""

    def __init__(self) -> None:
        self._out = self._err = _Sink(sys.stdout)
        if not (sys.stdout and sys.stderr and _is_same_file(sys.stdout, sys.stderr)):
            self._err = _Sink(sys.stderr)
        reader, writer = os.pipe()
        self._notices = _Source(os.fdopen(reader, "rb", 0), b"ranklink run: ", self._err)
        self._notice_writer = os.fdopen(writer, "wb", 0)
        os.set_blocking(writer, False)
        self._selector = selectors.EpollSelector()
        self._selector.register(reader, selectors.EVENT_READ, self._notices)
        self._thread = threading.Thread(target=self._run, name="relay", daemon=True)

    @property
    def reader_left(self) -> bool:
        return any(isinstance(sink.error, BrokenPipeError) for sink in (self._out, self._err))

    def add(self, label: str, stdout: IO[bytes], stderr: IO[bytes]) -> None:
        """Takes ownership of a rank's pipes."""
        for pipe, sink in ((stdout, self._out), (stderr, self._err)):
            os.set_blocking(pipe.fileno(), False)
            self._selector.register(pipe, selectors.EVENT_READ, _Source(pipe, label.encode(), sink))

    def start(self) -> None:
        self._thread.start()

    def say(self, message: str) -> None:
        """Queues a line for stderr. Never blocks."""
        if not self._notice_writer.closed:
            self._notice_writer.write(f"{message}\n".encode())

    def finish(self) -> None:
        """Has the thread copy what the pipes hold now, and end, whoever still has them open."""
        self._notice_writer.close()

    def ends_within(self, seconds: float) -> bool:
        self._thread.join(seconds)
        return not self._thread.is_alive()

    def close(self) -> None:
        self.finish()
        if not self._thread.is_alive():
            for key in self._selector.get_map().values():
                key.data.pipe.close()
            self._selector.close()

    def _run(self) -> None:
        while not self._notices.pipe.closed:
            ready = [key.data for key, _ in self._selector.select()]
            # Our message about a rank's end follows that rank's last output.
            for source in sorted(ready, key=lambda source: source is self._notices):
                if not self._copy(source):
                    self._selector.unregister(source.pipe)
                    source.pipe.close()
                    source.end()
        for key in self._selector.get_map().values():
            self._copy(key.data)
            key.data.end()
        if self._out.error and not self.reader_left:
            self._notices.feed(f"some output was lost: {self._out.error.strerror}\n".encode())

    @staticmethod
    def _copy(source: _Source) -> bool:
        """Passes on what the pipe holds. False at its end."""
        try:
            data = os.read(source.pipe.fileno(), _MAX_HELD_BYTES)
        except BlockingIOError:
            return True
        source.feed(data)
        return bool(data)


def _is_same_file(first: IO[Any], second: IO[Any]) -> bool:
    return os.path.sameopenfile(first.fileno(), second.fileno())
