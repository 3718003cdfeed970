"""Times the queries that inspect a run, from a client that is already connected.

Usage: python -m benchmarks.inspect_run
"""

import tempfile

import tensorblame
from benchmarks import harness, inputs

TURNS = 5


def report(client: tensorblame.Client) -> None:
    busiest = max(client.tensors().tensors, key=lambda tensor: tensor.traces)
    node = {"name": busiest.name, "id": busiest.node_id}
    step = client.tensor(**node).trace.step // 2
    queries = {
        "nodes": client.nodes,
        "node": lambda: client.node(**node),
        "outputs --recursive": lambda: client.outputs(**node, depth=0),
        "tensors": client.tensors,
        "tensors --step N": lambda: client.tensors(step=step),
        "tensors --health finite": lambda: client.tensors(health="finite"),
        "tensor --history": lambda: client.history(**node),
        "step N": lambda: client.step(step),
    }
    for name, seconds in zip(queries, harness.in_turn(*queries.values(), turns=TURNS), strict=True):
        print(f"| `{name}` | {seconds:.2f} |")


def main() -> None:
    harness.print_hardware()
    with tempfile.TemporaryDirectory() as folder:
        db = f"sqlite:///{folder}/runs.db"
        harness.run(*harness.COMMAND, "import", inputs.dump("usual"), "--db", db)
        with tensorblame.connect(db=db) as client:
            report(client)


if __name__ == "__main__":
    main()
