"""Whatever the other side sends, a fetch writes only in its folder, and a node only in the project's place."""

import contextlib
import io
import json
import os
import tempfile
import time
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

from hypothesis import example, given
from hypothesis import strategies as st

from gpucoord.cli.output import fetch_report
from gpucoord.client.travel.fetching import Fetch
from gpucoord.client.travel.sent_record import SentRecord
from gpucoord.common.errors import GpuError
from gpucoord.node_programs.common import wire
from gpucoord.node_programs.project.digests import hash_of
from gpucoord.node_programs.project.travel import place
from gpucoord.node_programs.user import travel_rpc
from tests.support.mutations import damaged_json, fewer
from tests.support.projects import write

ROOT = "$ROOT"  # This stands for the test's own folder. No other absolute path is ever sent.
NAMES = [*"aab", "..", "..", ".", "", "mine", "away", ".git", ".gpu", "é \n", "\udcff", "n" * 255, "n" * 256, "\0"]
PATHS = st.lists(st.sampled_from(NAMES), min_size=1, max_size=3).map(lambda names: "/".join(names).lstrip("/"))
PATHS |= st.sampled_from(["a", "b", "a/b", f"{ROOT}/outside/new"])
FILES = st.lists(st.tuples(PATHS, st.sampled_from("fx") | PATHS.map("l".__add__)), max_size=4)
CONTENT = b"the job's"


def result(path, kind):
    size = 0 if kind[0] == "l" else len(CONTENT)
    return {"path": path, "source": path, "kind": kind, "size": size, "mtime_ns": 10**18, "sent_digest": None}


def answer_with(files):
    return {"root": "", "files": [result(*file) for file in files], "later": ["late"], "is_whole": True}


@contextlib.contextmanager
def home():
    """Yield a home folder. It is so deep that no path of `PATHS` leads out of the test's own folder."""
    with tempfile.TemporaryDirectory() as folder:
        write(own := Path(os.path.realpath(folder), "1/2/3"), {"outside/file": "kept"})
        with patch.dict(os.environ, HOME=str(own), XDG_STATE_HOME=str(own / "state")):
            yield own


def files_around(own, *skipped):
    paths = (Path(top, name) for top, folders, names in os.walk(own.parents[2]) for name in folders + names)
    kept = (path for path in paths if not any(map(path.is_relative_to, (own / "state", *skipped))))
    return {path: path.is_file() and path.read_bytes() for path in kept}


def with_root(value, own):
    return json.loads(json.dumps(value).replace(ROOT, str(own)))


def framed(contents):
    return b"".join(wire.frame(wire.CONTENT, each) + wire.frame(wire.END_OF_CONTENT) for each in contents)


class Node:
    """It gives one answer, and then sends the same content for each file that is asked for."""

    name = "n1"

    def __init__(self, answer):
        self.answer, self.close = lambda: answer, lambda: None

    def start(self, *_, **__):
        return self

    def send(self, data):
        self._requests = json.loads(wire.Frames().feed(data)[0][1])

    def frames(self):
        return iter(wire.Frames().feed(framed(b"" if it["kind"][0] == "l" else CONTENT for it in self._requests)))


def fetch_from(answer):
    """Return what was fetched, or None if the fetch was stopped with an error."""
    with home() as own:
        write(project := own / "project", {"mine": "my work", "n" * 255: "my work", ".git/config": ""})
        (project / "away").symlink_to(own / "outside")
        before, record = files_around(own, project), SentRecord("0" * 32, str(project), at_ns=time.time_ns())
        fetch, has_ended = Fetch("0" * 32, "12", record, str(project), lambda *_: None), False
        with contextlib.suppress(GpuError):
            has_ended = fetch.from_node(Node(with_root(answer, own)))
        fetch_report.tell(fetch)
        assert files_around(own, project) == before and os.listdir(project / ".git") == ["config"]
        assert (project / "mine").read_text() == "my work"
        for path in (project / name for name in fetch.fetched.files):
            if not path.is_symlink():
                assert path.read_bytes() == CONTENT
            elif os.path.exists(path) and "away" not in os.readlink(path):
                assert Path(os.path.realpath(path)).is_relative_to(project)
        return fetch.fetched if has_ended else None


@fewer
@given(FILES)
@example([("a", "lb/.."), ("b", "l.")])
@example([("n" * 255, "f")])
@example([("a", "l")])
@example([("a", "f"), ("a/b", "la/a"), ("a/b", "la/a")])
def test_no_path_or_link_from_a_node_gets_out_or_keeps_back_the_other_results(files):
    assert "sound" in fetch_from(answer_with([*files, ("sound", "f")])).files


@fewer
@given(damaged_json([answer_with([("a/b", "x"), ("c", "la/b")])]).filter(lambda it: '"/' not in json.dumps(it)))
def test_a_damaged_answer_of_a_node_stops_the_fetch_with_an_error(answer):
    fetched = fetch_from(answer)
    assert answer != answer_with([("a/b", "x"), ("c", "la/b")]) or fetched.files == ["a/b", "c"]


def receive(own, code, data, content, cut):
    """Play the client. Return the node's last answer, or None if it has noticed that the link was cut."""
    offer = {"code": code, "data": data, "included": [], "fetched": {}, "submodules": {}, "inner": ".", "commit": None}
    offer |= {"branch": None, "dirty": None, "sent": {"root": f"{own}/laptop/project", "remote": None}}
    stdin = SimpleNamespace(buffer=io.BytesIO(framed([json.dumps(with_root(offer, own)).encode()])))

    def hear(paths=None, **_):
        if paths is not None:
            stdin.buffer = io.BytesIO(framed([*[content] * len(paths), b""])[:cut])

    os.umask(umask := os.umask(0o077))
    job = {"umask": umask, "account": "ann", "env": {}, "code_mode": "frozen", "copy": "copy"}
    with (
        patch("sys.stdin", stdin),
        patch.object(wire, "send", hear),
        patch.object(travel_rpc, "stage_sent", lambda *_: {}),
        patch.object(travel_rpc, "FEW_FILES", 0),  # The code, too, is then put in place at once.
        contextlib.suppress(EOFError),
    ):
        return travel_rpc.receive("0" * 32, "n1", job, False)
    return None


def digests(files):
    return {path: kind if kind[0] == "l" else kind + hash_of([CONTENT]) for path, kind in files}


@fewer
@given(FILES, FILES, st.sampled_from([CONTENT, CONTENT, b"changed"]), st.none() | st.integers(0, 40))
@example([("a", "la")], [], CONTENT, None)
@example([], [("a", "l\0")], CONTENT, None)
@example([], [("../../new", "f")], CONTENT, None)
@example([], [("a", f"l{ROOT}/outside"), ("a/file", "f")], CONTENT, None)
def test_no_offer_writes_outside_the_place_or_spoils_it_for_the_next(code, data, content, cut):
    with home() as own:
        root = Path(place.root_for(f"{own}/laptop/project", "ann "))
        root.parent.mkdir()
        before = files_around(own, root)
        receive(own, digests(code), digests(data), content, cut)
        assert files_around(own, root) == before
        assert "problem" not in receive(own, digests([("a/x.py", "f")]), digests([("b", "x")]), CONTENT, None)
        assert (root / "b").read_bytes() == CONTENT
