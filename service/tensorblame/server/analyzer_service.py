"""The analyst's RPCs. Each unpacks a request and makes one call."""

import time
from collections.abc import Callable, Iterator
from typing import TypeVar

import grpc

from tensorblame.analysis.annotate import annotate
from tensorblame.analysis.blame.why import why
from tensorblame.analysis.diff import diff
from tensorblame.analysis.nodes import get_node, list_nodes
from tensorblame.analysis.profile import annotate_profile, list_profile
from tensorblame.analysis.runs import list_runs
from tensorblame.analysis.source_text import get_source
from tensorblame.analysis.sources import list_sources
from tensorblame.analysis.stepping import walk_step
from tensorblame.analysis.tensor import get_tensor, list_traces
from tensorblame.analysis.tensors import list_tensors
from tensorblame.analysis.trees import walk_graph
from tensorblame.analysis.watch import Watch
from tensorblame.store.database import Connection, Database
from tensorblame.v1 import analyzer_pb2_grpc, blame_pb2

Request = TypeVar("Request")
Response = TypeVar("Response")

_WATCH_SECONDS = 0.5


def _query(answer: Callable[[Connection, Request], Response]) -> Callable[..., Response]:
    def method(self: "AnalyzerService", request: Request, _: grpc.ServicerContext) -> Response:
        with self.database.reading() as connection:
            return answer(connection, request)

    return method


class AnalyzerService(analyzer_pb2_grpc.AnalyzerServiceServicer):
    def __init__(self, database: Database) -> None:
        self.database = database

    ListRuns = _query(list_runs)
    ListSources = _query(list_sources)
    Annotate = _query(annotate)
    GetSource = _query(get_source)
    ListNodes = _query(list_nodes)
    GetNode = _query(get_node)
    WalkGraph = _query(walk_graph)
    ListTensors = _query(list_tensors)
    ListTraces = _query(list_traces)
    GetTensor = _query(get_tensor)
    WalkStep = _query(walk_step)
    ListProfile = _query(list_profile)
    AnnotateProfile = _query(annotate_profile)
    Why = _query(why)
    Diff = _query(diff)

    def Watch(
        self, request: blame_pb2.WatchRequest, context: grpc.ServicerContext
    ) -> Iterator[blame_pb2.WatchResponse]:
        # It polls, since the events may be going to another server.
        watch = Watch(request)
        while context.is_active():
            with self.database.reading() as connection:
                news = watch.news(connection)
            yield from news
            if watch.is_over:
                return
            time.sleep(_WATCH_SECONDS)
