"""Runs the real daemon and offloadctl."""

import contextlib
import ctypes
import json
import os
import re
import socket
import subprocess
import tempfile
import time
import urllib.request
from pathlib import Path

from offloadd._commands import NATIVE

ROOT = Path(__file__).parents[2]


def output_of(*command, **options):
    result = subprocess.run(command, text=True, capture_output=True, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return str(server.getsockname()[1])


def fetch(address):
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    return direct.open(f"http://{address}", timeout=30).read().decode()


def make_certificate(folder):
    """Returns it and its key, for 127.0.0.1."""
    make = (
        "openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=a -addext subjectAltName=IP:127.0.0.1"
    )
    output_of(*make.split(), "-out", folder / "cert.pem", "-keyout", folder / "key.pem")
    return folder / "cert.pem", folder / "key.pem"


def wait_until(condition, seconds=30):
    deadline, pause = time.monotonic() + seconds, 0.0005
    while not (result := condition()):
        assert time.monotonic() < deadline, "timed out"
        time.sleep(pause := min(2 * pause, 0.02))
    return result


def status_bytes(field, pid="self"):
    return (
        int(re.search(rf"{field}:\s+(\d+) kB", Path(f"/proc/{pid}/status").read_text())[1]) * 1024
    )


def watch_peak():
    """Returns the resident bytes now, and makes the peak start from them."""
    ctypes.CDLL(None).mallopt(-3, 1 << 16)  # Freed tensors go back to the kernel at once.
    Path("/proc/self/clear_refs").write_text("5")
    return status_bytes("VmHWM")


def run(program, *arguments, **options):
    return subprocess.run(
        [NATIVE / program, *arguments], capture_output=True, text=True, timeout=60, **options
    )


class Daemon:
    def __init__(self, *flags, program=(NATIVE / "offloadd",)):
        self._folder = tempfile.TemporaryDirectory(dir="/tmp")  # A socket's path must be short.
        os.chmod(self._folder.name, 0o1777)  # The daemon may be another user's.
        self.socket = Path(self._folder.name) / "d.sock"
        self.address = f"unix:{self.socket}"
        self._log = Path(self._folder.name) / "log"
        with self._log.open("w") as log:
            command = [*program, "--socket", self.socket, *flags]
            self.process = subprocess.Popen(command, stderr=log)
        self.pid = self.process.pid
        wait_until(lambda: "serves" in self.log or self.process.poll() is not None)
        assert self.process.poll() is None, self.log
        port = re.search(r"and port (\d+)", self.log)
        self.tcp = port and f"127.0.0.1:{port[1]}"
        port = re.search(r"metrics are on port (\d+)", self.log)
        self.metrics = port and f"127.0.0.1:{port[1]}"

    @property
    def log(self):
        return self._log.read_text()

    def ctl(self, *arguments):
        return run("offloadctl", "--address", self.address, *arguments)

    def ask(self, *arguments):
        return json.loads(self.ctl(*arguments, "--json").stdout)

    def status_bytes(self, field):
        return status_bytes(field, self.pid)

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
