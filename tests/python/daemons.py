"""Runs the real daemon and offloadctl."""

import contextlib
import json
import os
import re
import subprocess
import tempfile
import time
from pathlib import Path

from offloadd._commands import NATIVE


def wait_until(condition, seconds=30):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.02)
    return result


def run(program, *arguments, **options):
    return subprocess.run(
        [NATIVE / program, *arguments], capture_output=True, text=True, timeout=60, **options
    )


class Daemon:
    def __init__(self, *flags):
        self._folder = tempfile.TemporaryDirectory(dir="/tmp")  # A socket's path must be short.
        self.socket = Path(self._folder.name) / "d.sock"
        self.address = f"unix:{self.socket}"
        self._log = Path(self._folder.name) / "log"
        with self._log.open("w") as log:
            command = [NATIVE / "offloadd", "--socket", self.socket, *flags]
            self.process = subprocess.Popen(command, stderr=log)
        self.pid = self.process.pid
        wait_until(lambda: "serves" in self.log or self.process.poll() is not None)
        assert self.process.poll() is None, self.log
        port = re.search(r"and port (\d+)", self.log)
        self.tcp = port and f"127.0.0.1:{port[1]}"

    @property
    def log(self):
        return self._log.read_text()

    def ctl(self, *arguments):
        return run("offloadctl", "--address", self.address, *arguments)

    def ask(self, *arguments):
        return json.loads(self.ctl(*arguments, "--json").stdout)

    def status_bytes(self, field):
        status = Path(f"/proc/{self.pid}/status").read_text()
        return int(re.search(rf"{field}:\s+(\d+) kB", status)[1]) * 1024

    def descriptors(self):
        found = {}
        for path in Path(f"/proc/{self.pid}/fd").iterdir():
            with contextlib.suppress(FileNotFoundError):
                found[path] = os.readlink(path)
        return found

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.terminate()
        self.process.wait(30)
        self._folder.cleanup()
