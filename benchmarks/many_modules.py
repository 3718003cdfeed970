"""Runs a program of many source files under tfdbg, to make a dump that the benchmarks read.

Usage: python many_modules.py FOLDER FILES
"""

import runpy
import sys
import tempfile
from pathlib import Path

import tensorflow as tf


def main(folder: str, files: int) -> None:
    with tempfile.TemporaryDirectory() as program:
        tf.debugging.experimental.enable_dump_debug_info(
            folder, "FULL_HEALTH", circular_buffer_size=-1
        )
        x = tf.ones(4)
        for number in range(files):
            path = Path(program, f"layer_{number}.py")
            constants = "".join(f"SCALE_{line} = {number}.{line}\n" for line in range(100))
            path.write_text(f"{constants}y = tf.tanh(x * SCALE_1)\n")
            x = runpy.run_path(str(path), {"tf": tf, "x": x})["y"]
        tf.debugging.experimental.disable_dump_debug_info()


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]))
