"""A throwaway PostgreSQL server."""

import os
import shutil
import socket
import subprocess
import tempfile
from pathlib import Path


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def program(name):
    """Debian keeps the server's programs off the PATH."""
    found = sorted(Path("/usr/lib/postgresql").glob(f"*/bin/{name}")) or [shutil.which(name)]
    assert found[-1], "The tests need PostgreSQL's server programs: install the postgresql package."
    return str(found[-1])


class Postgres:
    def __enter__(self):
        self._folder = Path(tempfile.mkdtemp(prefix="tensorblame-postgres-"))
        self._port = free_port()
        # PostgreSQL refuses to run as root.
        self._user = "postgres" if os.geteuid() == 0 else None
        if self._user:
            shutil.chown(self._folder, self._user)
        self._run("initdb", "-U", "test", "--auth=trust", "-E", "UTF8", "--no-locale", "--no-sync")
        settings = f"-h 127.0.0.1 -p {self._port} -k {self._folder} -c fsync=off"
        self._run("pg_ctl", "start", "--wait", "--log", self._folder / "log", "-o", settings)
        return self

    def __exit__(self, *exception):
        self._run("pg_ctl", "stop", "--mode=immediate")
        shutil.rmtree(self._folder)

    def url(self, database):
        return f"postgresql+psycopg://test@127.0.0.1:{self._port}/{database}"

    def _run(self, name, *arguments):
        words = [program(name), "-D", self._folder / "data", *arguments]
        subprocess.run(words, user=self._user, cwd="/", check=True, stdout=subprocess.DEVNULL)
