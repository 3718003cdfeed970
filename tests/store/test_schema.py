import contextlib
import subprocess
import sys

import pytest
import sqlalchemy as sa
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext
from alembic.script import ScriptDirectory

import tensorblame
from tensorblame.store import schema, tables
from tensorblame.store.database import Database

SHARED = {"runs", "source_texts", "tokens"}


def test_the_version_is_alembics_head():
    assert ScriptDirectory(str(schema.MIGRATIONS)).get_heads() == [schema.VERSION]


def test_the_migrations_give_the_tables(database):
    with database.reading() as connection:
        context = MigrationContext.configure(
            connection, opts={"version_table": schema.VERSION_TABLE}
        )
        assert compare_metadata(context, tables.metadata) == []


def test_every_key_of_a_per_run_table_leads_with_the_run(database):
    with database.reading() as connection:
        inspector = sa.inspect(connection)
        for name in tables.metadata.tables.keys() - SHARED:
            keys = [inspector.get_pk_constraint(name)["constrained_columns"]]
            others = inspector.get_unique_constraints(name) + inspector.get_indexes(name)
            keys += [each["column_names"] for each in others]
            assert {key[0] for key in keys} == {"run_id"}, name


@pytest.mark.parametrize("use", [schema.open_database, lambda url: schema.upgrade(Database(url))])
def test_a_newer_database_is_refused(use, database, db_url):
    with database.writing() as connection:
        connection.exec_driver_sql(f"UPDATE {schema.VERSION_TABLE} SET version_num = '9999'")
    with pytest.raises(
        tensorblame.TensorblameError, match=f"9999.*newer.*{schema.VERSION}.*Upgrade the package"
    ):
        use(db_url)


def test_processes_that_start_at_once_migrate_once(db_url):
    code = (
        "import sys, alembic.command; from tensorblame.store.schema import open_database;"
        "print(flush=True); input(); open_database(sys.argv[1])"
    )
    words, pipe = [sys.executable, "-c", code, db_url], subprocess.PIPE
    with contextlib.ExitStack() as stack:
        children = [
            stack.enter_context(subprocess.Popen(words, stdin=pipe, stdout=pipe, bufsize=0))
            for _ in range(3)
        ]
        for child in children:
            child.stdout.readline()
        for child in children:
            child.stdin.write(b"\n")
        assert [child.wait() for child in children] == [0, 0, 0]


def test_another_programs_tables_are_not_taken_for_ours(db_url):
    with contextlib.closing(Database(db_url)) as database:
        with database.writing() as connection:
            connection.exec_driver_sql("CREATE TABLE nodes (theirs INTEGER)")
        with pytest.raises(tensorblame.TensorblameError, match=r"nodes.*database of its own"):
            schema.open_database(db_url)
        with database.reading() as connection:
            assert sa.inspect(connection).get_table_names() == ["nodes"]
