"""Lists the runs."""

from tensorblame.analysis.gaps import describe_gaps
from tensorblame.analysis.paging import page
from tensorblame.analysis.run_view import NO_RUNS, RunView
from tensorblame.store import health, reads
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
        steps=_steps(run),
        traces=sum(writer.traces for writer in writers),
        measured_traces=sum(writer.measured for writer in writers),
        non_finite_traces=sum(writer.non_finite for writer in writers),
        gaps=describe_gaps(run),
    )


def _steps(run: RunView) -> int:
    if not (furthest := max(run.writers, key=lambda writer: writer.last_step, default=None)):
        return 0
    checked = health.last_checked_step(run.connection, run.id, furthest.id)
    return 1 + (checked if checked == furthest.last_step - 1 else furthest.last_step)
