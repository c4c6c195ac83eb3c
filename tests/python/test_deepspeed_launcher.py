"""The `deepspeed` command under `python -m offloadd run`."""

import json
import os
import sys

import pytest
from daemons import free_port
from framework_runs import PREFIX, execute
from offloadd import ConfigError
from offloadd._stand_in import hosts, launcher

REPORT = """
import json, os, sys
names = "RANK WORLD_SIZE LOCAL_SIZE CROSS_RANK CUDA_VISIBLE_DEVICES LISTED".split()
with open(f"rank-{os.environ['RANK']}", "w") as file:
    json.dump([sys.argv[1:], *map(os.environ.get, names)], file)
"""
# It stands for ssh, and runs the command on this machine.
SSH = '#!/bin/sh\nfor last; do :; done\ncd / && exec env -i sh -c "$last"\n'


@pytest.fixture
def hostfile(tmp_path):
    path = tmp_path / "hosts"
    path.write_bytes("\ufeff# Ours\r\nfirst slots=4\r\n\r\n second\tslots = 2 # Old\r\n".encode())
    return str(path)


def choose(hostfile, *flags):
    return hosts.choose(launcher._parser().parse_args(["-H", hostfile, *flags, "script"]))


@pytest.mark.parametrize(
    ("flags", "chosen"),
    [
        ((), {"first": [0, 1, 2, 3], "second": [0, 1]}),
        (("--num_gpus=1",), {"first": [0], "second": [0]}),
        (("--num_nodes=1",), {"first": [0, 1, 2, 3]}),
        (("-i", "second@first:3,1"), {"first": [1, 3], "second": [0, 1]}),
        (("-e", "second@first:0"), {"first": [1, 2, 3]}),
    ],
)
def test_flags_choose_machines_and_devices(hostfile, flags, chosen):
    assert list(choose(hostfile, *flags).items()) == list(chosen.items())


@pytest.mark.parametrize(
    ("flags", "said"),
    [
        (("--num_gpus=3",), "'second' has 2"),
        (("--num_nodes=3",), "only 2 machines"),
        (("-i", "third"), "not one of the machines"),
        (("-i", "second:2"), "no device '2'"),
        (("-i", "first", "-e", "second"), "either"),
        (("-H", "no-such-file"), "cannot read"),
        (("-H", __file__), "line 1 "),
    ],
)
def test_impossible_choices_are_refused(hostfile, flags, said):
    with pytest.raises(ConfigError, match=said):
        choose(hostfile, *flags)


def test_ranks_start_on_each_machine_with_deepspeeds_variables(tmp_path, hostfile, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join(sys.path))
    (tmp_path / "ssh").write_text(SSH)
    (tmp_path / "ssh").chmod(0o755)
    (tmp_path / "report.py").write_text(REPORT)
    (tmp_path / ".deepspeed_env").write_text("LISTED=a $b\n")
    meeting = ("--master_addr=127.0.0.1", f"--master_port={free_port()}")
    command = ["deepspeed", "-H", hostfile, "-i", "first:1,3@second:0", *meeting, "report.py"]
    result = execute([*PREFIX, "env", *command, "--text", "it's $HOME"])
    assert result.returncode == 0, result.stdout
    assert [json.loads((tmp_path / f"rank-{rank}").read_text()) for rank in range(3)] == [
        [[f"--local_rank={local}", "--text", "it's $HOME"], str(rank), "3", *rest, "a $b"]
        for rank, local, *rest in [
            (0, 0, "2", "0", "1,3"),
            (1, 1, "2", "0", "1,3"),
            (2, 0, "1", "1", "0"),
        ]
    ]


def test_a_machine_that_fails_ends_the_others():
    supervise = "from offloadd._stand_in.launcher import _supervise as s; exit(s([%r, %r]))"
    result = execute([sys.executable, "-c", supervise % (["sleep", "600"], ["sh", "-c", "exit 7"])])
    assert result.returncode == 7
