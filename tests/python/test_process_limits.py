"""No limit of the daemon's process, and no newcomer, ends it or hurts a job that it has."""

import contextlib
import fcntl
import os
import resource
import shutil
import socket
import subprocess
import tempfile
from pathlib import Path

import grpc
import offloadd
import pytest
import torch
from daemons import Daemon, wait_until
from offloadd._commands import NATIVE
from reference import Reference, parameters, randomize_grads

MIB = 1 << 20
LOOPBACK = ("--listen", "127.0.0.1:0")


class Running:
    """A job that was admitted before the trouble."""

    def __init__(self, address, **options):
        self.params = parameters((300_000,))
        self.optimizer = offloadd.AdamW(self.params, address=address, **options)
        self.reference = Reference(self.params)

    def step(self, **options):
        randomize_grads(self.params)
        self.reference.step()
        self.optimizer.step(**options)

    def goes_on(self, folder, **options):
        for _ in range(2):
            self.step(**options)
            self.optimizer.save(folder / "saved")
            self.optimizer.load(folder / "saved")
        self.reference.assert_matches(self.optimizer)
        self.optimizer.close()


def limited(*limits):
    return ("prlimit", *limits, NATIVE / "offloadd")


def add_tensors_until_refused(daemon, size):
    neighbour = offloadd.AdamW([torch.nn.Parameter(torch.zeros(1))], address=daemon.address)
    while size:
        try:
            neighbour.add_param_group({"params": [torch.nn.Parameter(torch.zeros(size))]})
        except offloadd.CapacityError as error:
            size, said = size // 4, str(error)
    return neighbour, said


@contextlib.contextmanager
def silent_connections(address, count):
    with contextlib.ExitStack() as stack:
        for _ in range(count):
            family = socket.AF_UNIX if isinstance(address, str) else socket.AF_INET
            stack.enter_context(socket.socket(family)).connect(address)
        yield


@pytest.mark.parametrize(
    ("transport", "before", "after"),
    [("address", 0, MIB), ("address", 5 * MIB, 5 * MIB + 9999), ("tcp", 7 * MIB, 7 * MIB)],
)
def test_a_newcomer_leaves_the_memory_for_a_jobs_next_steps(tmp_path, transport, before, after):
    with Daemon("--memory-limit", "128MiB", *LOOPBACK) as daemon:
        job = Running(getattr(daemon, transport))
        if before:
            job.step(extra=bytes(before))
        neighbour, said = add_tensors_until_refused(daemon, 1 << 22)
        assert "--memory-limit" in said
        with pytest.raises(offloadd.CapacityError):
            job.optimizer.step(extra=bytes(12 * MIB))
        job.goes_on(tmp_path, extra=bytes(after))
        neighbour.close()


def test_new_jobs_leave_descriptors_for_running_ones_and_for_the_operator(tmp_path):
    with Daemon(program=limited("--nofile=128")) as daemon:
        job = Running(daemon.address)
        neighbour, said = add_tensors_until_refused(daemon, 1)
        assert "limit of 128 open files (ulimit -n)" in said
        assert daemon.ask("status")["jobs"] == 2
        job.goes_on(tmp_path, extra=bytes(MIB))
        neighbour.close()


@pytest.mark.parametrize("door", ["descriptor socket", "gRPC socket", "TCP"])
def test_silent_connections_cannot_take_every_descriptor(tmp_path, door):
    with Daemon(*LOOPBACK, program=limited("--nofile=128")) as daemon:
        job, remote = Running(daemon.address), Running(daemon.tcp)
        host, port = daemon.tcp.split(":")
        doors = {"descriptor socket": f"{daemon.socket}.fd", "gRPC socket": str(daemon.socket)}
        with silent_connections(doors.get(door, (host, int(port))), 70):
            if door == "descriptor socket":
                wait_until(lambda: daemon.ctl("status").returncode == 0)
            else:
                wait_until(lambda: "gRPC connections are being closed" in daemon.log)
            remote.step()
            job.goes_on(tmp_path)
        wait_until(lambda: len(daemon.descriptors()) < 50)
        remote.goes_on(tmp_path)


def test_with_no_descriptor_left_jobs_step_and_clients_wait(tmp_path):
    with Daemon(*LOOPBACK) as daemon:
        job = Running(daemon.address)
        hard = resource.prlimit(daemon.pid, resource.RLIMIT_NOFILE)[1]
        resource.prlimit(daemon.pid, resource.RLIMIT_NOFILE, (4, hard))
        host, port = daemon.tcp.split(":")
        with silent_connections(str(daemon.socket), 1), silent_connections((host, int(port)), 1):
            job.step()
            job.step()
        resource.prlimit(daemon.pid, resource.RLIMIT_NOFILE, (hard, hard))
        Running(daemon.tcp).goes_on(tmp_path)
        job.goes_on(tmp_path)


