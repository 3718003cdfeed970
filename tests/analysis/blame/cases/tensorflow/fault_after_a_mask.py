"""A causal mask in every step, and a batch with nothing to count in one.

verdict=found phase=forward step=2 cause=zero_by_zero twin=harmless
"""

import sys

import tensorflow as tf

BROKEN = "healthy" not in sys.argv
tf.random.set_seed(1)

weights = tf.Variable(tf.random.normal((6, 6)))


@tf.function
def train(x, counted):
    with tf.GradientTape() as tape:
        tokens = x @ weights
        visible = tf.range(5)[:, None] >= tf.range(5)
        scores = tf.where(visible, tokens @ tf.transpose(tokens), float("-inf"))
        errors = tf.reduce_sum(tf.nn.softmax(scores) @ tokens, -1)
        total = tf.reduce_sum(errors * counted)
        loss = total / tf.reduce_sum(counted)  # blame
    weights.assign_sub(0.01 * tape.gradient(loss, weights))
    return loss


for step in range(4):
    train(tf.random.normal((5, 6)), tf.zeros(5) if BROKEN and step == 2 else tf.ones(5))
