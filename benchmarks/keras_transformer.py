"""Trains a small Keras transformer under tfdbg, to make the dump that the benchmarks read.

Usage: python keras_transformer.py FOLDER STEPS
"""

import sys

import keras
import numpy as np
import tensorflow as tf

VOCABULARY, LENGTH, WIDTH, LAYERS, BATCH = 256, 16, 32, 2, 8


def transformer() -> keras.Model:
    tokens = keras.Input((LENGTH,), dtype="int32")
    x = keras.layers.Embedding(VOCABULARY, WIDTH)(tokens)
    for _ in range(LAYERS):
        attended = keras.layers.MultiHeadAttention(4, WIDTH // 4)(x, x, use_causal_mask=True)
        x = keras.layers.LayerNormalization()(x + attended)
        hidden = keras.layers.Dense(4 * WIDTH, activation="gelu")(x)
        x = keras.layers.LayerNormalization()(x + keras.layers.Dense(WIDTH)(hidden))
    return keras.Model(tokens, keras.layers.Dense(VOCABULARY)(x))


def main(folder: str, steps: int) -> None:
    keras.utils.set_random_seed(0)
    text = np.random.default_rng(0).integers(VOCABULARY, size=(steps * BATCH, LENGTH + 1))
    tf.debugging.experimental.enable_dump_debug_info(folder, "FULL_HEALTH", circular_buffer_size=-1)
    model = transformer()
    model.compile("adam", keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    model.fit(text[:, :-1], text[:, 1:], batch_size=BATCH, verbose=0)
    tf.debugging.experimental.disable_dump_debug_info()


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]))
