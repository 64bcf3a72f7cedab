"""Runs a program on a pseudo-terminal, as a person would."""

import fcntl
import os
import pty
import select
import subprocess
import sys
import termios

PATIENCE_S = 120  # only a hang takes this long


class Terminal:
    def __init__(self, *arguments):
        self._fd, other_end = pty.openpty()
        termios.tcsetwinsize(self._fd, (24, 100))
        self.process = subprocess.Popen(
            [sys.executable, *map(str, arguments)],
            stdin=other_end,
            stdout=other_end,
            stderr=other_end,
            env=os.environ | {"TERM": "xterm", "PROMPT_TOOLKIT_NO_CPR": "1"},
            start_new_session=True,
            preexec_fn=_attach,
        )
        os.close(other_end)
        self._unread = b""

    def __enter__(self):
        return self

    def __exit__(self, *_exception):
        self.process.kill()
        self.process.wait()
        os.close(self._fd)

    def type(self, keys):
        os.write(self._fd, keys.encode())

    def read_until(self, text):
        """What the program writes before `text`."""
        while text.encode() not in self._unread:
            assert self._read(), f"ended without {text!r}, after {self._unread[-2000:]!r}"
        before, _, self._unread = self._unread.partition(text.encode())
        return before.decode()

    def wait(self):
        """The exit status and the rest of the output."""
        while self._read():
            pass
        return self.process.wait(PATIENCE_S), self._unread.decode()

    def _read(self):
        assert select.select([self._fd], [], [], PATIENCE_S)[0], f"silent after {self._unread!r}"
        try:
            self._unread += os.read(self._fd, 4096)
        except OSError:  # how Linux reports that the other end is closed
            return False
        return True


def _attach():
    """Makes Ctrl-C reach the program."""
    fcntl.ioctl(0, termios.TIOCSCTTY, 0)
