"""A program on a terminal of its own."""

import fcntl
import os
import pty
import re
import select
import signal
import struct
import subprocess
import termios
from contextlib import suppress

from tests.support import eventually

COLOUR = re.compile(r"\x1b\[(?:\d+;)*(?:[349][0-8])[;m]")


def _take_the_terminal():
    fcntl.ioctl(0, termios.TIOCSCTTY, 0)
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # a background job has it ignored


class Terminal:
    """Runs a program on a pseudo-terminal, types at it and reads its screen."""

    def __init__(self, *argv, rows=24, columns=120, **env):
        self._master, slave = pty.openpty()
        fcntl.ioctl(slave, termios.TIOCSWINSZ, struct.pack("4H", rows, columns, 0, 0))
        unset = ("NO_COLOR", "FORCE_COLOR", "COLUMNS", "LINES")
        inherited = {key: value for key, value in os.environ.items() if key not in unset}
        self.process = subprocess.Popen(
            [str(word) for word in argv],
            stdin=slave,
            stdout=slave,
            stderr=slave,
            env=inherited | {"TERM": "xterm"} | {key: str(value) for key, value in env.items()},
            start_new_session=True,
            preexec_fn=_take_the_terminal,
        )
        os.close(slave)
        self._printed = b""

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.kill()
        self.process.wait()
        os.close(self._master)

    def type(self, keys):
        os.write(self._master, keys.encode())

    def raw(self):
        """Return all that the program has printed, with the terminal codes."""
        with suppress(OSError):  # which is how a terminal says that its program has ended
            while select.select([self._master], [], [], 0)[0]:
                self._printed += os.read(self._master, 65536)
        return self._printed.decode(errors="replace")

    def last_drawn(self):
        """Return the text since a line was last erased."""
        return re.sub(r"\x1b\[[0-9;?]*[a-zA-Z]|\r", "", self.raw().rpartition("\x1b[2K")[2])

    def shows(self, words):
        """Wait for these words to be drawn, and return what is drawn."""
        eventually(lambda: words if words in (drawn := self.last_drawn()) else drawn, words)
        return self.last_drawn()

    def ends(self):
        """Wait for the program to end, and return its exit code."""
        eventually(lambda: (self.raw(), self.process.poll())[1] is not None)
        return self.process.returncode
