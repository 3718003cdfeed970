"""Times each dashboard query on a run, and on one with ten times the traces.

python -m benchmarks.views_speed postgresql://host/database SHORT_RUN LONG_RUN
"""

import contextlib
import sys
import time

from tensorblame.store.schema import open_database
from tests.support import dashboards

ROUNDS = 15


def seconds_by_query(url, *runs):
    """For each query, its best time on each run. The runs take turns, so that noise is shared."""
    with contextlib.closing(open_database(url)) as database, database.writing() as connection:
        connection.exec_driver_sql("ANALYZE")  # As autovacuum would within a minute.
        queries = [dashboards.queries(connection, run=run) for run in runs]

        def seconds(sql):
            start = time.perf_counter()
            dashboards.ask(connection, sql)
            return time.perf_counter() - start

        def best(name):
            rounds = [[seconds(each[name]) for each in queries] for _ in range(ROUNDS)]
            return [min(times) for times in zip(*rounds, strict=True)]

        return {name: best(name) for name in queries[0]}


if __name__ == "__main__":
    for name, (short, long) in seconds_by_query(*sys.argv[1:]).items():
        print(f"{name:45} {1e3 * short:7.1f} ms {1e3 * long:7.1f} ms {long / short:6.2f}x")
