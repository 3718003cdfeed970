"""Loaded weights hold a NaN.

verdict=found phase=forward step=0 cause=outside twin=healthy
"""

import sys

import numpy as np
import tensorflow as tf

BROKEN = "healthy" not in sys.argv
tf.random.set_seed(1)

saved = np.ones((6, 6), np.float32)
saved[0, 4] = np.nan if BROKEN else 1
weights = tf.Variable(saved)


@tf.function
def train(x):
    with tf.GradientTape() as tape:
        hidden = x @ weights  # blame
        loss = tf.reduce_mean(hidden)
    weights.assign_sub(0.01 * tape.gradient(loss, weights))
    return loss


for step in range(4):
    train(tf.random.normal((8, 6)) + step)
