"""Stores a batch exactly once: in the log and its projections, in one transaction."""

import hashlib
import logging
import time

from tensorblame.columns import executions, trace_wire
from tensorblame.ids import text_digest
from tensorblame.ingest.validate import check_batch, check_run_name
from tensorblame.store import log, projections, reads
from tensorblame.store.database import Database
from tensorblame.text import printable
from tensorblame.v1 import events_pb2 as events

logger = logging.getLogger(__name__)


def append(database: Database, sent: events.Batch) -> bool:
    """Returns once the batch is committed. False if it had been stored before."""
    check_batch(sent)
    traces, executed = trace_wire.in_batch(sent), executions.in_batch(sent)
    batch, texts = _without_texts(sent)
    payload = batch.SerializeToString(deterministic=True)

    with database.writing() as connection:
        now_us = time.time_ns() // 1000
        run_id = log.ensure_run(connection, batch.run, now_us)
        entry = log.Entry(run_id, batch.writer.id, batch.sequence, now_us, payload)
        if not log.append(connection, entry, hashlib.sha256(payload).digest()[:16]):
            return False
        log.add_texts(connection, texts)
        projections.project(connection, entry, batch, traces, executed)

    for file in batch.source_files:
        if file.unreadable_reason:
            words = (batch.run, batch.writer.host, file.path, file.unreadable_reason)
            logger.warning("Run %s: host %s could not read %s. Reason: %s", *map(printable, words))
    return True


def position(database: Database, run: str, writer_id: int) -> tuple[int, bytes]:
    """The last sequence number that a writer stored, and its cursor."""
    check_run_name(run)
    with database.reading() as connection:
        run_id = log.find_run(connection, run)
        return (0, b"") if run_id is None else reads.position(connection, run_id, writer_id)


def _without_texts(sent: events.Batch) -> tuple[events.Batch, dict[str, str]]:
    """The batch as the log keeps it, and the source texts that its digests stand for."""
    batch = events.Batch()
    batch.CopyFrom(sent)
    texts = {}
    for file in batch.source_files:
        if file.HasField("text"):
            digest = text_digest(file.text)
            texts[digest] = file.text
            file.text_digest = digest
    return batch, texts
