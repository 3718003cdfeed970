"""Real databases and servers for the tests."""

import contextlib
import os
import uuid

import pytest
import sqlalchemy as sa

import tensorblame
from tensorblame.server.app import Server
from tensorblame.store.schema import open_database
from tests.support.postgres import Postgres


@pytest.fixture(autouse=True, scope="session")
def _own_settings(tmp_path_factory):
    """Keeps every test away from the developer's own database, spool and server."""
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith("TENSORBLAME_")]:
            patch.delenv(name)
        patch.setenv("XDG_DATA_HOME", str(tmp_path_factory.mktemp("data")))
        yield


@pytest.fixture(scope="session")
def postgres():
    with Postgres() as running:
        yield running


@pytest.fixture
def sqlite_url(tmp_path):
    return f"sqlite:///{tmp_path}/runs.db"


@pytest.fixture
def postgres_url(postgres):
    """A schema to each test, which is far quicker to make and to delete than a database."""
    name = f"test_{uuid.uuid4().hex}"
    engine = sa.create_engine(postgres.url("postgres"), isolation_level="AUTOCOMMIT")
    with engine.connect() as connection:
        connection.exec_driver_sql(f"CREATE SCHEMA {name}")
    engine.dispose()
    return f"{postgres.url('postgres')}?options=-csearch_path%3D{name}"


@pytest.fixture(params=["sqlite", "postgres"])
def db_url(request):
    """An empty database on each engine."""
    return request.getfixturevalue(f"{request.param}_url")


@pytest.fixture
def database(db_url):
    with contextlib.closing(open_database(db_url)) as opened:
        yield opened


@pytest.fixture
def server(database):
    """The address of a real server on each engine."""
    running = Server(database, "127.0.0.1:0")
    yield running.address
    running.stop()


@pytest.fixture
def client(server):
    with tensorblame.connect(server) as connected:
        yield connected


@pytest.fixture(scope="session")
def shared_server(tmp_path_factory):
    """One server on SQLite, for tests that are slow to record and name runs of their own."""
    database = open_database(f"sqlite:///{tmp_path_factory.mktemp('shared')}/runs.db")
    running = Server(database, "127.0.0.1:0")
    yield running.address
    running.stop()
    database.close()


@pytest.fixture(scope="session")
def shared_client(shared_server):
    with tensorblame.connect(shared_server) as connected:
        yield connected
