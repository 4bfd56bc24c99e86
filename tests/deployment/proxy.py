"""A loopback TCP proxy that can go silent, as a cut cable does: no reset, and no end of file."""

import contextlib
import socket
import threading


class Proxy:
    def __init__(self, port):
        self._target = port
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.port = self._listener.getsockname()[1]
        self.connections = 0
        self._is_whole = threading.Event()
        self._is_whole.set()
        threading.Thread(target=self._accept, daemon=True).start()

    def cut(self):
        self._is_whole.clear()

    def mend(self):
        """What was held up arrives late, as it would over TCP."""
        self._is_whole.set()

    def close(self):
        self.mend()
        with contextlib.suppress(OSError):
            self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                caller, _ = self._listener.accept()
                self.connections += 1
                threading.Thread(target=self._join, args=(caller,), daemon=True).start()

    def _join(self, caller):
        address = "127.0.0.1", self._target
        with caller, contextlib.suppress(OSError), socket.create_connection(address) as callee:
            back = threading.Thread(target=self._forward, args=(callee, caller), daemon=True)
            back.start()
            self._forward(caller, callee)
            back.join()

    def _forward(self, source, sink):
        with contextlib.suppress(OSError):
            sink.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
            while piece := source.recv(1 << 16):
                self._is_whole.wait()
                sink.sendall(piece)
        self._is_whole.wait()
        with contextlib.suppress(OSError):
            sink.shutdown(socket.SHUT_WR)
