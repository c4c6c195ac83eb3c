"""The daemon's config file, its log in the journal, and how it stops."""

import os
import re
import signal
import subprocess

import offloadd
import pytest
import torch
from daemons import ROOT, Daemon, make_certificate, run, wait_until
from offloadd._commands import NATIVE


@pytest.mark.parametrize(
    "text",
    [
        "threads = 3\nnvme-dir = my nvme\nmemory-limit = 1GiB",
        '\ufeff# Ours\r\n\r\n  THREADS=3  # of 8\r\nnvme_dir = "my nvme" # quick\r\nsimd =\r\n',
        "--threads\t=\t3\r; old\rnvme-dir='my nvme'\r",
    ],
)
def test_a_config_file_as_people_save_it(tmp_path, text):
    (tmp_path / "conf").write_bytes(text.encode())
    with Daemon("--memory-limit", "2GiB", "--config", tmp_path / "conf") as daemon:
        status = daemon.ask("status")
    assert (status["threads"], status["nvme_dir"]) == (3, f"{tmp_path}/my nvme")
    assert "2.00 GiB" in status["memory_bound"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (b"\n\nthraeds = 3", "conf:3: there is no setting 'thraeds'"),
        (b"threads = many", "conf:1: threads: 'many' is not"),
        (b"numa = maybe", "conf:1: numa: 'maybe' is neither on nor off"),
        (b"threads = 1\nthreads = 2", "conf:2: threads is set twice"),
        (b"nvme-dir = /proc/none", "cannot create a file"),
        (b"listen = 127.0.0.1:1\ntls-cert = conf\ntls-key = conf", "not a PEM certificate"),
        (b"listen = 127.0.0.1:1\nmetrics = 127.0.0.1:1", "different ports"),
        (b"memory-limit = 64", "leaves nothing for jobs"),
        (b"[daemon]", "expected NAME = VALUE"),
        (b'nvme-dir = "a', "quote is not closed"),
        ("threads = 1".encode("utf-16"), "not UTF-8"),
        (b"listen = 127.0.0.1:1\ntoken-file = none", "none': No such file"),
    ],
)
def test_a_bad_config_file_is_named_by_its_line(tmp_path, text, message):
    (tmp_path / "conf").write_bytes(text)
    result = run("offloadd", "--socket", tmp_path / "s", "--config", tmp_path / "conf", "--check")
    assert result.returncode == 2
    assert message in result.stderr


def test_check_looks_at_the_socket_and_the_nvme_folder(tmp_path):
    for flags, status, said in (
        (["--socket", tmp_path], 2, "is not a socket"),
        (["--socket", "s" * 105], 2, "longer than 104"),
        (["--socket", "s", "--nvme-dir", "typo"], 0, "is its disk mounted?"),
    ):
        result = run("offloadd", *flags, "--check", cwd=tmp_path)
        assert (result.returncode, said in result.stderr) == (status, True)


def test_sighup_does_not_end_the_daemon():
    with Daemon() as daemon:
        daemon.process.send_signal(signal.SIGHUP)
        wait_until(lambda: "SIGHUP does nothing" in daemon.log)
        assert daemon.ask("status")["pid"] == daemon.pid


def test_the_shipped_config_is_valid_with_every_line_switched_on(tmp_path):
    make_certificate(tmp_path)
    for name in ("token", "read-token"):
        (tmp_path / name).write_text(name * 4)
    text = (ROOT / "deploy/systemd/offloadd.conf").read_text()
    (tmp_path / "conf").write_text(re.sub(r"^#(?=[a-z])", "", text, flags=re.M))
    assert run("offloadd", "--config", tmp_path / "conf", "--check").returncode == 0


def test_lines_in_the_journal_have_a_priority_and_no_prefix(tmp_path):
    with (tmp_path / "log").open("w") as log:
        about = os.fstat(log.fileno())
        env = {"JOURNAL_STREAM": f"{about.st_dev}:{about.st_ino}"}
        subprocess.run([NATIVE / "offloadd"], stderr=log, env=env)
    assert (tmp_path / "log").read_text().startswith("<3>error: --socket")


def test_sigterm_finishes_the_step_in_flight(tmp_path):
    with Daemon("--nvme-dir", tmp_path, "--threads", "1") as daemon:
        model = torch.nn.Linear(6000, 6000, bias=False)
        torch.nn.init.zeros_(model.weight)
        optimizer = offloadd.SGD(model.parameters(), lr=1, storage="nvme", address=daemon.address)
        offloadd.DataParallel(model, optimizer)(torch.ones(6000)).sum().backward()
        optimizer.step()
        daemon.process.terminate()
        assert daemon.process.wait(60) == 0
        assert (model.weight == -1).all()


@pytest.mark.parametrize("flag", ["numa", "keep-jobs"])
def test_the_librarys_own_daemon_takes_flags_from_the_environment(flag, monkeypatch):
    monkeypatch.setenv("OFFLOADD_ADDRESS", "")
    monkeypatch.setenv("OFFLOADD_" + flag.upper().replace("-", "_"), "maybe")
    with pytest.raises(offloadd.Error, match=f"--{flag}: 'maybe' is"):
        offloadd.AdamW(torch.nn.Linear(1, 1).parameters()).step()
