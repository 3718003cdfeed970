"""Damage is reported with its place, and all that is sound is kept."""

import pytest

from tensorblame.tfdbg.v2.file_set import KINDS
from tests.support import dumps, records

IN_LENGTH, IN_DATA = 1, 15


def harm(path, record, byte):
    content = path.read_bytes()
    offset = records.offsets(content)[record]
    path.write_bytes(records.flipped(content, offset + byte))
    return offset


@pytest.fixture
def all_traces(imported, shared_client):
    return dumps.summary(shared_client, imported("FULL_HEALTH")).traces


@pytest.mark.parametrize("byte", [IN_LENGTH, IN_DATA])
@pytest.mark.parametrize("kind", KINDS)
def test_a_bad_checksum(kind, byte, dump, all_traces, shared_server, shared_client, run):
    path = dumps.file_of(dump, kind)
    offset = harm(path, 0 if kind == "metadata" else 1, byte)
    for _ in range(2):
        (damage,) = dumps.import_dump(dump, shared_server, run).damage
        assert damage.startswith(f"{path}, byte {offset:,}: ")
        assert "checksum" in damage

    summary = dumps.summary(shared_client, run)
    assert summary.traces == all_traces - (kind in ("execution", "graph_execution_traces"))
    assert damage in summary.gaps
    assert damage in shared_client.sources(run=run).notes


@pytest.mark.parametrize("byte", [IN_LENGTH, IN_DATA])
def test_a_lost_source_file_shifts_no_other(byte, dump, whole, shared_server, shared_client, run):
    harm(dumps.file_of(dump, "source_files"), 0, byte)
    dumps.import_dump(dump, shared_server, run)
    found = dumps.answers(shared_client, run)
    assert found["ops"] == whole["ops"]
    assert found["sources"] == [f for f in whole["sources"] if "make_dumps" not in f.path]


@pytest.mark.parametrize("kind", KINDS)
def test_a_missing_file_that_turns_up_later(kind, dump, whole, shared_server, shared_client, run):
    path = dumps.file_of(dump, kind)
    away = path.rename(dump.parent / "away")
    first = dumps.import_dump(dump, shared_server, run)
    assert first.damage == [f"{path.name} is missing from the dump."]
    assert first.traces > 0

    away.rename(path)
    assert dumps.import_dump(dump, shared_server, run).damage == []
    assert dumps.answers(shared_client, run) == whole


@pytest.mark.parametrize("kind", KINDS[1:])
def test_a_sound_record_that_is_no_event(kind, dump, whole, shared_server, shared_client, run):
    with dumps.file_of(dump, kind).open("ab") as file:
        file.write(records.framed(b"\xff\xff"))
    (damage,) = dumps.import_dump(dump, shared_server, run).damage
    assert "not a debug event" in damage
    assert dumps.answers(shared_client, run) == whole


def test_much_damage_is_summed_up(dump, all_traces, shared_server, run):
    for record in range(50):
        harm(dumps.file_of(dump, "graph_execution_traces"), record, IN_DATA)
    report = dumps.import_dump(dump, shared_server, run)
    assert len(report.damage) == 21
    assert report.damage[-1].endswith("has more damaged records.")
    assert report.traces == all_traces - 50


def test_a_file_that_is_shorter_than_what_was_imported(dump, shared_server, run):
    dumps.import_dump(dump, shared_server, run)
    dumps.file_of(dump, "execution").write_bytes(b"")
    report = dumps.import_dump(dump, shared_server, run)
    assert report.traces == 0
    (damage,) = report.damage
    assert "execution is shorter than when it was imported" in damage
