"""The writer's RPCs. Each unpacks a request and makes one call."""

from collections.abc import Iterator

import grpc

from tensorblame.ingest.append import append, position
from tensorblame.store.database import Database
from tensorblame.v1 import writer_pb2, writer_pb2_grpc


class WriterService(writer_pb2_grpc.WriterServiceServicer):
    def __init__(self, database: Database) -> None:
        self._database = database

    def Write(
        self, requests: Iterator[writer_pb2.WriteRequest], context: grpc.ServicerContext
    ) -> Iterator[writer_pb2.WriteResponse]:
        for request in requests:
            is_new = append(self._database, request.batch)
            yield writer_pb2.WriteResponse(sequence=request.batch.sequence, duplicate=not is_new)

    def GetPosition(
        self, request: writer_pb2.GetPositionRequest, context: grpc.ServicerContext
    ) -> writer_pb2.GetPositionResponse:
        sequence, cursor = position(self._database, request.run, request.writer_id)
        return writer_pb2.GetPositionResponse(sequence=sequence, cursor=cursor)
