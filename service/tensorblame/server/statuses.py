"""Turns every failure of every RPC into a status, in one place."""

import contextlib
import logging
from collections.abc import Callable, Iterator
from typing import Any

import grpc

from tensorblame.errors import TensorblameError, UnavailableError

logger = logging.getLogger(__name__)

# A status travels in a header, and clients drop those over 8 KiB.
_LONGEST_MESSAGE_BYTES = 2000


class StatusInterceptor(grpc.ServerInterceptor):
    def intercept_service(
        self,
        continuation: Callable[[grpc.HandlerCallDetails], Any],
        details: grpc.HandlerCallDetails,
    ) -> Any:
        handler = continuation(details)
        if handler is None or details.method.startswith("/grpc."):
            return handler

        def single(method: Callable[..., Any]) -> Callable[..., Any]:
            def call(request: Any, context: grpc.ServicerContext) -> Any:
                with _reported(details.method, context):
                    return method(request, context)

            return call

        def streamed(method: Callable[..., Any]) -> Callable[..., Any]:
            def call(request: Any, context: grpc.ServicerContext) -> Iterator[Any]:
                with _reported(details.method, context):
                    yield from method(request, context)

            return call

        shape = "_".join(
            "stream" if streaming else "unary"
            for streaming in (handler.request_streaming, handler.response_streaming)
        )
        wrap = streamed if handler.response_streaming else single
        return handler._replace(**{shape: wrap(getattr(handler, shape))})


@contextlib.contextmanager
def _reported(method: str, context: grpc.ServicerContext) -> Iterator[None]:
    try:
        yield
    except TensorblameError as error:
        if isinstance(error, UnavailableError):
            logger.warning("%s: %s", method, error)
        message = str(error).encode()[:_LONGEST_MESSAGE_BYTES].decode(errors="ignore")
        context.abort(grpc.StatusCode[error.status], message)
    except grpc.RpcError:
        raise  # The client left mid-stream, and gRPC has the status already.
    except Exception:
        logger.exception("%s failed", method)
        context.abort(grpc.StatusCode.INTERNAL, "The server failed. Its log has the details.")
