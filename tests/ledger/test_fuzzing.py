"""A damaged copy never takes the place of a ledger. A take-over then says so, and tries the next copy."""

import gzip
import io
import json
import tempfile
from functools import cache
from pathlib import Path

from hypothesis import example, given
from hypothesis import strategies as st

from gpucoord.common.errors import GpuError
from gpucoord.ledger import backups, custody
from gpucoord.ledger.file import open_database
from gpucoord.ledger.ledger import Ledger
from gpucoord.model.custody import CopyLabel
from gpucoord.model.gate_orders import Change, Order
from tests.support.builders import running
from tests.support.mutations import damaged_json, fewer

LABEL = CopyLabel("copy", 0, "ledger", "n1", 0, 0, 1.8e9, None)


@cache
def pieces():
    with tempfile.TemporaryDirectory() as folder, open_database(Path(folder, "ledger.db"), "head") as db:
        ledger, lease = Ledger(db), running(1, "n1", 0)
        ledger.commit([Change(lease, "granted", (Order("n1", "start", lease.token, 1),))], 9)
        return list(iter(ledger.feeds.open().next_piece, None))


def lines():
    return [json.loads(line) for line in gzip.decompress(b"".join(pieces())).splitlines()]


def restored(data):
    """Return the ids of the live leases in the new ledger, or None if the copy is refused."""
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder, "ledger.db")).write_text("the ledger that was here")
        try:
            backups.restore_rows(io.BytesIO(data), "the copy", LABEL, path)
        except GpuError:
            assert path.read_text() == "the ledger that was here"
            return None
        with open_database(path, custody.summarize(path).host) as db:
            return list(Ledger(db).live)


@fewer
@given(st.floats(0, 1), st.binary(max_size=4))
@example(0, b"")
def test_changed_bytes(where, new):
    whole = b"".join(pieces())
    at = int(where * (len(whole) - len(new)))
    assert restored(whole[:at] + new + whole[at + len(new) :]) in ([1], None if new else [1])


@fewer
@given(st.data())
def test_changed_rows(data):
    changed = lines()
    at = data.draw(st.integers(0, len(changed) - 1))
    changed[at] = data.draw(damaged_json([changed[at]]))
    found = restored(gzip.compress("\n".join(map(json.dumps, changed)).encode()))
    assert changed != lines() or found == [1]
