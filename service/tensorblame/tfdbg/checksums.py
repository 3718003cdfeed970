"""The checksums of a TFRecord file: CRC-32C, rotated and offset."""

import google_crc32c
import numpy as np

from tensorblame.columns.codec import Ints

_OFFSET = 0xA282EAD8
# A message, followed by its CRC xor this, has a CRC of zero, as the empty message does.
_RESET = 0x9BE09BAB


def checksum(data: bytes) -> bytes:
    crc: int = google_crc32c.value(data)
    return (((crc >> 15 | crc << 17) + _OFFSET) & 0xFFFFFFFF).to_bytes(4, "little")


def all_hold(buffer: bytes, places: Ints) -> bool:
    """True if the checksum at each place is that of the bytes since the one before.

    It takes one pass, and no call to a record. Each checksum is replaced by the word that undoes
    the CRC so far, so the whole comes to zero just if every part is sound.
    """
    copy = np.frombuffer(buffer, np.uint8, places[-1] + 4).copy()
    word_at = np.ndarray(len(copy) - 3, "<u4", copy, strides=(1,))
    rotated = word_at[places] - np.uint32(_OFFSET)
    word_at[places] = (rotated << 15 | rotated >> 17) ^ np.uint32(_RESET)
    return not google_crc32c.value(copy)
