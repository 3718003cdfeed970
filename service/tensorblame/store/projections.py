"""Keeps the projections a function of the log."""

import sqlalchemy as sa

from tensorblame.columns import executions, trace_wire
from tensorblame.columns.codec import Rows
from tensorblame.columns.traces import Traces
from tensorblame.store import alerts, definitions, health, log, tables, totals
from tensorblame.store.database import Connection, Database
from tensorblame.v1 import events_pb2 as events


def project(
    connection: Connection, entry: log.Entry, batch: events.Batch, traces: Traces, executed: Rows
) -> None:
    """Folds in one entry of the log, which the other arguments hold in decoded form."""
    definitions.project(connection, entry.run_id, batch)
    before = alerts.writer_before(connection, entry)
    totals.project(connection, entry, batch, traces, executed)
    if len(traces):
        health.project(connection, {"run_id": entry.run_id, "writer_id": entry.writer_id}, traces)
    alerts.project(connection, entry, before, traces, batch.finished)


def rebuild(database: Database) -> int:
    """Drops and replays every projection, a run to a transaction. Returns the batches replayed."""
    with database.reading() as connection:
        run_ids = connection.scalars(sa.select(tables.runs.c.id)).all()
    replayed = 0
    for run_id in run_ids:
        with database.writing() as connection:
            replayed += replay(connection, run_id)
    return replayed


def replay(connection: Connection, run_id: int) -> int:
    """Makes one run's projections anew. Returns the batches replayed."""
    log.lock_run(connection, run_id)
    drop(connection, run_id)
    replayed = 0
    for entry in log.entries(connection, run_id):
        batch = events.Batch.FromString(entry.payload)
        traces, executed = trace_wire.in_batch(batch), executions.in_batch(batch)
        project(connection, entry, batch, traces, executed)
        replayed += 1
    return replayed


def drop(connection: Connection, run_id: int) -> None:
    for table in tables.PROJECTIONS:
        connection.execute(table.delete().where(table.c.run_id == run_id))
