"""SIGKILL, for a server and for an import."""

import itertools
import shutil
import subprocess

import grpc
import pytest

import tensorblame
from tensorblame.v1 import writer_pb2, writer_pb2_grpc
from tests.support import dumps, stored
from tests.support.batches import batch, send, trace
from tests.support.processes import COMMAND, command, serving, wait_until


def test_a_killed_server_loses_nothing_that_it_acknowledged(db_url, database):
    def numbered(sequence):
        return batch(sequence, traces=[trace(sequence)])

    acknowledged = []
    with serving(db_url) as (process, address), grpc.insecure_channel(address) as channel:
        writer = tensorblame.Writer("carries on", server=address)
        node = writer.node("op", "Op", stack=[])
        writer.flush()
        endless = (writer_pb2.WriteRequest(batch=numbered(n)) for n in itertools.count(1))
        with pytest.raises(grpc.RpcError):  # noqa: PT012
            for reply in writer_pb2_grpc.WriterServiceStub(channel).Write(endless):
                acknowledged.append(reply.sequence)
                if reply.sequence == 20:
                    process.kill()
    kept = stored.traces(database, "run").rows["order"].tolist()
    assert kept[: len(acknowledged)] == acknowledged

    writer.trace(node, float("nan"))
    with serving(db_url, address), writer:
        replies = send(address, *map(numbered, range(1, len(kept) + 2)))
    assert [reply.duplicate for reply in replies] == [True] * len(kept) + [False]
    assert len(stored.traces(database, "carries on")) == 1


@pytest.mark.parametrize("db_url", ["sqlite"], indirect=True)
def test_a_killed_import_resumes(db_url, client, tmp_path, tmp_path_factory):
    source = dumps.make(tmp_path_factory) / "keras"
    dump = shutil.copytree(source, tmp_path / "dump")
    traces = dumps.file_of(dump, "graph_execution_traces")
    content = traces.read_bytes()
    traces.write_bytes(content[: len(content) // 2])

    # Following, it cannot end before the kill.
    with subprocess.Popen([*COMMAND, "import", dump, "--follow", "--db", db_url]) as process:
        try:
            wait_until(lambda: any(run.traces for run in client.runs().runs))
        finally:
            process.kill()
    traces.write_bytes(content)
    command("import", dump, "--db", db_url)

    found = dumps.facts(source)
    (run,) = client.runs().runs
    assert run.traces == sum(op.traces_by_slot.total() for op in dumps.ops(found))
    assert (run.steps, run.gaps) == (5, [])
