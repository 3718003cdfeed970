"""The faults. Each strikes a rig whose writers are busy, and then repairs what it broke."""

import time

from tests.faults.disk import filled
from tests.faults.rig import SERVERS
from tests.support.processes import wait_until

# PostgreSQL's reply to a commit, and a gRPC message that holds a sequence number alone.
COMMITTED, ACKNOWLEDGED = rb"COMMIT\0", rb"\0{4}[\x02\x03]\x08"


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
    recoveries = _logged(rig, "automatic recovery in progress")
    rig.postgres.stop("immediate")
    rig.postgres.start()
    assert _logged(rig, "automatic recovery in progress") > recoveries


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
    refusals = _logged(rig, "No space left on device")
    panics = _logged(rig, "PANIC")
    with filled(rig.disk) as fill_again:
        wait_until(lambda: fill_again() or _logged(rig, "No space left on device") > refusals)
        time.sleep(chance.random())
    # With no room for its write-ahead log, PostgreSQL stops, and may be unable to come back.
    if _logged(rig, "PANIC") > panics:
        crash_postgres(rig, chance)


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
]


def _kill(rig, numbers):
    for number in numbers:
        assert rig.servers[number].poll() is None, "A server died by itself."
        rig.servers[number].kill()
    rig.start_servers(numbers)


def _cut(proxy, chance):
    for _ in range(chance.randint(1, 5)):
        proxy.cut()
        time.sleep(chance.random() / 10)


def _lose(proxy, pattern, chance):
    wanted = proxy.lost_answers + chance.randint(1, 8)
    with proxy.losing(pattern):
        wait_until(lambda: proxy.lost_answers >= wanted)


def _logged(rig, words):
    return rig.postgres.log.read_text().count(words)
