"""What each writer has lost to pruning."""

from typing import NamedTuple

from tensorblame.store import tables
from tensorblame.store.database import Connection
from tensorblame.store.reads import records, select_fields


class Pruning(NamedTuple):
    writer_id: int
    traces: int
    # Some of the steps between these two may be whole.
    first_step: int
    last_step: int


def of_run(connection: Connection, run_id: int) -> list[Pruning]:
    return records(connection, Pruning, select_fields(Pruning, tables.prunings, run_id))
