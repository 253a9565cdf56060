"""Ways to damage a file. Most keep its outer syntax, so that the damage reaches the code behind the parser."""

import json
import math
import re
import sqlite3
import struct
import subprocess
from collections.abc import Callable
from contextlib import closing, suppress
from random import Random
from typing import Any

Damage = Callable[[bytes, Random], bytes]

EDGES = [
    0,
    1,
    2,
    3,
    7,
    255,
    65535,
    10**6,
    2**31 - 1,
    2**31,
    2**32 - 1,
    2**32,
    2**40,
    2**62,
    2**63 - 1,
    -1,
    -2,
    -(2**63),
]
ZSTD_MAGIC = b"\x28\xb5\x2f\xfd"


def other_number(number: int, chance: Random) -> int:
    return chance.choice(EDGES if chance.random() < 0.6 else [number + 1, number - 1, number * 2, chance.randrange(40)])


def damage_bytes(data: bytes, chance: Random) -> bytes:
    at = chance.randrange(len(data) or 1)
    size = chance.choice([1, 2, 4, 8, 64, 1000])
    source = chance.randrange(len(data) or 1)
    number = (chance.choice(EDGES) % 2**64).to_bytes(8, "little")[: chance.choice([1, 4, 8])]
    return data[:at] + chance.choice(
        [
            b"",
            data[at + size :],
            chance.randbytes(size) + data[at + size :],
            data[source : source + size] + data[at:],
            *[number + data[at + len(number) :]] * 4,
        ]
    )


def damage_text(data: bytes, chance: Random) -> bytes:
    """Changes a number, puts one word in another's place, or drops, repeats or moves a line."""
    kind = chance.randrange(5)
    tokens = list(re.finditer(rb"\d+" if kind < 2 else rb"[\w.%-]+|[^\w\s]", data))
    if kind == 4 or not tokens:
        lines = data.splitlines(keepends=True) or [b""]
        line = lines.pop(chance.randrange(len(lines)))
        for _ in range(chance.randrange(3)):
            lines.insert(chance.randint(0, len(lines)), line)
        return b"".join(lines)
    token = chance.choice(tokens)
    word = b"%d" % other_number(int(token[0]), chance) if kind < 2 else chance.choice(tokens)[0]
    return data[: token.start()] + word + data[token.end() :]


def damage_value(value: Any, chance: Random) -> Any:
    """Changes one member of a tree of lists and dictionaries."""
    if isinstance(value, dict | list) and value and chance.random() < 0.95:
        keys = list(value) if isinstance(value, dict) else list(range(len(value)))
        key = chance.choices(keys, [math.sqrt(len(repr(value[each]))) for each in keys])[0]
        kind = chance.random()
        if kind < 0.08:
            del value[key]
        else:
            value[key] = (
                json.loads(json.dumps(value[chance.choice(keys)])) if kind < 0.16 else damage_value(value[key], chance)
            )
        return value
    if isinstance(value, int | float) and chance.random() < 0.8:
        return other_number(int(value), chance)
    if isinstance(value, str) and chance.random() < 0.7:
        return damage_text(value.encode(), chance).decode(errors="replace")
    return chance.choice([None, True, "", "x", [], {}, [value], 0, -1, 0.5, 1e308, 2**64])


def damage_json(data: bytes, chance: Random) -> bytes:
    return json.dumps(damage_value(json.loads(data), chance)).encode()


def damage_safetensors(data: bytes, chance: Random) -> bytes:
    end = 8 + int.from_bytes(data[:8], "little")
    header = damage_json(data[8:end], chance)
    return struct.pack("<Q", len(header)) + header + data[end:]


def damage_npy(data: bytes, chance: Random) -> bytes:
    end = 10 + int.from_bytes(data[8:10], "little")
    header = damage_text(data[10:end], chance)
    return data[:8] + struct.pack("<H", len(header)) + header + data[end:]


def varint(number: int) -> bytes:
    number %= 2**64
    return bytes([number]) if number < 128 else bytes([number & 127 | 128]) + varint(number >> 7)


