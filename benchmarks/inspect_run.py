"""Times the queries that inspect a run, from a client that is already connected.

Usage: python inspect_run.py RUN [--db URL | --server HOST:PORT]
"""

import argparse
import statistics
import timeit

import tensorblame

REPEATS = 5


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run")
    parser.add_argument("--db")
    parser.add_argument("--server")
    arguments = parser.parse_args()
    run = arguments.run

    with tensorblame.connect(arguments.server, db=arguments.db) as client:
        busiest = max(client.tensors(run=run).tensors, key=lambda tensor: tensor.traces)
        node = {"name": busiest.name, "id": busiest.node_id, "run": run}
        step = client.tensor(**node).trace.step // 2
        queries = {
            "nodes": lambda: client.nodes(run=run),
            "node": lambda: client.node(**node),
            "outputs --recursive": lambda: client.outputs(**node, depth=0),
            "tensors": lambda: client.tensors(run=run),
            "tensors --step N": lambda: client.tensors(run=run, step=step),
            "tensors --health finite": lambda: client.tensors(run=run, health="finite"),
            "tensor --history": lambda: client.history(**node),
            "step N": lambda: client.step(step, run=run),
        }
        for name, query in queries.items():
            seconds = statistics.median(timeit.repeat(query, number=1, repeat=REPEATS))
            print(f"| `{name}` | {seconds:.2f} |")


if __name__ == "__main__":
    main()
