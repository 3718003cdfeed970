"""The length of a zero vector is finite. Its slope is not.

verdict=found phase=backward step=1 cause=infinite_slope twin=healthy
"""

import sys

import tensorflow as tf

BROKEN = "healthy" not in sys.argv
tf.random.set_seed(1)

weights = tf.Variable(tf.random.normal((6, 6)))


def train(x):
    with tf.GradientTape() as tape:
        offset = tf.sqrt(tf.reduce_sum(tf.square(weights)))
        squared = tf.reduce_sum(tf.square(x @ weights), -1)
        length = tf.sqrt(squared)  # blame
        loss = tf.reduce_mean(length) + offset
    weights.assign_sub(0.01 * tape.gradient(loss, weights))
    return loss


for step in range(4):
    train(tf.random.normal((8, 6)) * (0.0 if BROKEN and step == 1 else 1.0))
