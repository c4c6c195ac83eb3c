"""A SIMULATION of systemd: it speaks the notify protocol, keeps descriptors and restarts the real
daemon whenever that ends."""

import contextlib
import fcntl
import os
import select
import signal
import socket
import sys
import tempfile
import threading
from pathlib import Path

from daemons import Daemon, wait_until
from offloadd._commands import NATIVE

# LISTEN_PID must be the daemon's own.
LAUNCH = 'export LISTEN_PID=$$; exec "$@"'


class SupervisedDaemon(Daemon):
    def __init__(self, *flags, capacity=sys.maxsize, inherited=(), program=NATIVE / "offloadd"):
        self._folder = tempfile.TemporaryDirectory(dir="/tmp")
        folder = Path(self._folder.name)
        self.socket, self._log = folder / "d.sock", folder / "log"
        self.address = f"unix:{self.socket}"
        self.program, self.flags, self.capacity = program, list(flags), capacity
        self.store = list(inherited)  # (name, descriptor)
        self.readies = 0
        self._notify = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
        self._notify.bind(str(folder / "notify"))
        self._notify.setblocking(False)
        self._lock, self._stopping = threading.Lock(), False
        self._spawn()
        self._thread = threading.Thread(target=self._supervise, daemon=True)
        self._thread.start()
        wait_until(lambda: self.readies)

    def _spawn(self):
        env = {
            **os.environ,
            "NOTIFY_SOCKET": self._notify.getsockname(),
            "LISTEN_FDS": str(len(self.store)),
            "LISTEN_FDNAMES": ":".join(name for name, _ in self.store),
        }
        # Copies above the places that they go to, so that none is overwritten on the way.
        copies = [
            fcntl.fcntl(fd, fcntl.F_DUPFD_CLOEXEC, 3 + len(self.store)) for _, fd in self.store
        ]
        actions = [
            (os.POSIX_SPAWN_OPEN, 2, self._log, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)
        ]
        actions += [(os.POSIX_SPAWN_DUP2, fd, 3 + i) for i, fd in enumerate(copies)]
        command = ["sh", "-c", LAUNCH, "sh", self.program, "--socket", self.socket, *self.flags]
        self.pid = os.posix_spawnp("sh", command, env, file_actions=actions)
        self._pidfd = os.pidfd_open(self.pid)
        for fd in copies:
            os.close(fd)

    def _take_messages(self):
        with contextlib.suppress(BlockingIOError):
            while True:
                message, fds, _, _ = socket.recv_fds(self._notify, 4096, 1)
                fields = dict(line.split("=", 1) for line in message.decode().splitlines())
                for fd in fds:
                    os.set_inheritable(fd, False)
                    if fields.get("FDSTORE") == "1" and len(self.store) < self.capacity:
                        self.store.append((fields["FDNAME"], fd))
                    else:
                        os.close(fd)
                if fields.get("FDSTOREREMOVE") == "1":
                    for entry in [entry for entry in self.store if entry[0] == fields["FDNAME"]]:
                        self.store.remove(entry)
                        os.close(entry[1])
                self.readies += fields.get("READY") == "1"

    def _supervise(self):
        while True:
            ready = select.select([self._notify, self._pidfd], [], [])[0]
            with self._lock:
                self._take_messages()
                if self._pidfd in ready:
                    status = os.waitstatus_to_exitcode(os.waitpid(self.pid, 0)[1])
                    os.close(self._pidfd)
                    if self._stopping or status not in (0, -signal.SIGKILL, -signal.SIGTERM):
                        self.exit_status = status
                        self._stopping = True
                        return
                    self._spawn()

    def kill(self, how=signal.SIGKILL):
        with self._lock:
            assert not self._stopping, f"it ended with {self.exit_status}: {self.log[-2000:]}"
            os.kill(self.pid, how)

    def restart(self, how=signal.SIGKILL):
        before = self.readies
        self.kill(how)
        wait_until(lambda: self.readies > before or self._stopping)
        assert not self._stopping, self.log

    def __exit__(self, *_):
        with self._lock:
            if not self._stopping:
                self._stopping = True
                os.kill(self.pid, signal.SIGTERM)
        self._thread.join(30)
        for _, fd in self.store:
            os.close(fd)
        self._notify.close()
        log = self.log
        self._folder.cleanup()
        assert self.exit_status in (0, -signal.SIGKILL, -signal.SIGTERM), log
