"""The documents and changes that are measured. The same workload always writes the same data.

Every shape has `number`, which counts documents in the order of their insertion, and `revision`,
which each update sets to a value of its own. A lost or stale change therefore moves a column's sum.
"""

import hashlib
import random
from array import array
from collections import Counter, defaultdict
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, replace
from datetime import UTC, datetime, timedelta
from functools import cache
from typing import Any, Self

from bson import Binary, Decimal128, Int64, ObjectId, encode
from bson.raw_bson import RawBSONDocument
from pymongo import DeleteOne, InsertOne, UpdateOne
from pymongo.database import Database

Document = dict[str, Any]

_EPOCH = datetime(2024, 1, 1, tzinfo=UTC)
_STATUSES = ("new", "paid", "packed", "shipped", "delivered", "returned")
_TAGS = ("gift", "express", "repeat", "business", "discount", "mobile", "fragile", "pickup")
_CITIES = ("Lisbon", "Rotterdam", "Hamburg", "Gothenburg", "Marseille", "Antwerp", "Gdansk", "Trieste")
_BULK_SIZE = 1000
# Making ten million bodies would take longer than all that is measured on them.
_DISTINCT_BODIES = 1_000_000


def object_id(number: int) -> ObjectId:
    """Ascending, as a client makes them: a hundred a second."""
    return ObjectId((1_700_000_000 + number // 100).to_bytes(4) + b"\x5e\x1f\x0c\x9a" + number.to_bytes(4))


def uuid(number: int) -> Binary:
    return Binary(hashlib.blake2b(number.to_bytes(8), digest_size=16).digest(), subtype=4)


@cache
def _amount(cents: int) -> Decimal128:
    """Cached, because making a Decimal128 costs more than the rest of an order."""
    return Decimal128(f"{cents // 100}.{cents % 100:02}")


def order(rng: random.Random) -> Document:
    """About 550 bytes, with the fields that every shape has."""
    bits = rng.getrandbits
    customer = bits(20)
    return {
        "customerId": object_id(customer),
        "email": f"customer{customer}@example.com",
        "total": _amount(bits(16)),
        "weight": bits(16) / 1000,
        "paid": bits(1) == 1,
        "createdAt": _EPOCH + timedelta(milliseconds=bits(35)),
        "note": f"{bits(320):080x}",
        "address": {"street": f"{bits(10)} Harbour Road", "city": _CITIES[bits(3)], "zip": f"{bits(16):05}"},
        "items": [
            {"sku": f"SKU-{bits(16):05}", "qty": 1 + bits(3), "price": bits(14) / 100}
            for _ in range(1 + bits(16) % 5)
        ],
        "tags": [_TAGS[bits(3)], _TAGS[bits(3)]],
    }


def large_order(rng: random.Random) -> Document:
    """20 KB, nearly all of it random hex."""
    return order(rng) | {"pages": [rng.randbytes(970).hex() for _ in range(10)]}


def wide_record(rng: random.Random) -> Document:
    """300 columns, with the four that every shape has."""
    record: Document = {}
    for group in range(74):
        bits = rng.getrandbits(64)
        record[f"count{group}"] = bits & 0xFFFFF
        record[f"ratio{group}"] = (bits >> 20 & 0xFFFF) / 64
        record[f"label{group}"] = f"{bits >> 36:07x}"
        record[f"flag{group}"] = bits >> 63 == 1
    return record


@dataclass(frozen=True)
class Workload:
    """`documents` to seed, then `changes`: shares of `inserts` and `deletes`, and two-field updates."""

    name: str
    documents: int
    changes: int
    body: Callable[[random.Random], Document] = order
    key: Callable[[int], object] = object_id
    collections: int = 1
    inserts: float = 0.2
    deletes: float = 0.1
    hot_keys: int | None = None

    def scaled(self, scale: float) -> Self:
        documents = max(round(self.documents * scale), 2 * self.collections, self.hot_keys or 0)
        return replace(self, documents=documents, changes=max(round(self.changes * scale), 10))

    @property
    def tables(self) -> list[str]:
        return ["orders"] if self.collections == 1 else [f"orders_{n}" for n in range(self.collections)]


REFERENCE = Workload("reference", 1_000_000, 500_000)
TENFOLD = Workload("tenfold", 10_000_000, 5_000_000)
MERGE = Workload("merge", 10_000_000, 10_000, inserts=0, deletes=0)
MANY_COLLECTIONS = Workload("500-collections", 100_000, 50_000, collections=500)
SHAPES = (
    Workload("20kb-documents", 25_000, 12_500, body=large_order),
    Workload("300-columns", 100_000, 50_000, body=wide_record),
    MANY_COLLECTIONS,
    Workload("hot-keys", 100_000, 500_000, inserts=0, deletes=0, hot_keys=10),
    Workload("uuid-keys", 1_000_000, 500_000, key=uuid),
)


class Writer:
    """Writes a workload. Every change that it sends is exactly one event in the change stream."""

    def __init__(self, workload: Workload, database: Database) -> None:
        self.workload = workload
        self.database = database
        self.next_number = 0
        self.operations: Counter[str] = Counter()
        self._collections = [database[table] for table in workload.tables]
        self._rng = random.Random(workload.name)
        self._live = array("q")
        self._bodies: list[bytes] = []

    def seed(self) -> None:
        """Makes the next documents while the server stores the last."""
        count, stride = self.workload.documents, len(self._collections)
        with ThreadPoolExecutor(1) as sender:
            sent: Future | None = None
            for first, collection in enumerate(self._collections):
                numbers = range(first, count, stride)
                for at in range(0, len(numbers), _BULK_SIZE):
                    documents = [self._document(number) for number in numbers[at : at + _BULK_SIZE]]
                    if sent:
                        sent.result()
                    sent = sender.submit(collection.insert_many, documents)
            assert sent
            sent.result()
        self.next_number = count
        self._live = array("q", range(self.workload.hot_keys or count))

    def backlog(self) -> None:
        bulk_size = max(_BULK_SIZE, 20 * len(self._collections))
        for done in range(0, self.workload.changes, bulk_size):
            self.change(min(bulk_size, self.workload.changes - done))

    def change(self, count: int) -> None:
        """Sends changes on uniformly random keys, in one bulk write per collection."""
        bulks = defaultdict(list)
        for _ in range(count):
            number, operation = self._next_change()
            bulks[number % len(self._collections)].append(operation)
        for index, bulk in bulks.items():
            # An unordered bulk sends its inserts, then its updates, then its deletes, so all find their key.
            result = self._collections[index].bulk_write(bulk, ordered=False)
            applied = result.inserted_count + result.modified_count + result.deleted_count
            assert applied == len(bulk), f"{len(bulk)} changes made {applied} events"

    def _next_change(self) -> tuple[int, InsertOne | UpdateOne | DeleteOne]:
        draw = self._rng.random()
        if draw < self.workload.inserts:
            self.operations["insert"] += 1
            number = self.next_number
            self.next_number += 1
            self._live.append(number)
            return number, InsertOne(self._document(number))
        at = self._rng.randrange(len(self._live))
        number = self._live[at]
        selector = {"_id": self.workload.key(number)}
        if draw < self.workload.inserts + self.workload.deletes:
            self.operations["delete"] += 1
            self._live[at] = self._live[-1]
            self._live.pop()
            return number, DeleteOne(selector)
        self.operations["update"] += 1
        fields = {"status": self._rng.choice(_STATUSES), "revision": self.operations["update"]}
        return number, UpdateOne(selector, {"$set": fields})

    def _document(self, number: int) -> RawBSONDocument:
        status = _STATUSES[number % len(_STATUSES)]
        head = {"_id": self.workload.key(number), "number": Int64(number), "status": status, "revision": 0}
        if len(self._bodies) < _DISTINCT_BODIES:
            self._bodies.append(body := _elements(self.workload.body(self._rng)))
        else:
            body = self._bodies[number % _DISTINCT_BODIES]
        elements = _elements(head) + body
        return RawBSONDocument((len(elements) + 5).to_bytes(4, "little") + elements + b"\0")


def _elements(document: Document) -> bytes:
    """Its BSON, without the length before it and the NUL after it."""
    return encode(document)[4:-1]
