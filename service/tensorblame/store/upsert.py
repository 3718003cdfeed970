"""The two kinds of insert that are safe to repeat and to race, on both engines."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import sqlalchemy as sa
from sqlalchemy.dialects import postgresql, sqlite

from tensorblame.store.database import Connection

Row = Mapping[str, Any]


def insert(connection: Connection, table: sa.Table) -> postgresql.Insert | sqlite.Insert:
    return sqlite.insert(table) if connection.dialect.name == "sqlite" else postgresql.insert(table)


def insert_new(connection: Connection, table: sa.Table, rows: Sequence[Row]) -> None:
    """Inserts the rows whose keys are not there yet."""
    if rows:
        connection.execute(insert(connection, table).on_conflict_do_nothing(), rows)


def accumulate(
    connection: Connection,
    table: sa.Table,
    rows: Sequence[Row],
    *,
    add: Collection[str] = (),
    least: Collection[str] = (),
    greatest: Collection[str] = (),
    newest: Collection[str] = (),
) -> None:
    """Inserts rows, or folds them into those with the same key. Other columns keep their values.

    Columns in `newest` follow the row with the higher `last_sequence`.
    """
    if not rows:
        return
    statement = insert(connection, table)
    old, new = table.c, statement.excluded
    changes: dict[str, Any] = {name: old[name] + new[name] for name in add}
    for name in least:
        changes[name] = sa.case((new[name] < old[name], new[name]), else_=old[name])
    for name in greatest:
        changes[name] = sa.case((new[name] > old[name], new[name]), else_=old[name])
    for name in newest:
        changes[name] = sa.case((new.last_sequence > old.last_sequence, new[name]), else_=old[name])
    keys = list(table.primary_key)
    connection.execute(statement.on_conflict_do_update(index_elements=keys, set_=changes), rows)
