"""Trains a small Keras transformer under tfdbg, to make a dump that the benchmarks read."""

import argparse

import keras
import numpy as np
import tensorflow as tf

VOCABULARY, LENGTH, WIDTH, BATCH = 256, 16, 32, 8
PADDING = 0


def transformer(layers: int) -> keras.Model:
    tokens = keras.Input((LENGTH,), dtype="int32")
    x = keras.layers.Embedding(VOCABULARY, WIDTH)(tokens)
    for _ in range(layers):
        attended = keras.layers.MultiHeadAttention(4, WIDTH // 4)(x, x, use_causal_mask=True)
        x = keras.layers.LayerNormalization()(x + attended)
        hidden = keras.layers.Dense(4 * WIDTH, activation="gelu")(x)
        x = keras.layers.LayerNormalization()(x + keras.layers.Dense(WIDTH)(hidden))
    return keras.Model(tokens, keras.layers.Dense(VOCABULARY)(x))


def loss_without_padding(labels, logits):
    losses = keras.losses.sparse_categorical_crossentropy(labels, logits, from_logits=True)
    counted = tf.cast(labels != PADDING, tf.float32)
    return tf.reduce_sum(losses * counted) / tf.reduce_sum(counted)


def main(folder: str, steps: int, layers: int, empty_batch: int | None) -> None:
    keras.utils.set_random_seed(0)
    text = np.random.default_rng(0).integers(VOCABULARY, size=(steps * BATCH, LENGTH + 1))
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    if empty_batch is not None:
        text[empty_batch * BATCH :][:BATCH], loss = PADDING, loss_without_padding
    tf.debugging.experimental.enable_dump_debug_info(folder, "FULL_HEALTH", circular_buffer_size=-1)
    model = transformer(layers)
    model.compile("adam", loss)
    model.fit(text[:, :-1], text[:, 1:], batch_size=BATCH, shuffle=False, verbose=0)
    tf.debugging.experimental.disable_dump_debug_info()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder")
    parser.add_argument("--steps", type=int, required=True)
    parser.add_argument("--layers", type=int, default=2)
    parser.add_argument(
        "--empty-batch", type=int, help="a step of padding alone, whose loss is 0/0"
    )
    main(**vars(parser.parse_args()))
