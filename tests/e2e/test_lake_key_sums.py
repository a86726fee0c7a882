"""A data file whose key was altered, and that still reads, misleads no merge."""

import random
import shutil

import pyarrow.parquet as pq
import pytest

from harness.delta import DeltaOnDisk
from harness.iceberg import IcebergOnDisk
from harness.model import assert_equal


def alter_one_value(file, column):
    """Changes one byte within the column, so that the file reads, with another value there."""
    good, values = file.read_bytes(), pq.read_table(file)[column]
    group = pq.read_metadata(file).row_group(0)
    (chunk,) = (group.column(n) for n in range(group.num_columns) if group.column(n).path_in_schema == column)
    start = chunk.dictionary_page_offset or chunk.data_page_offset
    places = (
        good.find(value[-6:].encode(), start, start + chunk.total_compressed_size)
        for value in values.to_pylist()
    )
    place = next(place for place in places if place > 0)
    file.write_bytes(good[:place] + (b"e" if good[place] == ord("f") else b"f") + good[place + 1 :])
    assert pq.read_table(file)[column] != values


@pytest.fixture(params=[DeltaOnDisk, IcebergOnDisk])
def lake(request, tmp_path):
    return request.param(tmp_path / "lake")


@pytest.fixture
def data_file(db, lake, tailwater):
    rng = random.Random(1)
    db.orders.insert_many({"_id": rng.randbytes(12).hex(), "revision": 0} for _ in range(200))
    tailwater.configure(lake).once()
    (file,) = (lake.path / "orders").rglob("part-*.parquet")
    return file


def test_an_altered_key_is_not_indexed_and_the_good_file_mends_the_table(db, lake, tailwater, data_file):
    good = data_file.read_bytes()
    alter_one_value(data_file, "_skippr_key")
    shutil.rmtree(tailwater.state_dir / "index")
    db.orders.update_many({}, {"$inc": {"revision": 1}})

    said = tailwater.once(expect=1, give_up_after="3s").stderr

    assert f"{data_file.name} has keys or order tokens that fail their checksum" in said
    data_file.write_bytes(good)
    tailwater.once()
    assert_equal(db.orders, lake)


def test_resync_gives_up_a_file_with_an_altered_key(db, lake, tailwater, data_file):
    alter_one_value(data_file, "_skippr_key")
    shutil.rmtree(tailwater.state_dir / "index")

    tailwater.command("resync", db.orders.full_name)

    assert_equal(db.orders, lake)
    tailwater.command("verify")


@pytest.mark.parametrize("deletes", ["hard", "soft"])
def test_verify_names_an_altered_key_with_what_a_resync_would_lose(db, delta, tailwater, deletes):
    rng = random.Random(1)
    db.orders.insert_many({"_id": rng.randbytes(12).hex()} for _ in range(200))
    tailwater.configure(delta, tables={db.orders.full_name: {"deletes": deletes}}).once()
    (file,) = (delta.path / "orders").glob("part-*.parquet")
    alter_one_value(file, "_skippr_key")

    result = tailwater.command("verify", expect=1)

    said = result.stdout + result.stderr
    assert file.name in said
    assert f"tailwater resync {db.orders.full_name}" in said
    assert ("marked as deleted" in said) == (deletes == "soft")
