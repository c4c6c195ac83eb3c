"""A client of the descriptor socket that sends any request, for what the library never does."""

import socket
import struct
from subprocess import check_output

from daemons import ROOT
from google.protobuf import descriptor_pb2, message_factory, text_format

_FILES = descriptor_pb2.FileDescriptorSet.FromString(
    check_output(["protoc", "-I.", "-o/dev/stdout", "proto/session.proto"], cwd=ROOT)
)
_MESSAGES = message_factory.GetMessages(_FILES.file)
Request, Reply = (_MESSAGES[f"offloadd.v1.session.{name}"] for name in ("Request", "Reply"))


class RefusedError(Exception):
    pass


class RawSession:
    """Closing it is what the daemon sees when a trainer dies."""

    def __init__(self, daemon, fields):
        self._socket = socket.socket(socket.AF_UNIX)
        self._socket.settimeout(30)
        self._socket.connect(f"{daemon.socket}.fd")
        try:
            self.greeting = self.call(f"open {{ version: 4 world_size: 1 {fields} }}")
        except BaseException:
            self._socket.close()
            raise

    def call(self, text):
        """Takes a request in protobuf's text format, and returns the reply."""
        request = text_format.Parse(text, Request()).SerializeToString()
        self._socket.sendall(struct.pack("<I", len(request)) + request)
        (size,) = struct.unpack("<I", self._receive(4))
        reply = Reply.FromString(self._receive(size))
        if reply.code:
            raise RefusedError(reply.error.decode())
        return reply

    def _receive(self, size):
        data = b""
        while len(data) < size:
            more = self._socket.recv(size - len(data))
            assert more, "the daemon hung up"
            data += more
        return data

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._socket.close()
