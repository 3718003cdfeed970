"""Learns to finish the words of Python's own manual, a letter at a time."""

from pydoc_data.topics import topics

import keras
import numpy as np
import tensorflow as tf

LETTERS, BATCH = 8, 32

words = [word for word in topics["calls"].encode("ascii", "ignore").split() if len(word) > 1]
words = words[: 20 * BATCH] + [b"a"] * BATCH  # The last batch has nothing to predict.
tokens = np.array([list(word[: LETTERS + 1].ljust(LETTERS + 1, b"\0")) for word in words])

keras.utils.set_random_seed(0)
model = keras.Sequential(
    [
        keras.layers.Embedding(128, 32),
        keras.layers.Conv1D(64, 3, padding="causal", activation="relu"),
        keras.layers.Dense(128),
    ]
)
optimizer = keras.optimizers.Adam(1e-2)


@tf.function
def train_step(batch: tf.Tensor) -> tf.Tensor:
    letters, targets = batch[:, :-1], batch[:, 1:]
    with tf.GradientTape() as tape:
        errors = tf.nn.sparse_softmax_cross_entropy_with_logits(targets, model(letters))
        is_letter = tf.cast(targets != 0, tf.float32)
        total = tf.reduce_sum(errors * is_letter)
        loss = total / tf.reduce_sum(is_letter)
    optimizer.apply(tape.gradient(loss, model.trainable_weights), model.trainable_weights)
    return loss


for step, batch in enumerate(np.split(tokens, len(tokens) // BATCH)):
    loss = train_step(batch)
    if step % 5 == 0:
        print(f"step {step:2}  loss {loss:.3f}")