def take_varint(data: bytes, at: int) -> tuple[int, int]:
    end = at
    while data[end] & 128:
        end += 1
    return sum((byte & 127) << 7 * place for place, byte in enumerate(data[at : end + 1])), end + 1


def parse_fields(data: bytes) -> list[tuple[int, int | bytes]]:
    """The keys and values of a Protobuf message; empty if the bytes are none."""
    fields: list[tuple[int, int | bytes]] = []
    at = 0
    with suppress(IndexError, KeyError):
        while at < len(data):
            key, at = take_varint(data, at)
            if not 8 <= key < 8000:
                return []
            number, at = take_varint(data, at) if key & 7 in (0, 2) else ({1: 8, 5: 4}[key & 7], at)
            fields.append((key, data[at : at + number] if key & 7 else number))
            at += number if key & 7 else 0
        return fields if at == len(data) else []
    return []


def encode_field(key: int, value: int | bytes) -> bytes:
    if isinstance(value, int):
        return varint(key) + varint(value)
    return varint(key) + (varint(len(value)) if key & 7 == 2 else b"") + value


def zstd(data: bytes, *options: str) -> bytes:
    return subprocess.run(["zstd", "-qc", *options], input=data, capture_output=True, check=True).stdout


def damage_leaf(data: bytes, chance: Random) -> bytes:
    """A name, or packed numbers."""
    if not data or data.isascii() and data.decode().isprintable():
        return damage_text(data, chance)
    with suppress(IndexError):
        start = chance.choice([0, *(at + 1 for at, byte in enumerate(data[:-1]) if byte < 128)])
        number, end = take_varint(data, start)
        return data[:start] + varint(other_number(number, chance)) + data[end:]
    return damage_bytes(data, chance)


def damage_protobuf(data: bytes, chance: Random) -> bytes:
    """Changes one field at any depth, also inside the compressed parts of a .pfit file."""
    if data.startswith(ZSTD_MAGIC):
        inner = damage_protobuf(zstd(data, "-d"), chance)
        return zstd(inner, f"--stream-size={len(inner)}")
    fields = parse_fields(data)
    if not fields:
        return damage_leaf(data, chance)
    weights = [4 if isinstance(value, int) else math.sqrt(len(value) + 1) for _, value in fields]
    index = chance.choices(range(len(fields)), weights)[0]
    key, value = fields[index]
    kind = chance.random()
    if kind < 0.06:
        del fields[index]
    elif kind < 0.12:
        fields.insert(chance.randrange(len(fields)), fields[index])
    elif isinstance(value, int):
        fields[index] = key, other_number(value, chance)
    else:
        fields[index] = key, damage_protobuf(value, chance) if key & 7 == 2 else chance.randbytes(len(value))
    return b"".join(encode_field(*field) for field in fields)


def damage_sqlite(data: bytes, chance: Random) -> bytes:
    """Changes a cell or a column, or drops a row."""
    with closing(sqlite3.connect(":memory:", autocommit=True)) as database:
        database.deserialize(data)
        (table,) = chance.choice(database.execute("SELECT name FROM sqlite_master WHERE type = 'table'").fetchall())
        cursor = database.execute(f"SELECT rowid, * FROM {table}")
        row = chance.choice(cursor.fetchall())
        column = chance.randrange(1, len(row))
        value = (
            damage_bytes(row[column], chance) if isinstance(row[column], bytes) else damage_value(row[column], chance)
        )
        where = f"WHERE rowid = {row[0]}" if chance.random() < 0.85 else ""
        with suppress(sqlite3.Error, OverflowError):
            if chance.random() < 0.1:
                database.execute(f"DELETE FROM {table} {where}")
            else:
                database.execute(f'UPDATE {table} SET "{cursor.description[column][0]}" = ? {where}', [value])
        return database.serialize()


def mostly(damage: Damage) -> Damage:
    """One to three such changes, or now and then plain damage to the bytes."""

    def apply(data: bytes, chance: Random) -> bytes:
        if chance.random() < 0.15:
            return damage_bytes(data, chance)
        for _ in range(chance.choice([1, 1, 2, 3])):
            with suppress(IndexError):  # An earlier change left nothing to choose from.
                data = damage(data, chance)
        return data

    return apply
