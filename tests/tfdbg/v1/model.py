"""The graph that the sessions of `program.py` run."""

import numpy as np
import tensorflow.compat.v1 as tf


def scaled_log(x):
    doubled = tf.multiply(x, 2.0, name="doubled")
    return tf.log(doubled, name="log")


def build():
    x = tf.placeholder(tf.float32, [3], name="x")
    calls = tf.Variable(0.0, name="calls")
    with tf.control_dependencies([tf.assign_add(calls, 1.0, name="count")]):
        log = scaled_log(x)
    _, looped = tf.while_loop(lambda i, _: i < 10, lambda i, y: (i + 1, y * 1.5), [0, x])
    # Each of these is over 4 MB, so the graph and three tensors travel in chunks.
    table = tf.constant(np.random.default_rng(0).random((1100, 1000), np.float32), name="table")
    large = tf.multiply(table, x[2], name="large")
    words = tf.tile(tf.as_string(x, precision=500), [3000], name="words")
    left, right = tf.split(large, 2, name="halves")
    return x, calls, [log, looped, words, tf.reduce_sum(left - right, name="total")]
