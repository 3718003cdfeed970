"""Small batches, and the plainest way to send them."""

import grpc

from tensorblame.v1 import events_pb2 as events
from tensorblame.v1 import writer_pb2, writer_pb2_grpc

TEXT = "first\nsecond\nthird\n"


def trace(order, node=1, **fields):
    figures = {"nan": 0, "negative_inf": 0, "positive_inf": 0, **fields}
    return events.Trace(tensor={"node_id": node}, order=order, **figures)


def batch(sequence=1, run="run", writer=1, host="alpha", **fields):
    return events.Batch(run=run, writer={"id": writer, "host": host}, sequence=sequence, **fields)


def program(path="/work/train.py", text=TEXT, node=1, name="add", line=2):
    """The fields of a batch that define one node, made by one line of one file."""
    return {
        "source_files": [{"path": path, "text": text}],
        "stacks": [{"id": node, "line": line}],
        "nodes": [{"id": node, "name": name, "stack_id": node}],
    }


def send(server, *batches):
    with grpc.insecure_channel(server) as channel:
        requests = (writer_pb2.WriteRequest(batch=each) for each in batches)
        return list(writer_pb2_grpc.WriterServiceStub(channel).Write(requests, timeout=60))
