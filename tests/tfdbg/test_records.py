import tempfile
from pathlib import Path

from hypothesis import given, settings
from hypothesis import strategies as st

from tensorblame.tfdbg.records import RecordFile
from tests.support.records import flipped, framed, offsets

quick = settings(derandomize=True, database=None, deadline=None, max_examples=150)
record_lists = st.lists(st.binary(max_size=40), min_size=1, max_size=8)
chunk_sizes = st.integers(1, 200)


def read(content, about, ends=()):
    """The records and the damage, from a file that is seen to end at each of `ends` first."""
    with tempfile.NamedTemporaryFile() as temporary:
        path = Path(temporary.name)
        path.write_bytes(content)
        file, found, damage = RecordFile(path), [], []
        for end in (*ends, len(content)):
            while chunk := file.read(end, about):
                found += chunk.records
                damage += chunk.damage
    return found, damage


@quick
@given(record_lists, chunk_sizes, st.data())
def test_a_growing_file_gives_each_record_once(records, about, data):
    content = b"".join(map(framed, records))
    ends = sorted(data.draw(st.lists(st.integers(0, len(content)), max_size=4)))
    assert read(content, about, ends) == (records, [])


@quick
@given(record_lists, chunk_sizes, st.data())
def test_a_wrong_byte_costs_its_own_record_alone(records, about, data):
    content = b"".join(map(framed, records))
    at = data.draw(st.integers(0, len(content) - 1))
    hit = sum(start <= at for start in offsets(content)) - 1
    found, damage = read(flipped(content, at), about)
    assert found == records[:hit] + records[hit + 1 :]
    assert [(each.offset, each.is_one_record) for each in damage] == [(offsets(content)[hit], True)]


@quick
@given(st.binary(min_size=1, max_size=300), chunk_sizes)
def test_reading_resumes_after_junk(junk, about):
    found, damage = read(framed(b"before") + junk + framed(b"after"), about)
    assert found == [b"before", b"after"]
    assert [each.offset for each in damage] == [len(framed(b"before"))]


def test_a_tail_of_zeros_from_a_crash_is_one_finding():
    found, damage = read(framed(b"kept") + bytes(3_000_000), about=4096)
    assert found == [b"kept"]
    assert [str(each).split(": ")[-1] for each in damage] == [
        "a record's length fails its checksum, so 3,000,000 bytes were skipped."
    ]


def test_records_of_over_64_kib_among_small_ones():
    records = [b"small", bytes(65_535), b"between", bytes(65_536), b"x" * 200_000, b""]
    for about in (1, 70_000, 1 << 20):
        assert read(b"".join(map(framed, records)), about) == (records, [])
