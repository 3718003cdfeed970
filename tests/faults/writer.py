"""One writer of the fault test. It notes in a ledger all that was acknowledged, and nothing else.

It goes on until its standard input closes.
"""

import json
import math
import os
import random
import select
import sys
from pathlib import Path

import tensorblame

ROLES = [None, None, "loss", "gradient", "weight"]
# The ranks of a run define the same things, and go on doing so among the faults.
STEPS_TO_A_FILE, STEPS_TO_A_NODE = 50, 5


def record_step(writer, chance, folder, step):
    """Returns what it recorded."""
    part, number = step // STEPS_TO_A_FILE, step // STEPS_TO_A_NODE
    path, text = folder / f"part_{part}.py", f"x = f(x, {part})\n" * 10
    # Whole or not at all, since another rank may be reading it.
    draft = folder / f"draft-{os.getpid()}"
    draft.write_text(text)
    draft.replace(path)
    name, line = f"op_{number}", number % 10 + 1
    node = writer.node(name, "Op", stack=[(str(path), line, "train")])
    recorded = []
    for slot in range(chance.randint(1, 20)):
        value = chance.random() if chance.random() < 0.99 else math.inf
        role, is_kept = chance.choice(ROLES), chance.random() < 0.1
        order = writer.trace(node, value, slot=slot, step=step, role=role, keep_value=is_kept)
        recorded.append(["trace", order, step, node, slot, value])
        if is_kept:
            recorded.append(["value", order, value])
    return {"node": [node, name, str(path), line, text], "events": recorded}


def main(server, run, rank, seed, folder):
    chance, folder = random.Random(f"{seed} {run} {rank}"), Path(folder)
    with (
        tensorblame.Writer(run, server=server, rank=int(rank)) as writer,
        (folder / f"{run}-{rank}.ledger").open("w") as ledger,
    ):
        step = 0
        while not select.select([sys.stdin], [], [], chance.uniform(0, 0.2))[0]:
            recorded = record_step(writer, chance, folder, step)
            writer.flush()
            print(json.dumps(recorded), file=ledger, flush=True)
            step += 1


if __name__ == "__main__":
    main(*sys.argv[1:])
