"""The faults. Each strikes a rig whose writers are busy, and then repairs what it broke."""

import contextlib
import signal
import time

import psycopg

from tests.faults.disk import filled
from tests.faults.rig import SERVERS
from tests.support.processes import wait_until

# PostgreSQL's reply to a commit, and a gRPC message that holds a sequence number alone.
COMMITTED, ACKNOWLEDGED = rb"COMMIT\0", rb"\0{4}[\x02\x03]\x08"
_LOGIN = {"host": "127.0.0.1", "user": "test", "dbname": "postgres", "autocommit": True}


def kill_one_server(rig, chance):
    _kill(rig, [chance.randrange(SERVERS)])


def kill_every_server(rig, chance):
    _kill(rig, range(SERVERS))


def restart_postgres(rig, chance):
    rig.postgres.stop("fast")
    time.sleep(chance.random() / 2)
    rig.postgres.start()


def crash_postgres(rig, chance):
    """It drops what it holds in memory, and recovers from its write-ahead log."""
    recoveries = rig.logged("automatic recovery in progress")
    rig.postgres.stop("immediate")
    rig.postgres.start()
    assert rig.logged("automatic recovery in progress") > recoveries


def cut_writers_off(rig, chance):
    _cut(rig.balancer, chance)


def cut_postgres_off(rig, chance):
    _cut(rig.link, chance)


def lose_acknowledgements(rig, chance):
    """The batch is stored, and only its server knows."""
    _lose(rig.balancer, ACKNOWLEDGED, chance)


def lose_answers_to_commits(rig, chance):
    """The batch is stored, and not even its server knows."""
    _lose(rig.link, COMMITTED, chance)


def fill_the_disk(rig, chance):
    """Until a table cannot grow."""
    refusals, panics = rig.logged("No space left on device"), rig.logged("PANIC")
    with filled(rig.disk) as fill_again:
        wait_until(lambda: fill_again() or rig.logged("No space left on device") > refusals)
        time.sleep(chance.random())
    if rig.logged("PANIC") > panics:  # The write-ahead log happened to need room too.
        crash_postgres(rig, chance)


def fill_the_disk_until_postgres_stops(rig, chance):
    """The write-ahead log is hurried through the files that it has, and finds no room for more."""
    panics = rig.logged("PANIC")
    with psycopg.connect(port=rig.postgres.port, **_LOGIN) as own, filled(rig.disk) as fill_again:

        def has_stopped():
            fill_again()
            with contextlib.suppress(psycopg.OperationalError):
                own.execute("SELECT pg_logical_emit_message(true, '', ''), pg_switch_wal()")
            return rig.logged("PANIC") > panics

        wait_until(has_stopped)
        # It tries to recover, and may or may not find the room to.
        time.sleep(chance.random())
    rig.postgres.stop("immediate")
    rig.postgres.start()


KINDS = [
    kill_one_server,
    kill_every_server,
    restart_postgres,
    crash_postgres,
    cut_writers_off,
    cut_postgres_off,
    lose_acknowledgements,
    lose_answers_to_commits,
    fill_the_disk,
    fill_the_disk_until_postgres_stops,
]


def _kill(rig, numbers):
    for number in numbers:
        rig.servers[number].kill()
        assert rig.servers[number].wait() == -signal.SIGKILL, "A server died."
    rig.start_servers(numbers)


def _cut(proxy, chance):
    for _ in range(chance.randint(1, 5)):
        proxy.cut()
        time.sleep(chance.random() / 10)


def _lose(proxy, pattern, chance):
    wanted = proxy.lost_answers + chance.randint(1, 8)
    with proxy.losing(pattern):
        wait_until(lambda: proxy.lost_answers >= wanted)
