"""`where` drops NaNs in every step. A logarithm meets zero in one.

verdict=found phase=forward step=2 cause=log_of_zero twin=harmless
"""

import sys

import tensorflow as tf

BROKEN = "healthy" not in sys.argv
tf.random.set_seed(1)

weights = tf.Variable(tf.random.normal((6, 6)))


@tf.function
def train(x, prior):
    with tf.GradientTape() as tape:
        features = tf.where(x > 0, tf.sqrt(x), 0.0)
        evidence = tf.math.log(prior)  # blame
        loss = tf.reduce_mean(features @ weights) - evidence
    weights.assign_sub(0.01 * tape.gradient(loss, weights))
    return loss


for step in range(4):
    train(tf.random.normal((8, 6)), tf.constant(0.0 if BROKEN and step == 2 else 0.5))
