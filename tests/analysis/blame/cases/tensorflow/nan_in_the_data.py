"""A row of the data set has a missing value. It enters TensorFlow at the first op that reads it.

verdict=found phase=forward step=2 cause=outside twin=healthy
"""

import sys

import numpy as np
import tensorflow as tf

BROKEN = "healthy" not in sys.argv
tf.random.set_seed(1)

weights = tf.Variable(tf.random.normal((6, 6)))
table = np.random.default_rng(0).random((4, 8, 6), np.float32)
table[2, 3, 1] = np.nan if BROKEN else 0


@tf.function
def train(x):
    with tf.GradientTape() as tape:
        loss = tf.reduce_mean(tf.square(x @ weights))  # blame
    weights.assign_sub(0.01 * tape.gradient(loss, weights))
    return loss


for step in range(4):
    train(table[step])
