"""Jobs without a name whose TCP connections are lost."""

import concurrent.futures
import contextlib
import socket
import threading

import offloadd
import pytest
from daemons import Daemon, free_port, wait_until
from reference import Reference, parameters, randomize_grads
from supervisor import SupervisedDaemon

LARGE = (3_000_000,)  # Two do not fit under LIMIT.
LIMIT = ("--memory-limit", "128MiB")


class Relay(contextlib.ExitStack):
    """A proxy in front of a daemon's port, which can drop its connections."""

    def __init__(self, target):
        super().__init__()
        self._listener = self.enter_context(socket.create_server(("127.0.0.1", 0)))
        self.callback(self._listener.shutdown, socket.SHUT_RDWR)
        self.address = f"127.0.0.1:{self._listener.getsockname()[1]}"
        self._pairs = []
        threading.Thread(target=self._accept, args=(target,), daemon=True).start()

    def _accept(self, target):
        with contextlib.suppress(OSError):
            while True:
                pair = self._listener.accept()[0], socket.create_connection(target.split(":"))
                self._pairs.append([self.enter_context(end) for end in pair])
                for way in (pair, pair[::-1]):
                    threading.Thread(target=self._copy, args=way, daemon=True).start()

    @staticmethod
    def _copy(source, sink):
        with contextlib.suppress(OSError):
            while data := source.recv(1 << 16):
                sink.sendall(data)

    def drop(self, daemon_notices=True):
        for pair in self._pairs:
            for end in pair[: 1 + daemon_notices]:
                end.shutdown(socket.SHUT_RDWR)
        self._pairs = []


def step(params, *optimizers):
    randomize_grads(params)
    for optimizer in optimizers:
        optimizer.step()


@pytest.mark.parametrize("daemon_notices", [True, False])
def test_a_job_goes_on_after_its_connection_is_dropped(daemon_notices):
    with Daemon("--listen", "127.0.0.1:0") as daemon, Relay(daemon.tcp) as relay:
        params = parameters((100,))
        optimizer, reference = offloadd.AdamW(params, address=relay.address), Reference(params)
        for drops in (1, 2):
            step(params, reference, optimizer)
            relay.drop(daemon_notices)
            wait_until(lambda due=drops * daemon_notices: daemon.log.count("kept for 60 s") == due)
        step(params, reference, optimizer)
        reference.assert_matches(optimizer)
        optimizer.close()
        assert daemon.ask("status")["memory_used_bytes"] == 0


def test_a_job_in_its_grace_survives_a_restart():
    tcp = f"127.0.0.1:{free_port()}"
    with SupervisedDaemon("--listen", tcp) as daemon, Relay(tcp) as relay:
        params = parameters((100,))
        optimizer, reference = offloadd.AdamW(params, address=relay.address), Reference(params)
        relay.drop()
        wait_until(lambda: "has lost its connection" in daemon.log)
        daemon.restart()
        step(params, reference, optimizer)
        reference.assert_matches(optimizer)
        optimizer.close()


@pytest.mark.parametrize("storage", ["ram", "auto"])
def test_a_successor_waits_for_the_ram_of_a_trainer_that_does_not_come_back(tmp_path, storage):
    flags = ("--listen", "127.0.0.1:0", "--keep-jobs", "2s", "--nvme-dir", tmp_path, *LIMIT)
    with Daemon(*flags) as daemon, Relay(daemon.tcp) as relay:
        lost = offloadd.AdamW(parameters(LARGE), address=relay.address)
        relay.drop()
        wait_until(lambda: "has lost its connection" in daemon.log)
        successor = offloadd.AdamW(parameters(LARGE), address=daemon.tcp, storage=storage)
        assert "no trainer came back" in daemon.log
        assert "on NVMe" not in daemon.log
        successor.close()
        with pytest.raises(offloadd.DataLossError, match="no longer has the job"):
            lost.step()
        lost.close()


def test_a_newcomer_never_cuts_the_grace_short():
    with Daemon("--listen", "127.0.0.1:0", *LIMIT) as daemon, Relay(daemon.tcp) as relay:
        params = parameters(LARGE)
        optimizer = offloadd.AdamW(params, address=relay.address)
        relay.drop()
        wait_until(lambda: "has lost its connection" in daemon.log)
        with concurrent.futures.ThreadPoolExecutor() as pool:
            newcomer = pool.submit(offloadd.AdamW, parameters(LARGE), address=daemon.tcp)
            wait_until(lambda: "waits for the room" in daemon.log)
            step(params, optimizer)
            with pytest.raises(offloadd.CapacityError, match="--memory-limit"):
                newcomer.result(30)
        optimizer.close()
