"""Puts the services on a gRPC server."""

from concurrent.futures import ThreadPoolExecutor

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from tensorblame import limits
from tensorblame.errors import TensorblameError
from tensorblame.server.analyzer_service import AnalyzerService
from tensorblame.server.statuses import StatusInterceptor
from tensorblame.server.writer_service import WriterService
from tensorblame.store.database import Database
from tensorblame.v1 import analyzer_pb2_grpc, writer_pb2_grpc

SERVICES = ("tensorblame.v1.WriterService", "tensorblame.v1.AnalyzerService")

# An open stream holds a thread, busy or not.
_THREADS = 256
DRAIN_SECONDS = 10
OPTIONS = [
    ("grpc.max_receive_message_length", limits.MESSAGE_BYTES),
    # Or a second server on this port would silently take half of the calls.
    ("grpc.so_reuseport", 0),
]


def bind(server: grpc.Server, listen: str) -> str:
    """Returns the address, with the port that was chosen if it was zero."""
    try:
        port = server.add_insecure_port(listen)
    except RuntimeError:
        raise TensorblameError(
            f"Cannot listen on {listen}. Is it HOST:PORT, and is that port free?"
        ) from None
    return listen if listen.startswith("unix:") else f"{listen.rpartition(':')[0]}:{port}"


class Server:
    """Serves from its construction until `stop`."""

    def __init__(self, database: Database, listen: str) -> None:
        self._server = grpc.server(
            ThreadPoolExecutor(_THREADS), interceptors=[StatusInterceptor()], options=OPTIONS
        )
        writer_pb2_grpc.add_WriterServiceServicer_to_server(WriterService(database), self._server)
        analyzer_pb2_grpc.add_AnalyzerServiceServicer_to_server(
            AnalyzerService(database), self._server
        )
        self._health = health.HealthServicer()
        for service in SERVICES:
            self._health.set(service, health_pb2.HealthCheckResponse.SERVING)
        health_pb2_grpc.add_HealthServicer_to_server(self._health, self._server)
        reflection.enable_server_reflection(
            [*SERVICES, health.SERVICE_NAME, reflection.SERVICE_NAME], self._server
        )
        self.address = bind(self._server, listen)
        self._server.start()

    def stop(self) -> None:
        """Refuses new calls, and lets those in progress finish."""
        self._health.enter_graceful_shutdown()
        self._server.stop(DRAIN_SECONDS).wait()
