"""A TCP proxy on loopback that can reset all its connections."""

import contextlib
import socket
import struct
import threading


class ResettingProxy(contextlib.AbstractContextManager):
    def __init__(self, port):
        self._target, self._sockets = ("127.0.0.1", int(port)), []
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.address = f"127.0.0.1:{self._listener.getsockname()[1]}"
        threading.Thread(target=self._accept, daemon=True).start()

    def _accept(self):
        with contextlib.suppress(OSError):
            while near := self._listener.accept()[0]:
                threading.Thread(target=self._serve, args=(near,), daemon=True).start()

    def _serve(self, near):
        with near, contextlib.suppress(OSError), socket.create_connection(self._target) as far:
            for end in (near, far):
                end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                end.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
            self._sockets += (near, far)
            back = threading.Thread(target=self._copy, args=(far, near), daemon=True)
            back.start()
            self._copy(near, far)
            back.join()

    def _copy(self, source, sink):
        with contextlib.suppress(OSError):
            while data := source.recv(1 << 20):
                sink.sendall(data)
        self._cut(source, sink)

    def _cut(self, *ends):
        """Wakes their threads, which then close them. With no linger that sends a reset."""
        for end in ends:
            with contextlib.suppress(OSError):
                end.shutdown(socket.SHUT_RD)

    def reset(self):
        ends, self._sockets = self._sockets, []
        self._cut(*ends)

    def __exit__(self, *_):
        self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()
        self.reset()
