"""A recurrence overflows in a late round of a while loop.

verdict=found phase=forward step=2 cause=overflow twin=healthy
"""

import sys

import tensorflow as tf

BROKEN = "healthy" not in sys.argv
tf.random.set_seed(1)

weights = tf.Variable(tf.random.normal((6, 6)))


@tf.function
def train(x, gain):
    with tf.GradientTape() as tape:
        state = x
        for _ in tf.range(6):
            state = state * gain  # blame
            state = state + 1
        loss = tf.reduce_mean(tf.sin(state) @ weights)
    weights.assign_sub(0.01 * tape.gradient(loss, weights))
    return loss


for step in range(4):
    train(tf.random.normal((8, 6)), tf.constant(1e10 if BROKEN and step == 2 else 0.5))