@pytest.mark.parametrize("storage", ["ram", "nvme"])
def test_a_job_over_the_file_size_limit_is_refused(tmp_path, storage):
    with Daemon("--nvme-dir", tmp_path, program=limited(f"--fsize={16 * MIB}")) as daemon:
        job = Running(daemon.address, storage=storage)
        with pytest.raises(offloadd.CapacityError, match=r"\(ulimit -f\) of 16.00 MiB"):
            offloadd.AdamW(parameters((2 * MIB,)), address=daemon.address, storage=storage)
        job.goes_on(tmp_path)


def test_a_newcomer_leaves_address_space_for_running_jobs(tmp_path):
    with Daemon() as daemon:
        job = Running(daemon.address)
        limit = daemon.status_bytes("VmSize") + 160 * MIB
        resource.prlimit(daemon.pid, resource.RLIMIT_AS, (limit, limit))
        neighbour, said = add_tensors_until_refused(daemon, 1 << 22)
        assert "address space (ulimit -v)" in said
        with silent_connections(f"{daemon.socket}.fd", 100):
            job.goes_on(tmp_path, extra=bytes(MIB))
        assert daemon.ask("status")["jobs"] == 1
        neighbour.close()


def test_a_message_larger_than_the_daemons_memory_is_cut_off(tmp_path):
    with Daemon("--memory-limit", "64MiB") as daemon:
        job = Running(daemon.address)
        with grpc.insecure_channel(daemon.address, [("grpc.enable_http_proxy", 0)]) as channel:
            call = channel.unary_unary("/offloadd.v1.Offloadd/GetStatus")
            with pytest.raises(grpc.RpcError, match="RESOURCE_EXHAUSTED"):
                call(bytes(300 * MIB), timeout=60)
        assert daemon.status_bytes("VmHWM") < 200 * MIB
        job.goes_on(tmp_path)


@pytest.fixture(scope="module")
def unprivileged():
    """Returns a command's start, and the daemon for it to run: limits do not all bind root."""
    if os.geteuid() != 0:
        yield (), NATIVE / "offloadd"
        return
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        shutil.copytree(NATIVE, folder, dirs_exist_ok=True)
        os.chmod(folder, 0o755)
        user = 2_000_000 + os.getpid()
        yield (
            ("setpriv", f"--reuid={user}", f"--regid={user}", "--clear-groups"),
            f"{folder}/offloadd",
        )


@pytest.fixture
def open_folder():
    with tempfile.TemporaryDirectory(dir="/var/tmp") as folder:
        os.chmod(folder, 0o777)
        yield folder


@pytest.mark.parametrize("storage", ["ram", "nvme"])
def test_jobs_go_on_when_no_thread_can_start(tmp_path, unprivileged, open_folder, storage):
    as_user, program = unprivileged
    flags = ("--threads", "8", "--nvme-dir", open_folder)
    with Daemon(*flags, program=(*as_user, program)) as daemon:
        job = Running(daemon.address, storage=storage, job="kept")
        subprocess.run([*as_user, "prlimit", f"--pid={daemon.pid}", "--nproc=1"], check=True)
        with pytest.raises(offloadd.CapacityError, match="cannot start more threads"):
            offloadd.AdamW(parameters((1,)), address=daemon.address)
        daemon.ctl("inspect")  # It is answered or refused.
        with silent_connections(f"{daemon.socket}.fd", 10):
            job.goes_on(tmp_path)


def test_a_daemon_that_has_too_few_threads_to_start_says_so(unprivileged, open_folder):
    as_user, program = unprivileged
    command = [*as_user, "prlimit", "--nproc=5", program, "--socket", f"{open_folder}/s"]
    result = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert (result.returncode, "cannot start more threads" in result.stderr) == (1, True)


def test_nvme_needs_no_locked_memory(tmp_path, unprivileged, open_folder):
    as_user, program = unprivileged
    program = (*as_user, "prlimit", "--memlock=0", program)
    with Daemon("--nvme-dir", open_folder, program=program) as daemon:
        Running(daemon.address, storage="nvme").goes_on(tmp_path)


@pytest.mark.parametrize("log", ["closed", "on a full disk", "unread", "without a reader"])
def test_a_log_that_cannot_be_written_harms_nothing(tmp_path, log):
    reader, writer = map(os.fdopen, os.pipe(), "rw")
    fcntl.fcntl(writer, fcntl.F_SETPIPE_SZ, 4096)
    redirect = {"closed": "<&- >&- 2>&-", "on a full disk": "2>/dev/full"}.get(log, "")
    with reader, writer, tempfile.TemporaryDirectory(dir="/tmp") as folder:
        script = f'exec "$0" --socket "$1/s" {redirect}'
        daemon = subprocess.Popen(["sh", "-c", script, NATIVE / "offloadd", folder], stderr=writer)
        try:
            wait_until(Path(folder, "s").exists)
            if log == "without a reader":
                reader.close()
            job = Running(f"unix:{folder}/s")
            for _ in range(5):  # Each has its name in two lines.
                offloadd.AdamW(parameters((1,)), address=f"unix:{folder}/s", job="x" * 999).close()
            if log == "closed":
                assert os.readlink(f"/proc/{daemon.pid}/fd/2") == "/dev/null"
            job.goes_on(tmp_path)
        finally:
            daemon.terminate()
            assert daemon.wait(30) == 0
