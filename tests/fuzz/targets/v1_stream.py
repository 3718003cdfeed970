"""A tfdbg v1 stream is refused with an InvalidError, or becomes batches that the server accepts.

Chunks that are all there, in any order, give back what was cut up.
"""

import contextlib
import json

from tensorblame.errors import InvalidError
from tensorblame.tfdbg.v1 import debugger_pb2 as debugger
from tensorblame.tfdbg.v1.chunks import Chunks
from tensorblame.tfdbg.v1.programs import Programs
from tensorblame.tfdbg.v1.stream import Stream
from tensorblame.tfdbg.v2.tensor_pb2 import Tensor
from tests.fuzz.choices import FLOATS, WORDS
from tests.fuzz.events import assert_acceptable, tensor

DEBUG_OPS = ("DebugIdentity", "DebugNumericSummary", "DebugNanCount")
# JSON can spell it, and protobuf cannot.
SURROGATE = "\ud800"


def check(choose):
    programs = Programs(assert_acceptable)
    sent = [
        event
        for events in choose.several(lambda: choose.pick((watched, graph, call))(choose), 5)
        for event in events
    ]
    for _ in range(choose.below(3) if sent else 0):  # Out of order, twice, or never.
        moved = choose.pick(sent)
        sent.insert(choose.below(len(sent)), moved)
        if choose.one_in(2):
            del sent[choose.below(len(sent))]
    programs.add_tracebacks("host", choose.message(debugger.Tracebacks))
    programs.add_files("host", choose.message(debugger.SourceFiles))
    with contextlib.suppress(InvalidError):
        list(Stream(programs, "host").replies(sent))


def pieces(choose, data):
    cuts = sorted(choose.several(lambda: choose.below(len(data) + 1), 2))
    cut = [data[start:end] for start, end in zip([0, *cuts], [*cuts, None], strict=True)]
    return sorted(enumerate(cut), key=lambda _: choose.below(4))


def graph(choose):
    whole = choose.message(debugger.Graph, tensor=lambda: tensor(choose))
    cut = pieces(choose, whole.SerializeToString())
    sent = [b"key|%d|%d|%s" % (index, len(cut), piece) for index, piece in cut]
    *waiting, joined = map(Chunks().graph, sent)
    assert waiting == [None] * len(waiting)
    assert joined.SerializeToString(deterministic=True) == whole.SerializeToString(
        deterministic=True
    )
    return [debugger.Event(graph=now_and_then_spoiled(choose, each)) for each in sent]


def call(choose):
    said = {
        "session_run_index": choose.integer(70),
        "global_step": choose.integer(70),
        "grpc_path": choose.pick(("", "/run", SURROGATE)),
    }
    text = now_and_then_spoiled(choose, json.dumps(said).encode()).decode(errors="replace")
    return [debugger.Event(log={"message": text})]


def watched(choose):
    whole, device, time = tensor(choose), choose.pick((*WORDS, SURROGATE)), choose.pick(FLOATS)
    key = f"{choose.pick(WORDS[1:])}:{choose.integer(30, False)}:{choose.pick(DEBUG_OPS)}"
    cut = pieces(choose, whole.content)
    for index, piece in cut:
        count = choose.integer() if choose.one_in(16) else len(cut)
        said = json.dumps({"device": device, "numChunks": count, "chunkIndex": index})
        part = Tensor()
        part.CopyFrom(whole)
        part.content = piece
        metadata = {"plugin": {"content": now_and_then_spoiled(choose, said.encode())}}
        value = {"key": key, "tensor": part, "metadata": metadata}
        yield debugger.Event(wall_time=time, summary={"values": [value]})


def now_and_then_spoiled(choose, data):
    return choose.spoiled(data) if choose.one_in(16) else data
