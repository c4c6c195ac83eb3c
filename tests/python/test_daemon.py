"""The daemon and offloadctl, as their users meet them."""

import os
import re
import signal
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

import offloadd
import pytest
import torch
from daemons import NATIVE, Daemon, make_certificate, run, wait_until
from forked import CONTEXT, Ranks
from reference import Reference, parameters, randomize_grads

TRAINER = """
import os, sys, torch, offloadd
weight = torch.nn.Parameter(torch.ones(int(sys.argv[1]), dtype=torch.bfloat16))
optimizer = offloadd.AdamW([weight], lr=0.5, weight_decay=0)
weight.grad = torch.ones_like(weight)
optimizer.step()
assert weight.max() == 0.5
if sys.argv[2:] == ["fork"] and os.fork() == 0:
    sys.stdin.read()
    os._exit(0)
print("trained", flush=True)
sys.stdin.read()
"""


def start_trainer(*arguments, **options):
    command = [sys.executable, "-c", TRAINER, *arguments]
    return subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, **options
    )


def has_ended(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] == "Z"
    except OSError:
        return True


def train_in_a_bare_image(rank, env, trained):
    os.environ.update(env, PATH="", HOME="/nonexistent")
    weight = torch.nn.Parameter(torch.ones(100))
    torch.distributed.barrier()
    optimizer = offloadd.AdamW([weight], lr=0.5, weight_decay=0)
    weight.grad = torch.ones_like(weight)
    optimizer.step()
    trained.wait(60)
    trained.wait(60)
    if rank == 0:
        os.kill(os.getpid(), signal.SIGKILL)
    return weight.max().item()


def test_trainers_share_one_on_demand_daemon_that_leaves_nothing_behind():
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        env, trained = {"TMPDIR": folder, "OFFLOADD_ADDRESS": ""}, CONTEXT.Barrier(9)
        trainers = Ranks(8, train_in_a_bare_image, env, trained)
        trained.wait(120)
        status = run("offloadctl", "status", env=env).stdout
        trained.wait(60)
        assert trainers.results() == [None, *[pytest.approx(0.5)] * 7]
        assert re.search(r"jobs +8", status)
        wait_until(lambda: has_ended(re.search(r"pid (\d+)", status)[1]))
        assert list(Path(folder).glob("offloadd-*/*")) == []
        assert "no daemon is running" in run("offloadctl", "jobs", env=env).stderr


def test_a_killed_trainers_job_is_freed_although_its_fork_lives_on():
    with Daemon() as daemon:
        trainer = start_trainer(
            "1000", "fork", env={**os.environ, "OFFLOADD_ADDRESS": daemon.address}
        )
        assert trainer.stdout.readline() == "trained\n"
        trainer.kill()
        wait_until(lambda: daemon.ask("status")["memory_used_bytes"] == 0)
        trainer.communicate()


def test_a_tiny_dev_shm_does_not_matter():
    """16M bf16 parameters make 32 MB of gradients."""
    script = 'mount -t tmpfs -o size=8m none /dev/shm && exec "$@"'
    wrapper = ["unshare", "--map-root-user", "--mount", "sh", "-c", script, "-"]
    if subprocess.run([*wrapper, "true"], capture_output=True).returncode:
        pytest.skip("cannot make a mount namespace")
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        env = {**os.environ, "TMPDIR": folder, "OFFLOADD_ADDRESS": ""}
        command = [*wrapper, sys.executable, "-c", TRAINER, "16000000"]
        assert subprocess.check_output(command, input="", text=True, env=env) == "trained\n"
        wait_until(lambda: not list(Path(folder).glob("offloadd-*/*")))


def test_a_job_that_does_not_fit_is_refused_before_anything_is_allocated():
    huge = torch.nn.Parameter(torch.empty(1_000_000_000, dtype=torch.bfloat16))
    with Daemon("--memory-limit", "4GB") as daemon:
        with pytest.raises(
            offloadd.CapacityError, match=r"needs 13\.05 GiB.*3\.69 GiB.*--memory-limit"
        ):
            offloadd.AdamW([huge], address=daemon.address)
        params = parameters((10,))
        optimizer, reference = offloadd.AdamW(params, address=daemon.address), Reference(params)
        with pytest.raises(offloadd.CapacityError):
            optimizer.add_param_group({"params": [huge]})
        assert daemon.status_bytes("VmHWM") < 64 << 20
        randomize_grads(params)
        reference.step()
        optimizer.step()
        reference.assert_matches(optimizer)


@pytest.mark.parametrize("transport", ["address", "tcp"])
def test_losing_the_daemon_is_an_error_and_never_a_fresh_start(transport):
    params = parameters((10,))
    randomize_grads(params)
    with Daemon("--listen", "127.0.0.1:0") as daemon:
        optimizer = offloadd.AdamW(params, address=getattr(daemon, transport))
        optimizer.step()
        daemon.process.kill()
        daemon.process.wait()
        with Daemon("--listen", daemon.tcp):  # Or the library would dial that port for a minute.
            for call in (optimizer.step, optimizer.state_dict):
                with pytest.raises(offloadd.DataLossError, match="lost the daemon"):
                    call()
        optimizer.close()
        with pytest.raises(offloadd.Error, match="no daemon"):
            offloadd.AdamW(params, address=getattr(daemon, transport))


