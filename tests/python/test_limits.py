"""The daemon under many clients, and clients that misbehave."""

import contextlib
import ctypes
import mmap
import resource
import socket
import struct
from pathlib import Path

import offloadd
import pytest
import torch
from daemons import Daemon, run, wait_until
from reference import Reference, parameters, randomize_grads
from soak import soak


def test_a_short_soak_leaves_the_daemon_as_it_was():
    first, second = soak(jobs=96, steps=3, waves=2)
    assert second["descriptors"] <= first["descriptors"]
    assert second["shared mappings"] == 0
    assert second["resident MiB"] < first["resident MiB"] + 32


def connect(daemon):
    connection = socket.socket(socket.AF_UNIX)
    connection.connect(f"{daemon.socket}.fd")
    connection.settimeout(30)
    return connection


def test_silent_connections_give_way_at_the_limit_of_connections():
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    with Daemon() as daemon, contextlib.ExitStack() as stack:
        silent = [stack.enter_context(connect(daemon)) for _ in range(2048)]
        offloadd.AdamW(parameters((1,)), address=daemon.address).close()
        assert silent[0].recv(1) == b""
        wait_until(lambda: len(daemon.descriptors()) < 100)


@pytest.mark.parametrize(
    ("size", "said"), [(2**32 - 1, b"over the limit"), (2**20, b"before a shard was open")]
)
def test_a_large_message_is_refused_before_it_is_sent(daemon, size, said):
    with connect(daemon) as connection:
        connection.sendall(struct.pack("<I", size))
        assert said in connection.recv(999)


def test_what_a_client_does_to_its_shared_memory_touches_no_other_job():
    with Daemon() as daemon:
        params, (hostile,) = parameters((300_000,)), parameters((700_000,))
        optimizer, reference = offloadd.AdamW(params, address=daemon.address), Reference(params)
        before = set(Path("/proc/self/maps").read_text().splitlines())
        other = offloadd.AdamW([hostile], address=daemon.address)
        wrapped = offloadd.DataParallel(torch.nn.ParameterList([hostile]), other)
        (line,) = [
            m
            for m in set(Path("/proc/self/maps").read_text().splitlines()) - before
            if "exchange" in m
        ]
        start, end = (int(address, 16) for address in line.split()[0].split("-"))
        for _ in range(3):
            sum(p.sum() for p in wrapped.parameters()).backward()
            other.step()
            ctypes.memset(start, 0xFF, end - start)
            assert (
                ctypes.CDLL(None).madvise(ctypes.c_void_p(start), end - start, mmap.MADV_REMOVE)
                == 0
            )
            randomize_grads(params)
            reference.step()
            optimizer.step()
        reference.assert_matches(optimizer)
        other.close()


@pytest.mark.parametrize(
    ("flags", "said"),
    [
        (["--keep-jobs", "soon"], "is not a time"),
        (["--socket-mode", "rw"], "is not a mode"),
        (["--nvme-dir", "/dev/null/x"], "cannot create '/dev/null'"),
        (["--socket-mode", "666", "--listen", "127.0.0.1:0"], "needs --token-file"),
    ],
)
def test_bad_flags(tmp_path, flags, said):
    result = run("offloadd", "--socket", "s", *flags, cwd=tmp_path)
    assert result.returncode != 0
    assert said in result.stderr
