"""A batch is all padding. Keras reports the loss through a metric's variable.

verdict=found phase=forward step=2 cause=zero_by_zero twin=healthy
"""

import sys

import keras
import numpy as np
import tensorflow as tf

BROKEN = "healthy" not in sys.argv
keras.utils.set_random_seed(1)


def loss(targets, outputs):
    counted = tf.cast(targets != 0, tf.float32)
    total = tf.reduce_sum(tf.square(targets - outputs) * counted)
    return total / tf.reduce_sum(counted)  # blame


targets = np.ones((8, 1), np.float32)
targets[4:6] = 0 if BROKEN else 1
model = keras.Sequential([keras.Input((3,)), keras.layers.Dense(1)])
model.compile("sgd", loss, jit_compile=False)
model.fit(np.ones((8, 3), np.float32), targets, batch_size=2, shuffle=False, verbose=0)
