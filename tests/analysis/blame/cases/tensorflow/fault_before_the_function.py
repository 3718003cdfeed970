"""Eager preprocessing divides by zero, and the NaN is passed into a traced step.

verdict=found phase=forward cause=zero_by_zero twin=healthy
"""

import sys

import tensorflow as tf

BROKEN = "healthy" not in sys.argv
tf.random.set_seed(1)

weights = tf.Variable(tf.random.normal((6, 6)))


@tf.function
def train(x):
    with tf.GradientTape() as tape:
        loss = tf.reduce_mean(tf.square(x @ weights))
    weights.assign_sub(0.01 * tape.gradient(loss, weights))
    return loss


for step in range(4):
    raw = tf.random.uniform((8, 6)) * (0.0 if BROKEN and step == 2 else 1.0)
    train(raw / tf.reduce_max(raw))  # blame
