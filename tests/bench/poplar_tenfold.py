"""Makes a generated Poplar profile ten times as deep, by running ten renumbered copies of its program in a row.

The generator itself would need many minutes and gigabytes for that many layers.
"""

import itertools
import re
import shutil
import sqlite3
from collections.abc import Iterable
from contextlib import closing
from pathlib import Path

import cbor2

COPIES = 10
NOT_COPIED = "category IN (11, 18)"  # The stack and the vertex code.


def decode(blob: bytes) -> list[int]:
    numbers = re.findall(rb"[\x00-\x7f]*[\x80-\xff]", blob)
    return [sum((byte & 127) << 7 * place for place, byte in enumerate(reversed(number))) for number in numbers]


def encode(numbers: Iterable[int]) -> bytes:
    return b"".join(
        bytes([n >> shift & 127 for shift in (28, 21, 14, 7) if n >> shift] + [n & 127 | 128]) for n in numbers
    )


def shift_differences(blob: bytes, offset: int) -> bytes:
    """Takes the first value out of its run, and raises it."""
    first_two = re.match(rb"(?:[\x00-\x7f]*[\x80-\xff]){2}", blob)
    assert first_two
    header, first = decode(first_two[0])
    return encode([3, first + offset, header - 2] + [first] * (header % 2 == 0)) + blob[first_two.end() :]


def renamed(name: str, first_layer: int) -> str:
    name = re.sub(r"Layer(\d+)", lambda match: f"Layer{int(match[1]) + first_layer}", name)
    return re.sub(r"^(Embedding/(?!Group))", rf"Layer{first_layer}/\1", name) if first_layer else name


def repeat_debug(source: Path, target: Path) -> tuple[int, int]:
    """Returns the number of contexts and of layers in the source."""
    debug = cbor2.loads(source.read_bytes())
    contexts, strings = debug["contexts"], debug["stringTable"]
    layers = len({match[1] for name in strings if (match := re.match(r"Layer(\d+)", name))})
    repeated = [
        context
        | {key: context[key] + copy * len(contexts) for key in ("id", "parentId") if key in context}
        | {"name": context["name"] + copy * len(strings)}
        | {"inputs": [renamed(name, copy * layers) for name in context.get("inputs", [])]}
        for copy, context in itertools.product(range(COPIES), contexts)
    ]
    names = [renamed(name, copy * layers) for copy, name in itertools.product(range(COPIES), strings)]
    target.write_bytes(cbor2.dumps({"contexts": repeated, "stringTable": names}))
    return len(contexts), layers


def make_tenfold(source: Path, target: Path) -> None:
    target.mkdir(parents=True, exist_ok=True)
    contexts, layers = repeat_debug(source / "debug.cbor", target / "debug.cbor")
    partial = Path(shutil.copyfile(source / "profile.pop", target / "partial"))
    with closing(sqlite3.connect(partial)) as database:
        database.execute("PRAGMA journal_mode = OFF")
        database.execute("ATTACH ? AS source", [str(source / "profile.pop")])
        database.create_function("shift_list", 2, lambda blob, offset: encode(n + offset for n in decode(blob)))
        database.create_function("shift_differences", 2, shift_differences)
        database.create_function("renamed", 2, renamed)
        (variables,) = database.execute("SELECT count(*) FROM vars_info").fetchone()
        # Ids of other kinds may have gaps, so one stride serves them all.
        (steps,) = database.execute("SELECT count(*) FROM depth_first_steps").fetchone()
        ids, var, step = f"{{}} + :k * {10 * steps}", f"{{}} + :k * {variables}", f"{{}} + :k * {steps}"
        debug = f"iif({{0}} = 0, 0, {{0}} + :k * {contexts})"
        changes = {
            "vars_info": {"var_id": var, "name_base_id": ids, "equivalence_class": ids},
            "vars_string_table": {"id": ids, "string": f"renamed({{}}, :k * {layers})"},
            "eq_classes": {"id": ids},
            "eq_class_step": {"eq_class_id": ids, "step_id_from": step, "step_id_to": step},
            "depth_first_steps": {"id": step, "program_id": ids, "parent_step_id": step},
            "programs": {
                "id": ids,
                "variant_index": ids,
                "children": f"shift_list({{}}, :k * {10 * steps})",
                "debug_id": debug,
            },
            "compute_sets": {
                "compute_set": ids,
                "debug_id": debug,
                "var_ids_diff_rle": f"shift_differences({{}}, :k * {variables})",
            },
            "vertex_instances": {"compute_set": ids},
            "program_type_on_tile_execute": {"id": ids, "compute_set": ids},
            "program_type_do_exchange": {"id": ids, "source_regions_id": ids, "destination_regions_id": ids},
            "exchange_regions": {"id": ids, "var_id": var},
        }
        for (table, formulas), copy in itertools.product(changes.items(), range(1, COPIES)):
            columns = [row[1] for row in database.execute(f"PRAGMA table_info({table})")]
            values = ", ".join(formulas.get(column, "{}").format(f'"{column}"') for column in columns)
            rows = f"source.{table}" + (f" WHERE NOT {NOT_COPIED}" if table == "vars_info" else "")
            database.execute(f"INSERT INTO main.{table} SELECT {values} FROM {rows}", {"k": copy})
        shared = database.execute(
            f"SELECT sum(size_bytes), tile FROM source.vars_info WHERE {NOT_COPIED} GROUP BY tile"
        )
        more = f"{COPIES - 1} * (always_live_bytes - :shared)"
        totals = ", ".join(
            f"{name} = {name} + {more}" for name in ("total", "total_including_gaps", "always_live_bytes")
        )
        rows_of_tiles = [{"shared": size, "tile": tile} for size, tile in shared.fetchall()]
        database.executemany(f"UPDATE main.memory_by_tile SET {totals} WHERE tile = :tile", rows_of_tiles)
        database.commit()
    partial.rename(target / "profile.pop")
