"""What a merge into a lake reads and writes follows its batch, and its key index changes no row."""

import json
import random
import re
import shutil
import time

import pyarrow.parquet as pq
import pytest

from harness.crash import crash
from harness.delta_log import actions, commits
from harness.model import assert_equal
from harness.modes import bring_up
from harness.process import wait_until


def update_some(collection, rng, documents, count=100):
    """In one transaction, so that they reach Tailwater together however busy the machine is."""
    keys = rng.sample(range(documents), count)
    with collection.database.client.start_session() as session, session.start_transaction():
        collection.update_many({"_id": {"$in": keys}}, {"$inc": {"revision": 1}}, session=session)


def test_a_steady_commit_on_s3_takes_at_most_ten_requests_and_reads_no_data_file(db, delta_s3, tailwater):
    documents, rounds, rng = 40_000, 30, random.Random(1)
    db.orders.insert_many(
        {"_id": n, "revision": 0, "note": rng.randbytes(40).hex()} for n in range(documents)
    )
    tailwater.configure(delta_s3, destinations={delta_s3.name: {"interval": "500ms"}})
    bring_up(tailwater, running=True)
    first_files = tuple(name for name in delta_s3.files("orders") if name.startswith("part-"))
    seen = delta_s3.proxy.request_lines

    def merges(lines):
        return sum(bool(re.match(r"PUT \S+/orders/_delta_log/\d+\.json", line)) for line in lines)

    def commit():
        before = merges(seen)
        update_some(db.orders, rng, documents)
        wait_until(lambda: merges(seen) > before, "a commit")

    commit()
    commit()
    seen.clear()
    started = time.monotonic()
    for _ in range(rounds):
        commit()
    lines, intervals = seen.copy(), (time.monotonic() - started) / 0.5

    of_registry = [line for line in lines if "/_skippr_tables/" in line]
    writes = sum(line.startswith("PUT") and line.endswith(".json") for line in of_registry)
    assert merges(lines) <= rounds * 1.25, "only compactions may add to the rounds' commits"
    assert len(lines) - len(of_registry) <= 8 * merges(lines)
    assert len(of_registry) <= 5 * (writes + 1)
    assert writes <= intervals / 5 + 2
    assert [line for line in lines if line.startswith("GET") and line.endswith(first_files)] == []
    tailwater.command("verify")
    assert_equal(db.orders, delta_s3)


def test_one_busy_table_rewrites_only_its_own_file_of_the_registry(db, delta, tailwater):
    for number in range(30):
        db[f"idle_{number}"].insert_one({"_id": 1})
    db.orders.insert_one({"_id": 0})
    bring_up(tailwater.configure(delta), running=True)

    def insert(key):
        before = delta.catalog_entry("orders")["synced_through"]
        db.orders.insert_one({"_id": key})
        wait_until(lambda: delta.catalog_entry("orders")["synced_through"] > before, "a fresher row")

    insert(1)
    insert(2)
    since = commits(delta, "_skippr_tables")[-1] + 1
    insert(3)

    added = actions(delta, "_skippr_tables", "add", since)
    assert max(json.loads(add["stats"])["numRecords"] for add in added) <= 5
    assert len(delta.rows("_skippr_tables")) == 31


def files_named(file_actions):
    vectors = (action.get("deletionVector") for action in file_actions)
    return {action["path"] for action in file_actions} | {
        vector["pathOrInlineDv"] for vector in vectors if vector
    }


def test_a_checkpoint_names_every_removed_file_with_one_action_for_each(db, delta, tailwater):
    tailwater.configure(delta)
    for first in (0, 100, 200):
        db.orders.insert_many({"_id": n, "revision": 0} for n in range(first, first + 100))
        tailwater.once()
    # The last round replaces all rows of an earlier round's file.
    for offset in (1, 2, 3, 3):
        db.orders.update_many({"_id": {"$mod": [100, offset]}}, {"$inc": {"revision": 1}})
        tailwater.once()
    removed = actions(delta, "orders", "remove")

    # A column is widened after a checkpoint.
    db.orders.insert_one({"_id": 300, "revision": 0.5})
    tailwater.once()

    (checkpoint,) = (delta.path / "orders" / "_delta_log").glob("*.checkpoint.parquet")
    rows = pq.read_table(checkpoint).to_pylist()
    adds, removes = ([row[kind] for row in rows if row[kind]] for kind in ("add", "remove"))
    assert files_named(removed) <= files_named(adds + removes)
    assert len(removes) == len(files_named(removed) - files_named(adds)) == 3
    assert len(removed) == 10
    assert_equal(db.orders, delta)


def remove(index, _):
    shutil.rmtree(index)


def make_stale(index, earlier):
    shutil.rmtree(index)
    shutil.copytree(earlier, index)


def garble(index, _):
    for path in index.glob("*/*/*"):
        contents = bytearray(path.read_bytes())
        contents[20::500] = bytes(byte ^ 1 for byte in contents[20::500])
        path.write_bytes(contents)


def cut_short(index, _):
    for path in index.glob("*/*/*"):
        path.write_bytes(path.read_bytes()[:-30])


def block(index, _):
    shutil.rmtree(index)
    index.write_text("no folder can be made here")


@pytest.mark.parametrize("harm", [remove, make_stale, garble, cut_short, block])
def test_an_index_that_was_harmed_after_a_crash_changes_no_row(db, delta, tailwater, tmp_path, harm):
    documents, rng = 3000, random.Random(2)
    db.orders.insert_many({"_id": n, "revision": 0} for n in range(documents))
    tailwater.configure(delta).once()
    index = tailwater.state_dir / "index"
    earlier = shutil.copytree(index, tmp_path / "earlier")
    assert list(index.glob("lake/orders/*"))
    update_some(db.orders, rng, documents, 1000)
    crash(tailwater, "main_merge.after")

    harm(index, earlier)
    for _ in range(2):
        update_some(db.orders, rng, documents, 1000)
        db.orders.delete_one({})
        tailwater.once()
        assert_equal(db.orders, delta)


def test_the_index_of_a_table_goes_when_its_collection_is_no_longer_selected(db, delta, tailwater):
    for name in ("orders", "users"):
        db[name].insert_one({"_id": 1})
    tailwater.configure(delta).once()

    tailwater.configure(delta, source={"exclude": ["*.users"]}).once()

    assert [path.name for path in (tailwater.state_dir / "index" / "lake").iterdir()] == ["orders"]


def test_an_upload_that_vanishes_from_s3_before_its_merge_is_built_again(db, delta_s3, tailwater):
    db.orders.insert_one({"_id": 1})
    tailwater.configure(delta_s3).once()
    merged = set(delta_s3.files("orders"))
    process = bring_up(tailwater, running=True)
    # The merge waits in its inspection.
    delta_s3.proxy.hold(rb"HEAD \S+/orders/_delta_log/")
    db.orders.insert_one({"_id": 2})
    wait_until(lambda: delta_s3.proxy.holding, "the merge to begin")
    (upload,) = set(delta_s3.files("orders")) - merged
    delta_s3.s3.client.delete_object(Bucket=delta_s3.bucket, Key=f"lake/orders/{upload}")
    time.sleep(1)

    delta_s3.up()

    wait_until(lambda: delta_s3.column("orders", "_id") == [1, 2], "the batch to be merged")
    assert "its batch is built again" in process.output
