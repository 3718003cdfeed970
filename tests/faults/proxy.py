"""A TCP proxy on loopback that spreads connections over its targets, and cuts them on demand."""

import contextlib
import itertools
import re
import socket
import threading


class Proxy:
    """`targets` is a list of ports, which may change. Each connection goes to the next live one."""

    def __init__(self, targets):
        self.targets = targets
        self._turns = itertools.count()
        self._sockets = set()
        self._doomed = None
        self.lost_answers = 0
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.port = self._listener.getsockname()[1]
        threading.Thread(target=self._accept, daemon=True).start()

    def cut(self):
        _shut(*self._sockets.copy())

    @contextlib.contextmanager
    def losing(self, pattern):
        """In the block, an answer that matches is lost, and its connection with it."""
        self._doomed = re.compile(pattern)
        try:
            yield
        finally:
            self._doomed = None

    def close(self):
        _shut(self._listener)
        self._listener.close()
        self.cut()

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                near, _ = self._listener.accept()
                threading.Thread(target=self._serve, args=[near], daemon=True).start()

    def _serve(self, near):
        with near, contextlib.suppress(OSError), self._connect() as far:
            for end in (near, far):
                end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            self._sockets.add(near)
            requests = threading.Thread(target=self._relay, args=[near, far, False], daemon=True)
            requests.start()
            self._relay(far, near, True)
            requests.join()
            self._sockets.discard(near)

    def _connect(self):
        first = next(self._turns) % len(self.targets)
        for port in self.targets[first:] + self.targets[:first]:
            with contextlib.suppress(OSError):
                return socket.create_connection(("127.0.0.1", port))
        raise ConnectionRefusedError

    def _relay(self, source, sink, is_answer):
        with contextlib.suppress(OSError):
            while data := source.recv(1 << 16):
                if is_answer and (doomed := self._doomed) and doomed.search(data):
                    self.lost_answers += 1
                    break
                sink.sendall(data)
        _shut(source, sink)


def _shut(*sockets):
    for each in sockets:
        with contextlib.suppress(OSError):
            each.shutdown(socket.SHUT_RDWR)
