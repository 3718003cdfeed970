"""Asks the database each second: the health check follows it, and so do open calls' tokens."""

import logging
import threading
from collections.abc import Callable, Sequence

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc

logger = logging.getLogger(__name__)

_EVERY_SECONDS = 1.0
_PATIENCE_SECONDS = 5.0


class Monitor:
    def __init__(
        self, server: grpc.Server, services: Sequence[str], probe: Callable[[], None]
    ) -> None:
        self._services, self._probe = [health.OVERALL_HEALTH, *services], probe
        self._health = health.HealthServicer()
        health_pb2_grpc.add_HealthServicer_to_server(self._health, server)
        self._stopped = threading.Event()
        self._thread = threading.Thread(target=self._work, name="tensorblame-monitor", daemon=True)
        self.is_healthy = True
        self._report(None)

    def start(self) -> None:
        self._thread.start()

    def stop(self) -> None:
        self._health.enter_graceful_shutdown()
        self._stopped.set()
        self._thread.join(_PATIENCE_SECONDS)

    def _work(self) -> None:
        while not self._stopped.wait(_EVERY_SECONDS):
            silence = f"The database has not answered for {_PATIENCE_SECONDS:g} seconds."
            alarm = threading.Timer(_PATIENCE_SECONDS, self._report, [silence])
            alarm.start()
            try:
                self._probe()
                trouble = None
            except Exception as error:  # Whatever it is, revocations depend on this thread.
                trouble = " ".join(str(error).split()) or repr(error)
            alarm.cancel()
            alarm.join()
            self._report(trouble)

    def _report(self, trouble: str | None) -> None:
        if trouble and self.is_healthy:
            logger.error("Not serving. %s", trouble)
        elif not trouble and not self.is_healthy:
            logger.info("Serving again: the database answers.")
        self.is_healthy = not trouble
        reply = health_pb2.HealthCheckResponse
        for service in self._services:
            self._health.set(service, reply.NOT_SERVING if trouble else reply.SERVING)
