"""Measures a running pipeline: its latency under steady writes, and its cost when idle. Linux only."""

import json
import os
import time
from bisect import bisect_left
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from itertools import accumulate
from pathlib import Path
from tempfile import TemporaryDirectory
from threading import Event

import pyarrow.compute as pc
import pyarrow.parquet as pq
from deltalake import DeltaTable
from pymongo import MongoClient

from harness.modes import bring_up
from harness.process import Process
from harness.resources import MIB, peak_memory
from harness.runner import Tailwater

from . import totals
from .dataset import DATABASE, Server, pipeline, say
from .workloads import Workload, Writer

CHANGES_PER_SECOND = 5000
_BULK_SIZE = 250
_INTERVAL = "250ms"
_SETTLE_SECONDS = 10


def latency(workload: Workload, root: Path, seconds: float) -> dict[str, float]:
    """From sending a change to the Delta commit that holds it.

    Changes land in order, so a bulk is readable once a commit shows a document that a later bulk
    inserted. That overstates each latency by about one bulk, 50 ms.
    """
    with _running(workload, root, _INTERVAL) as (writer, runner, process), ThreadPoolExecutor(1) as watcher:
        _put_off_page_writes(writer.database.client)
        say(f"latency: writing for {seconds:g} s")
        table = runner.folder / "lake" / "orders"
        done = Event()
        watched = watcher.submit(_watch_commits, table, DeltaTable(table).version(), done)
        bulks = []
        try:
            started = time.monotonic()
            for index in range(round(seconds * CHANGES_PER_SECOND / _BULK_SIZE)):
                time.sleep(max(0, started + index * _BULK_SIZE / CHANGES_PER_SECOND - time.monotonic()))
                sent_at = time.monotonic()
                writer.change(_BULK_SIZE)
                bulks.append((sent_at, writer.next_number))
            rate = len(bulks) * _BULK_SIZE / (time.monotonic() - started)
            writer.change(_BULK_SIZE)
            time.sleep(_SETTLE_SECONDS)
        finally:
            done.set()
        commits = watched.result()
        highest = list(accumulate((_highest_number(table, version) for version in commits), max))
        seen_at = list(commits.values())
        waits = sorted(seen_at[bisect_left(highest, number)] - sent_at for sent_at, number in bulks)
        return {
            "changes_per_second": rate,
            "median_seconds": waits[len(waits) // 2],
            "p99_seconds": waits[len(waits) * 99 // 100],
            "worst_seconds": waits[-1],
            "peak_mib": peak_memory(process) / MIB,
        }


def idle(workload: Workload, root: Path, seconds: float) -> dict[str, float]:
    with _running(workload, root) as (_, runner, process):
        say(f"idle: watching for {seconds:g} s")
        time.sleep(_SETTLE_SECONDS)
        commits = set(runner.folder.glob("lake/*/_delta_log/*.json"))
        cpu_before, started = _cpu_seconds(process), time.monotonic()
        time.sleep(seconds)
        return {
            "cpu_percent": 100 * (_cpu_seconds(process) - cpu_before) / (time.monotonic() - started),
            "table_commits": len(set(runner.folder.glob("lake/*/_delta_log/*.json")) - commits),
            "peak_mib": peak_memory(process) / MIB,
        }


@contextmanager
def _running(
    workload: Workload, root: Path, interval: str | None = None
) -> Iterator[tuple[Writer, Tailwater, Process]]:
    """A seeded workload with `run` active and current. Afterwards the tables must equal MongoDB."""
    with (
        TemporaryDirectory(dir=root) as folder,
        Server(Path(folder, "mongodb")) as server,
        pipeline(Path(folder, "tailwater"), server, interval) as runner,
    ):
        say(f"{workload.name}: seeding {workload.documents:,} documents")
        database = server.client[DATABASE]
        writer = Writer(workload, database)
        writer.seed()
        runner.command("run", "--once", timeout=7200)
        server.client.admin.command("fsync")
        process = bring_up(runner, running=True)
        assert process
        yield writer, runner, process
        process.assert_alive()
        totals.check("the exit status", process.stop(), 0)
        runner.once()
        expected = {name: totals.of_collection(database[name]) for name in workload.tables}
        totals.check_lake(runner.folder / "lake", expected)


def _put_off_page_writes(client: MongoClient) -> None:
    """Keeps changed pages in MongoDB's cache while they fit. Its journal is still synced for every write.

    Each random update changes another page. Writing those out takes both cores of a small host,
    and MongoDB then cannot take the changes at their rate, with or without Tailwater.
    """
    eviction = "eviction_target=90,eviction_dirty_target=70,eviction_dirty_trigger=80"
    client.admin.command("setParameter", 1, wiredTigerEngineRuntimeConfig=eviction)
    client.admin.command("setParameter", 1, syncdelay=3600.0)
    # The checkpoint that was already scheduled would fall into the run.
    client.admin.command("fsync")


def _watch_commits(table: Path, version: int, done: Event) -> dict[int, float]:
    """When each later version of the table appeared."""
    seen = {}
    while True:
        ending = done.wait(0.005)
        while (table / "_delta_log" / f"{version + 1:020}.json").exists():
            version += 1
            seen[version] = time.monotonic()
        if ending:
            return seen


def _highest_number(table: Path, version: int) -> int:
    """In the files that a commit adds. A file that it only marks rows in is removed and added again."""
    lines = (table / "_delta_log" / f"{version:020}.json").read_text().splitlines()
    actions = [json.loads(line) for line in lines]
    added, removed = (
        {action[kind]["path"] for action in actions if kind in action} for kind in ("add", "remove")
    )
    numbers = (pq.read_table(table / path, columns=["number"])["number"] for path in added - removed)
    return max((pc.max(column).as_py() for column in numbers), default=0)


def _cpu_seconds(process: Process) -> float:
    fields = Path(f"/proc/{process.pid}/stat").read_text().rpartition(")")[2].split()
    user, system = fields[11:13]
    return (int(user) + int(system)) / os.sysconf("SC_CLK_TCK")
