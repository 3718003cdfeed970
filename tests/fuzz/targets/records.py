"""The TFRecord reader returns only sound records, in order, and loses none in silence."""

import struct
import tempfile
from pathlib import Path

from tensorblame.tfdbg.records import RecordFile
from tests.support.records import checksum, framed


def check(choose):
    parts = choose.several(lambda: part(choose), 40)
    content = b"".join(parts)
    with tempfile.NamedTemporaryFile() as file:
        file.write(content)
        file.flush()
        reader, found, damage = RecordFile(Path(file.name)), [], []
        # It is read as it would be while it grew.
        for end in [*sorted(choose.several(lambda: choose.below(len(content) + 1), 3)), None]:
            about = choose.pick((1 << 16, 1, 13, 40, 200))
            while chunk := reader.read(len(content) if end is None else end, about):
                assert chunk.offset < reader.offset <= len(content)
                found += [(chunk.offset_of(at), data) for at, data in enumerate(chunk.records)]
                damage += chunk.damage

    position = 0
    for offset, data in found:
        assert offset == position or (offset > position and damage)
        assert content.startswith(framed(data), offset)
        position = offset + len(framed(data))
    assert position == reader.offset or damage
    if all(each == framed(each[12:-4]) for each in parts):
        assert ([framed(data) for _, data in found], damage) == (parts, [])


def part(choose):
    data = choose.raw(30) * choose.pick((1, 1, 1, 3000))
    match choose.below(12):
        case 8:
            return choose.spoiled(framed(data))
        case 9:
            length = struct.pack("<Q", choose.integer(signed=False))
            return length + checksum(length) + data
        case 10:
            return choose.spoiled(framed(framed(data)))
        case 11:
            return data
    return framed(data)
