"""Adam divides 0 by 0 for the rows that have no gradient.

verdict=found phase=optimizer step=0 cause=zero_by_zero twin=healthy
"""

import sys

import keras
import tensorflow as tf

BROKEN = "healthy" not in sys.argv
tf.random.set_seed(1)

weights = keras.Variable(tf.random.normal((6, 6)))
optimizer = keras.optimizers.Adam(epsilon=0.0 if BROKEN else 1e-7)
optimizer.build([weights])


@tf.function
def train(x):
    with tf.GradientTape() as tape:
        loss = tf.reduce_mean(x @ weights.value)
    optimizer.apply(tape.gradient(loss, [weights.value]), [weights])  # blame
    return loss


for step in range(4):
    train(tf.one_hot([step], 6))
