"""Serves `tensorflow.EventListener`, which carries no credentials, on a port of its own."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any
from urllib.parse import unquote

import grpc

from tensorblame.ingest.append import append
from tensorblame.server.app import DRAIN_SECONDS, OPTIONS, bind
from tensorblame.server.statuses import StatusInterceptor
from tensorblame.store.database import Database
from tensorblame.tfdbg.v1 import debugger_pb2 as debugger
from tensorblame.tfdbg.v1.programs import Programs
from tensorblame.tfdbg.v1.stream import Stream

# A stream lasts for one `Session.run`, and holds a thread and its chunks.
_MOST_CALLS = 32


class TfdbgListener:
    """Serves from its construction until `stop`."""

    def __init__(self, database: Database, listen: str) -> None:
        self._programs = Programs(partial(append, database))
        # The messages are our own copies, so no generated servicer has TensorFlow's names.
        reply = debugger.Reply.SerializeToString
        methods: dict[str, grpc.RpcMethodHandler[Any, Any]] = {
            "SendEvents": grpc.stream_stream_rpc_method_handler(
                self._send_events, debugger.Event.FromString, reply
            ),
            "SendTracebacks": grpc.unary_unary_rpc_method_handler(
                self._send_tracebacks, debugger.Tracebacks.FromString, reply
            ),
            "SendSourceFiles": grpc.unary_unary_rpc_method_handler(
                self._send_source_files, debugger.SourceFiles.FromString, reply
            ),
        }
        self._server = grpc.server(
            ThreadPoolExecutor(_MOST_CALLS),
            handlers=[grpc.method_handlers_generic_handler("tensorflow.EventListener", methods)],
            interceptors=[StatusInterceptor()],
            options=OPTIONS,
            maximum_concurrent_rpcs=_MOST_CALLS,
        )
        self.address = bind(self._server, listen)
        self._server.start()

    def stop(self) -> None:
        self._server.stop(DRAIN_SECONDS).wait()

    def _send_events(
        self, events: Iterator[debugger.Event], context: grpc.ServicerContext
    ) -> Iterator[debugger.Reply]:
        return Stream(self._programs, _host(context)).replies(events)

    def _send_tracebacks(
        self, request: debugger.Tracebacks, context: grpc.ServicerContext
    ) -> debugger.Reply:
        self._programs.add_tracebacks(_host(context), request)
        return debugger.Reply()

    def _send_source_files(
        self, request: debugger.SourceFiles, context: grpc.ServicerContext
    ) -> debugger.Reply:
        self._programs.add_files(_host(context), request)
        return debugger.Reply()


def _host(context: grpc.ServicerContext) -> str:
    """The middle of a peer such as `ipv4:127.0.0.1:41000`."""
    return unquote(context.peer()).partition(":")[2].rpartition(":")[0]
