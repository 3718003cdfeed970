"""Lists the runs."""

from tensorblame.analysis.gaps import describe_gaps
from tensorblame.analysis.paging import page
from tensorblame.analysis.run_view import NO_RUNS, RunView
from tensorblame.store import reads
from tensorblame.store.database import Connection
from tensorblame.v1 import analyzer_pb2 as api


def list_runs(connection: Connection, request: api.ListRunsRequest) -> api.ListRunsResponse:
    runs = reads.runs(connection)
    rows, token = page(
        request, runs, lambda run: (-run.id,), lambda run: summary(RunView(connection, run))
    )
    return api.ListRunsResponse(runs=rows, notes=[] if runs else [NO_RUNS], next_page_token=token)


def summary(run: RunView) -> api.RunSummary:
    writers = run.writers
    return api.RunSummary(
        name=run.name,
        tags={key: value for writer in reversed(writers) for key, value in writer.tags.items()},
        created_us=run.created_us,
        updated_us=max((writer.last_seen_us for writer in writers), default=run.created_us),
        writers=len(writers),
        frameworks=sorted({writer.framework for writer in writers} - {""}),
        steps=max((writer.last_step + 1 for writer in writers), default=0),
        traces=sum(writer.traces for writer in writers),
        measured_traces=sum(writer.measured for writer in writers),
        non_finite_traces=sum(writer.non_finite for writer in writers),
        gaps=describe_gaps(run),
    )
