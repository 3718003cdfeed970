import shutil
import uuid

import pytest

from tests.support import dumps


@pytest.fixture
def made(tmp_path_factory):
    return dumps.make(tmp_path_factory)


@pytest.fixture
def run():
    return uuid.uuid4().hex


@pytest.fixture
def dump(made, tmp_path):
    """A copy that a test may harm."""
    return shutil.copytree(made / "FULL_HEALTH", tmp_path / "dump")


@pytest.fixture
def imported(made, shared_server, shared_client):
    """Imports one of the dumps, once, and returns the name of its run."""

    def run_of(name):
        if f"dump {name}" not in [each.name for each in shared_client.runs().runs]:
            assert not dumps.import_dump(made / name, shared_server, f"dump {name}").damage
        return f"dump {name}"

    return run_of


@pytest.fixture
def whole(imported, shared_client):
    """The answers about `dump` while it is unharmed."""
    return dumps.answers(shared_client, imported("FULL_HEALTH"))
