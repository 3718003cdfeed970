"""Runs real v1 sessions against a listener, and saves what TensorFlow's own tools say of them."""

import pickle
import sys
from pathlib import Path

import model
import tensorflow.compat.v1 as tf
from tensorflow.python.debug.cli import profile_analyzer_cli
from tensorflow.python.debug.lib import debug_data, debug_utils, source_remote, source_utils
from tensorflow.python.debug.wrappers import dumping_wrapper, framework, grpc_wrapper, hooks

from tensorblame.tfdbg.v1 import Recorder

FEED = [0.0, -1.0, 3.0]


def one_call_seen_every_way(folder, server, listener):
    """Streams one call to the run "streamed", dumps it, and times it for the run "dumped"."""
    x, calls, fetches = model.build()
    with tf.Session() as session, Recorder(session, "dumped", server=server) as recorder:
        session.run(calls.initializer)
        options = tf.RunOptions(trace_level=tf.RunOptions.FULL_TRACE, output_partition_graphs=True)
        urls = [f"file://{folder}/dump", f"grpc://{listener}/streamed"]
        debug_utils.watch_graph(options, session.graph, debug_urls=urls)
        source_remote.send_graph_tracebacks(listener, "call", [], session.graph)
        metadata = tf.RunMetadata()
        session.run(fetches, {x: FEED}, options=options, run_metadata=metadata)
        recorder.add_step_stats(metadata)

    dump = debug_data.DebugDumpDir(f"{folder}/dump", partition_graphs=metadata.partition_graphs)
    dump.set_python_graph(session.graph)
    return {**dump_answers(dump), **profile_answers(session.graph, metadata)}


def dump_answers(dump):
    values = {}
    for datum in dump.dumped_tensor_data:
        values.setdefault(datum.tensor_name, []).append(datum.get_tensor())
    return {
        "values": values,
        "non_finite": [datum.tensor_name for datum in dump.find(debug_data.has_inf_or_nan)],
        "nodes": {
            name: {
                "op_type": dump.node_op_type(name),
                "device": dump.node_device(name),
                "attributes": set(dump.node_attributes(name)),
                "inputs": dump.node_inputs(name),
                "control_inputs": dump.node_inputs(name, is_control=True),
                "recipients": set(dump.node_recipients(name)),
                "control_recipients": set(dump.node_recipients(name, is_control=True)),
            }
            for name in dump.nodes()
        },
        "stack": [tuple(frame)[:3] for frame in dump.node_traceback("log")],
        "ancestors": set(dump.transitive_inputs("log")),
        "sources": source_utils.list_source_files_against_dump(dump),
        "annotations": {
            (tensors, top): source_utils.annotate_source(dump, model.__file__, tensors, top)
            for tensors in (False, True)
            for top in (False, True)
        },
    }


def profile_answers(graph, metadata):
    read = profile_analyzer_cli.ProfileAnalyzer(graph, metadata)._get_profile_data_generator()
    data = [datum for device in metadata.step_stats.dev_stats for datum in read(device)]
    line_costs = {}
    for op_type in ("", "Mul"):
        lines = source_utils.annotate_source_against_profile(data, model.__file__, None, op_type)
        line_costs[op_type] = {
            number: (
                line.node_count,
                line.node_exec_count,
                line.total_op_time,
                line.total_exec_time,
            )
            for number, line in lines.items()
        }
    executions = [
        (
            d.node_exec_stats.node_name,
            d.device_name,
            d.file_path,
            d.line_number,
            d.op_time,
            d.exec_time,
        )
        for d in data
    ]
    return {"executions": executions, "line_costs": line_costs}


def twice(session_in, name):
    """Makes two calls, in a graph of its own, through the session that `session_in` gives."""
    with tf.Graph().as_default():
        x = tf.placeholder(tf.float32, [], name=f"{name}_x")
        root = tf.sqrt(x, name=name)
        with session_in() as session:
            for value in (4.0, -1.0):
                session.run(root, {x: value})


def every_client(folder, listener):
    def wrapped(wrapper, *words):
        return lambda: wrapper(tf.Session(), *words)

    def hooked(hook):
        return lambda: tf.train.MonitoredSession(hooks=[hook])

    def watching(debug_op):
        return lambda *_: framework.WatchOptions(debug_ops=[debug_op])

    streaming = grpc_wrapper.GrpcDebugWrapperSession
    twice(wrapped(streaming, f"{listener}/wrapper"), "wrapper")
    twice(hooked(hooks.GrpcDebugHook([f"{listener}/hook"], watching("DebugIdentity"))), "hook")
    twice(wrapped(grpc_wrapper.TensorBoardDebugWrapperSession, listener), "board_wrapper")
    twice(hooked(hooks.TensorBoardDebugHook([listener])), "board_hook")
    twice(wrapped(streaming, f"{listener}/summary", watching("DebugNumericSummary")), "summary")
    twice(wrapped(streaming, f"{listener}/nans", watching("DebugNanCount")), "nans")
    twice(wrapped(dumping_wrapper.DumpingDebugWrapperSession, f"{folder}/calls"), "dumping")
    twice(hooked(hooks.DumpingDebugHook(f"{folder}/hooked")), "dumping_hook")


def recorder_beside_a_stream(server, listener):
    weight = tf.Variable([1.0, 2.0], name="weight")
    train = tf.train.GradientDescentOptimizer(0.1).minimize(tf.square(weight, name="square"))
    session = grpc_wrapper.GrpcDebugWrapperSession(tf.Session(), f"{listener}/training")
    with session, Recorder(session, "training", server=server) as recorder:
        recorder.flush()
        session.run(weight.initializer)
        recorder.run(train, step=1)
        recorder.run(train)


if __name__ == "__main__":
    folder, server, listener = sys.argv[1:]
    tf.disable_v2_behavior()
    with tf.Graph().as_default():
        answers = one_call_seen_every_way(folder, server, listener)
    Path(folder, "answers").write_bytes(pickle.dumps(answers))
    every_client(folder, listener)
    recorder_beside_a_stream(server, listener)
