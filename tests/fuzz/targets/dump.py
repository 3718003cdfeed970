"""Whatever sound records a tfdbg v2 dump holds, it becomes batches that the server accepts."""

import tempfile
from pathlib import Path

from tensorblame.tfdbg.v2 import dump_pb2 as dump
from tensorblame.tfdbg.v2.converter import Converter
from tensorblame.tfdbg.v2.file_set import FileSet
from tests.fuzz.choices import FLOATS
from tests.fuzz.events import assert_acceptable, tensor
from tests.support.records import framed

CONTENTS = {
    "graph_execution_traces": ["graph_trace"],
    "execution": ["execution"],
    "graphs": ["graph_op", "graph", "device"],
    "stack_frames": ["frame"],
    "source_files": ["source_file"],
    "metadata": ["metadata"],
}
OP_TYPES = ("Log", "", "AssignSubVariableOp", "ResourceApplyAdam", "Mean", "__inference_a_1", "a\0")


def check(choose):
    with tempfile.TemporaryDirectory() as folder:
        files = FileSet(Path(folder), "tfdbg_events.1.host", 1, "host")
        for kind, fields in CONTENTS.items():
            files.path(kind).write_bytes(b"".join(map(framed, records(choose, fields))))
        writer, converter = files.writer(Path(folder), rank=0), Converter(files)
        for draft, _ in [*converter.new_pieces(), *converter.conclude()[1]]:
            assert_acceptable(draft.finish("run", writer, 1))


def records(choose, fields):
    for _ in range(choose.below(5)):
        event = dump.Event(wall_time=choose.pick(FLOATS[1:]))
        choose.fill(
            getattr(event, choose.pick(fields)),
            payload=lambda: tensor(choose),
            payloads=lambda: tensor(choose),
            op_type=lambda: choose.pick(OP_TYPES),
        )
        # The importer parses a form once, and slices the records that repeat it.
        for _ in range(1 + choose.below(3)):
            data = event.SerializeToString()
            yield choose.spoiled(data) if choose.one_in(8) else data
