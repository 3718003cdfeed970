"""The training code whose dumps the tests import."""

import keras
import numpy as np
import tensorflow as tf

STEPS = 5


def dense(x, weights):
    return tf.nn.relu(tf.matmul(x, weights))  # größer als null


def descend(x, weights):
    with tf.GradientTape() as tape:
        left, right = tf.split(dense(dense(x, weights), weights), 2, axis=1)
        loss = tf.reduce_mean(tf.square(left - right))
    weights.assign_sub(0.1 * tape.gradient(loss, weights))
    return loss


def train(step, steps=STEPS):
    weights = tf.Variable(tf.eye(4))
    for _ in range(steps):
        step(tf.random.normal((3, 4)), weights)


def halve(x, times):
    for _ in tf.range(times):
        x = x * 0.5
    return x


def spoil(x):
    logarithm = tf.math.log(x)
    return 1.0 / x, logarithm


def nested(depth, x):
    return nested(depth - 1, x) if depth else tf.sin(x)


def everything():
    train(tf.function(descend, autograph=False))
    tf.function(halve)(tf.ones(2), tf.constant(7))
    for run in (spoil, tf.function(spoil, autograph=False)):
        run(tf.constant([-1.0, -2.0, 0.0, 4.0]))
        run(tf.constant([0.0, 1.0, 2.0, 4.0]))
        run(tf.constant([1.0, 1.0, 2.0, 4.0]))
    tf.function(nested, autograph=False)(2, tf.ones((1, 2, 3)))


def fit():
    model = keras.Sequential([keras.Input((3,)), keras.layers.Dense(2)])
    model.compile("sgd", "mse")
    model.fit(np.ones((2 * STEPS, 3)), np.ones((2 * STEPS, 2)), batch_size=2, verbose=0)


def wide(calls):
    """Each output of a call has all of the call's inputs for its own."""
    function = tf.function(lambda *inputs: tf.unstack(tf.stack(inputs)), autograph=False)
    inputs = tf.unstack(tf.ones(300))
    for _ in range(calls):
        function(*inputs)
