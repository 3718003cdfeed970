"""`where` keeps the root of a negative out of the loss, but not out of the gradient.

verdict=found phase=backward step=0 cause=out_of_domain twin=healthy
"""

import sys

import tensorflow as tf

BROKEN = "healthy" not in sys.argv
tf.random.set_seed(1)

weights = tf.Variable(tf.random.normal((6, 6)))


@tf.function
def train(x):
    with tf.GradientTape() as tape:
        hidden = x @ weights
        roots = (hidden if BROKEN else tf.maximum(hidden, 1e-6)) ** 0.3  # blame
        loss = tf.reduce_mean(tf.where(hidden > 0, roots, 0.0))
    weights.assign_sub(0.01 * tape.gradient(loss, weights))
    return loss


for step in range(4):
    train(tf.random.normal((8, 6)) + step)
