"""Spends a fuzzer's bytes on well-formed things, so that they get past a parser's first check."""

import io
import math

from google.protobuf.descriptor import FieldDescriptor as Field

# Few enough that one event often names what another defined.
WORDS = ("", "a", "b", "a:1", "^a", "__copy_a", "gradients/a", "a\0", "é/b.py", "x" * 5000)
FLOATS = (0.0, 1.0, -1.0, 7.0, 1.7e9, 1e300, -1e300, 5e-324, math.inf, -math.inf, math.nan)
_BITS = {
    Field.CPPTYPE_INT32: (32, True),
    Field.CPPTYPE_INT64: (64, True),
    Field.CPPTYPE_UINT32: (32, False),
    Field.CPPTYPE_UINT64: (64, False),
}


class Choices:
    """Once the bytes run out, every choice is the first or the least."""

    def __init__(self, data):
        self._data = io.BytesIO(data)

    def below(self, bound):
        return int.from_bytes(self._data.read(((bound - 1).bit_length() + 7) // 8)) % bound

    def one_in(self, odds):
        return self.below(odds) == odds - 1

    def pick(self, options):
        return options[self.below(len(options))]

    def several(self, make, most):
        return [make() for _ in range(self.below(most + 1))]

    def raw(self, most=16):
        return self._data.read(self.below(most + 1))

    def integer(self, bits=64, signed=True):
        """Mostly small, and otherwise next to a power of two."""
        if not self.one_in(8):
            return self.below(self.pick((3, 3, 26)))
        number = self.pick((1, -1)) * 2 ** self.below(bits) + self.below(3) - 1
        least = -(2 ** (bits - 1)) if signed else 0
        return (number - least) % 2**bits + least

    def spoiled(self, data):
        """With some bytes replaced, added or cut."""
        at = self.below(len(data) + 1)
        return data[:at] + self.raw(4) + data[at + self.pick((0, 1, 4, len(data))) :]

    def message(self, kind, **makers):
        """Any message of that kind. `makers` give the values of fields, by name, at any depth."""
        message = kind()
        self.fill(message, **makers)
        return message

    def fill(self, message, **makers):
        message.SetInParent()
        for field in message.DESCRIPTOR.fields:
            if self.below(4 if field.containing_oneof is None else 2):
                self.set(message, field, **makers)

    def set(self, message, field, **makers):
        place, kind = getattr(message, field.name), field.message_type
        make = makers.get(field.name)
        if kind and kind.GetOptions().map_entry:
            key, value = kind.fields
            for name in self.several(lambda: self._scalar(key), 2):
                if value.message_type:
                    self.fill(place[name], **makers)
                else:
                    place[name] = self._scalar(value)
        elif field.is_repeated and kind and not make:
            self.several(lambda: self.fill(place.add(), **makers), 3)
        elif field.is_repeated:
            place.extend(self.several(make or (lambda: self._scalar(field)), 3))
        elif kind and make:
            place.CopyFrom(make())
        elif kind:
            self.fill(place, **makers)
        else:
            setattr(message, field.name, make() if make else self._scalar(field))

    def _scalar(self, field):
        if field.cpp_type in _BITS:
            return self.integer(*_BITS[field.cpp_type])
        match field.type:
            case Field.TYPE_STRING:
                return self.pick(WORDS if self.one_in(4) else WORDS[1:3])
            case Field.TYPE_BYTES:
                return self.raw()
            case Field.TYPE_BOOL:
                return self.one_in(2)
            case Field.TYPE_ENUM:
                known = self.pick(field.enum_type.values).number
                return self.integer(32) if self.one_in(8) else known
        return self.pick(FLOATS)
