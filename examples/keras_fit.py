"""A Keras model, traced by a callback."""

import keras
import numpy as np

from tensorblame.integrations.keras import TensorblameCallback

x = 3 * np.random.default_rng(0).normal(size=(640, 1))
model = keras.Sequential([keras.layers.Dense(32, "tanh"), keras.layers.Dense(1)])
# Ops that XLA compiles cannot be observed, and Keras would use it on a GPU.
model.compile(keras.optimizers.Adam(1e-2), "mse", jit_compile=False)
model.fit(x, np.sin(x), batch_size=64, epochs=2, callbacks=[TensorblameCallback(run="sine-keras")])
