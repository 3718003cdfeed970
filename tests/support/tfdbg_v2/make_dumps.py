"""Makes every dump that the tests read, and saves what TensorFlow's own reader finds in each.

Usage: python make_dumps.py FOLDER
"""

import pickle
import sys
from pathlib import Path

import model
import numpy as np
import tensorflow as tf
from tensorflow.python.debug.lib.debug_events_reader import DebugDataReader

# After TensorFlow. The test of --follow imports them in the other order.
import tensorblame.tfdbg.v2.importer  # noqa: F401

MODES = ("NO_TENSOR", "CURT_HEALTH", "CONCISE_HEALTH", "FULL_HEALTH", "SHAPE", "FULL_TENSOR")


def record(folder, work, mode="FULL_HEALTH", ring=-1, **options):
    tf.debugging.experimental.enable_dump_debug_info(
        str(folder), mode, circular_buffer_size=ring, **options
    )
    work()
    tf.debugging.experimental.disable_dump_debug_info()
    with DebugDataReader(str(folder)) as reader:
        reader.update()
        folder.with_suffix(".pickle").write_bytes(pickle.dumps(facts(reader, mode)))


def facts(reader, mode):
    def graph_payload(digest):
        if mode == "FULL_TENSOR":
            return reader.graph_execution_trace_to_tensor_value(digest)
        return reader.read_graph_execution_trace(digest).debug_tensor_value

    def eager_payloads(execution):
        if mode == "FULL_TENSOR":
            return reader.execution_to_tensor_values(execution)
        return execution.debug_tensor_values or ()

    return {
        "sources": {
            path: reader.source_lines(host, path) for host, path in reader.source_file_list()
        },
        "ops": {
            (op.graph_id, op.op_name): reader.read_graph_op_creation_stack_trace(op)[1]
            for op in reader._graph_op_digests
        },
        "traces": [
            ((each.graph_id, each.op_name), each.output_slot, each.wall_time, graph_payload(each))
            for each in reader.graph_execution_traces(digest=True)
        ],
        "executions": [
            (
                each.op_type,
                reader.read_execution_stack_trace(each)[1],
                each.num_outputs,
                list(eager_payloads(each)),
            )
            for each in reader.executions()
        ],
    }


def graph_training(steps):
    return lambda: model.train(tf.function(model.descend, autograph=False), steps)


def eager_ops(count):
    x = tf.ones(2)
    return lambda: [tf.sin(x) for _ in range(count)]


def long_loop():
    tf.function(model.halve)(tf.ones(2), tf.constant(600))


def source_forms():
    import app
    import crlf

    tf.function(crlf.double, autograph=False)(app.make())


def tensor_messages():
    """Arrays with their messages, in both of the forms that TensorFlow writes."""
    names = ["bool", "bfloat16", "complex64", "complex128", "float8_e5m2", "float8_e4m3fn"]
    names += [f"float{bits}" for bits in (16, 32, 64)]
    names += [f"{kind}{bits}" for kind in ("int", "uint") for bits in (8, 16, 32, 64)]
    found = []
    for name in names:
        array = np.array([[0, 1, 2], [3, 4, 6]]).astype(name)
        found += [(array, tf.make_tensor_proto(array))]
        found += [(array[1, 0], tf.make_tensor_proto(array[1, 0]))]
        found += [(np.full(4, array[1, 0]), tf.make_tensor_proto(array[1, 0], shape=[4]))]
    found.append((np.array([b"a", b"bc"]), tf.make_tensor_proto([b"a", b"bc"])))
    return [(np.asarray(array), message.SerializeToString()) for array, message in found]


def main(root):
    for mode in MODES:
        record(root / mode, model.everything, mode)
    record(root / "graph", graph_training(model.STEPS))
    record(root / "eager", lambda: model.train(model.descend))
    record(root / "keras", model.fit)
    record(root / "forms", source_forms)
    record(root / "wide", lambda: model.wide(100), "NO_TENSOR")
    record(root / "nothing", lambda: None)
    record(root / "filtered", graph_training(20), op_regex="MatMul")
    record(root / "ints_only", lambda: tf.unique([1.0, 1.0]), "SHAPE", tensor_dtypes=[tf.int32])
    record(root / "ring_unfilled", model.everything, ring=1000)
    record(root / "ring_traces", graph_training(100), ring=1000)
    record(root / "ring_loop", long_loop, ring=1000)
    record(root / "ring_eager", lambda: model.train(model.descend, 50), ring=1000)
    record(root / "ring_small", graph_training(20), ring=30)
    record(root / "whole_thousand", eager_ops(1000))
    record(root / "whole_loop", long_loop)
    (root / "tensors.pickle").write_bytes(pickle.dumps(tensor_messages()))


if __name__ == "__main__":
    sys.path.append(str(Path("app.par").resolve()))
    main(Path(sys.argv[1]))
