"""An exponential overflows in a nested function, and the NaN comes later.

verdict=found phase=forward step=3 cause=overflow twin=healthy
"""

import sys

import tensorflow as tf

BROKEN = "healthy" not in sys.argv
tf.random.set_seed(1)

weights = tf.Variable(tf.random.normal((6, 6)))


@tf.function
def positive(values):
    return tf.exp(values)  # blame


@tf.function
def train(x, shift):
    with tf.GradientTape() as tape:
        scaled = 0.5 * positive(0.1 * x @ weights + shift)
        loss = tf.reduce_mean(tf.abs(scaled - tf.reduce_mean(scaled, 0)))
    weights.assign_sub(0.01 * tape.gradient(loss, weights))
    return loss


for step in range(4):
    train(tf.random.normal((8, 6)), tf.constant(200.0 if BROKEN and step == 3 else 0.0))
