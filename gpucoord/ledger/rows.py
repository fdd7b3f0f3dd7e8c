"""A lease as rows of the ledger, and back."""

import json
from collections.abc import Iterator
from dataclasses import asdict, fields
from typing import Any

from sqlite_utils import Database

from gpucoord.model.lease import Lease, Outcome, Reclaim, Slot, State
from gpucoord.model.request import Request


def write_lease(db: Database, lease: Lease) -> None:
    row = {field.name: getattr(lease, field.name) for field in fields(lease) if field.name not in ("gpus", "vacated")}
    row |= {
        "request": json.dumps(asdict(lease.request)),
        "state": lease.state.value,
        "reclaim": lease.reclaim and lease.reclaim.value,
        "setback": lease.setback and lease.setback.value,
    }
    db.table("leases").upsert(row, pk="id")
    db.execute("DELETE FROM lease_gpus WHERE lease_id = ?", [lease.id])
    for position, slot in enumerate(lease.gpus):
        values = [lease.id, position, slot.node, slot.index, slot.uuid, slot in lease.held_gpus]
        db.execute("INSERT INTO lease_gpus VALUES (?, ?, ?, ?, ?, ?, ?)", [*values, bool(lease.request.share_mib)])


def read_leases(db: Database, where: str, *values: object) -> Iterator[Lease]:
    for row in list(db.query(f"SELECT * FROM leases WHERE {where}", values)):
        slots = db.execute(
            "SELECT node, gpu_index, uuid, held FROM lease_gpus WHERE lease_id = ? ORDER BY position", [row["id"]]
        ).fetchall()
        typed: dict[str, Any] = {
            "request": Request.from_json(json.loads(row["request"])),
            "state": State(row["state"]),
            "overtime": bool(row["overtime"]),
            "shown_up": bool(row["shown_up"]),
            "reclaim": row["reclaim"] and Reclaim(row["reclaim"]),
            "gpus": tuple(Slot(*slot[:3]) for slot in slots),
            "vacated": tuple(
                dict.fromkeys(node for node, *_, held in slots if not held and row["state"] == State.STOPPING)
            ),
            "setback": row["setback"] and Outcome(row["setback"]),
        }
        yield Lease(**row | typed)
