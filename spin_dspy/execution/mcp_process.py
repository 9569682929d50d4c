"""A server's process, with all that it starts. The SDK stops the server, and may leave those."""

import os
import uuid
from contextlib import suppress

import anyio
import psutil

MARK = "SPIN_DSPY_SERVER"
GRACE_SECONDS = 2
POLL_SECONDS = 0.05


class ServerProcess:
    """Start the server in a session of its own with `mark` in its environment, then `find` it."""

    def __init__(self) -> None:
        self.mark = {MARK: uuid.uuid4().hex}
        self._server: psutil.Process | None = None
        self._family: set[psutil.Process] = set()

    def find(self) -> None:
        """The SDK does not say which process it started, so look among our own children."""
        for child in psutil.Process().children():
            with suppress(psutil.Error):
                if child.environ().get(MARK) == self.mark[MARK]:
                    self._server = child

    @property
    def exited(self) -> bool:
        return self._server is not None and not _is_alive(self._server)

    def note_family(self) -> None:
        """Call it while the server runs too: a child in another group is traced only by descent."""
        if self._server is None:
            return
        with suppress(psutil.Error):
            self._family |= {self._server, *self._server.children(recursive=True)}
        for pid in psutil.pids() if os.name == "posix" else ():
            with suppress(OSError, psutil.Error):
                if os.getpgid(pid) == self._server.pid:
                    self._family.add(psutil.Process(pid))

    async def stop(self) -> None:
        self.note_family()
        for end in (psutil.Process.terminate, psutil.Process.kill):
            for process in self._family:
                with suppress(psutil.Error):
                    end(process)
            with anyio.move_on_after(GRACE_SECONDS):
                while any(map(_is_alive, self._family)):
                    await anyio.sleep(POLL_SECONDS)


def _is_alive(process: psutil.Process) -> bool:
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
