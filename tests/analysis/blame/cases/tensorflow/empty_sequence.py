"""One row is all padding. It is left out of the loss, and poisons the gradients.

verdict=found phase=forward step=2 cause=masked_row twin=harmless
"""

import sys

import tensorflow as tf

BROKEN = "healthy" not in sys.argv
tf.random.set_seed(1)

weights = tf.Variable(tf.random.normal((6, 6)))


@tf.function
def train(x, lengths):
    with tf.GradientTape() as tape:
        scores = tf.where(tf.sequence_mask(lengths, 6), x @ weights, float("-inf"))  # mask
        attention = tf.nn.softmax(scores)  # blame
        loss = tf.reduce_mean((attention @ weights)[:2])
    weights.assign_sub(0.01 * tape.gradient(loss, weights))
    return loss


for step in range(4):
    train(tf.random.normal((3, 6)), tf.constant([6, 2, 0 if BROKEN and step == 2 else 1]))