def test_offloadctl_shows_jobs_and_tensors_and_keeps_names_as_text():
    name = 'é\x1b[2J\n"x"'
    (weight,) = parameters((2, 3))
    weight.grad = torch.full((2, 3), 2.0)
    with Daemon("--threads", "3") as daemon:
        assert daemon.ctl("jobs").stdout == "no jobs\n"
        optimizer = offloadd.AdamW([(name, weight)], address=daemon.address)
        optimizer.step()
        assert (daemon.ask("status")["threads"], daemon.ask("status")["jobs"]) == (3, 1)
        (job,) = daemon.ask("jobs")["jobs"]
        assert (job["shards"][0]["steps"], job["shards"][0]["grad_norm"]) == (1, 24**0.5)
        assert 'é\\x1b[2J\\x0a"x"  [2, 3]  float32' in daemon.ctl("inspect").stdout
        (tensor,) = daemon.ask("inspect", job["id"][:4], name)["tensors"]
        assert tensor["name"] == name
        assert tensor["norms"]["exp_avg"] == pytest.approx(0.1 * 24**0.5)
        assert "no tensor 'other'" in daemon.ctl("inspect", job["id"], "other").stderr
        optimizer.close()
        assert daemon.ask("status")["memory_used_bytes"] == 0


def test_threads_follow_the_cpu_affinity():
    cpus = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {min(cpus)})
    try:
        daemon = Daemon()
    finally:
        os.sched_setaffinity(0, cpus)
    with daemon:
        assert daemon.ask("status")["threads"] == 1


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--memory-limit", "lots"], "--memory-limit: 'lots' is not a size"),
        (["--threads", "0"], "--threads"),
        (["--listen", "5000"], "not HOST:PORT"),
        (["--listen", "0.0.0.0:0"], "needs --tls-cert"),
        (["--sockt"], "unrecognized"),
    ],
)
def test_bad_flags_are_named(flags, message):
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        result = run("offloadd", "--socket", f"{folder}/s", *flags)
        assert result.returncode != 0
        assert message in result.stderr
        assert os.listdir(folder) == []


def test_a_daemon_takes_neither_anothers_socket_nor_a_file(tmp_path):
    with Daemon() as daemon:
        assert "another daemon" in run("offloadd", "--socket", daemon.socket).stderr
        assert daemon.ask("status")["pid"] == daemon.process.pid
        daemon.process.send_signal(signal.SIGINT)
        assert daemon.process.wait(30) == 0
        assert list(daemon.socket.parent.glob("d.sock*")) == []
    (tmp_path / "notes").write_text("mine")
    assert "is not a socket" in run("offloadd", "--socket", tmp_path / "notes").stderr
    assert (tmp_path / "notes").read_text() == "mine"


@pytest.mark.parametrize("noise", [b"\xff\xff\xff\xff", b"\x03\0\0\0\xff\xff\xff", b"\0\0\0\0"])
def test_noise_on_the_socket_ends_only_that_connection(daemon, noise):
    with socket.socket(socket.AF_UNIX) as client:
        client.settimeout(30)
        client.connect(f"{daemon.socket}.fd")
        client.sendall(noise)
        while client.recv(4096):
            pass
    assert daemon.ask("status")["pid"] == daemon.process.pid


def test_tls_and_the_token(tmp_path, monkeypatch):
    (cert, key), token, wrong = make_certificate(tmp_path), tmp_path / "token", tmp_path / "wrong"
    token.write_bytes(b"0123456789abcdef\r\n")
    wrong.write_text("0123456789abcdeX")
    params = parameters((600_000,))
    flags = ["--listen", "127.0.0.1:0", "--tls-cert", cert, "--tls-key", key, "--token-file", token]
    with Daemon(*flags) as daemon:
        monkeypatch.setenv("OFFLOADD_TLS_CA", str(cert))
        monkeypatch.setenv("OFFLOADD_TOKEN_FILE", str(wrong))
        with pytest.raises(offloadd.Error, match="token is missing or wrong"):
            offloadd.AdamW(params, address=daemon.tcp)
        assert "token" in run("offloadctl", "--address", daemon.tcp, "jobs").stderr
        monkeypatch.setenv("OFFLOADD_TOKEN_FILE", str(token))
        optimizer, reference = offloadd.AdamW(params, address=daemon.tcp), Reference(params)
        randomize_grads(params)
        reference.step()
        optimizer.step()
        reference.assert_matches(optimizer)


def test_the_library_exports_only_its_api_and_needs_no_cuda():
    library = NATIVE / "liboffload.so"
    symbols = subprocess.check_output(
        ["nm", "-D", "--defined-only", "-j", library], text=True
    ).split()
    assert "offload_open" in symbols
    assert all(symbol.startswith("offload_") for symbol in symbols)
    assert not re.search(
        "cuda|nccl|grpc|absl|proto", subprocess.check_output(["ldd", library], text=True)
    )
