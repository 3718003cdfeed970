"""Writes and cuts TFRecord files, independently of our reader."""

import struct

import google_crc32c


def checksum(data):
    crc = google_crc32c.value(data)
    return struct.pack("<I", (crc // 2**15 + crc % 2**15 * 2**17 + 0xA282EAD8) % 2**32)


def framed(data):
    length = struct.pack("<Q", len(data))
    return length + checksum(length) + data + checksum(data)


def offsets(content):
    """Where each record starts, and then where the last one ends."""
    found = [0]
    while found[-1] < len(content):
        found.append(found[-1] + 16 + struct.unpack_from("<Q", content, found[-1])[0])
    return found


def flipped(content, at):
    return content[:at] + bytes([content[at] ^ 0xFF]) + content[at + 1 :]
