"""Any options of `srun` give a step within its job or are refused, and no damaged frame is taken for a message."""

import contextlib
import socket

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from gpucoord.node_programs.steps import layout
from gpucoord.node_programs.steps.channel import Channel, Seal
from gpucoord.node_programs.steps.srun_options import Options, Refused
from tests.support.mutations import damaged_text, refusable, sound_and, words_of

JOB = {"nodes": ["n1", "n2", "n3"], "cpus": 8, "gpus": 4, "has_own_cpus": True}
# Each has its number of tasks.
LINES = {
    "-N2-3 -n6 -c 2 --gpus-per-task=1 -m cyclic -lK1 -t 1-2:30 -W 5": 6,
    "-w n[1-2] -x n[3,5-7] --ntasks-per-node=2 --gres=gpu:a100:2 --gpu-bind=single:1": 4,
    "-r 1 -N 1 -G 2 --ntasks-per-gpu=2 --export=A=1,B='x,y',HOME --open-mode=append --overlap": 1,
}
MESSAGES = [{"step": 1, "command": ["x"]}, "n2", {"end": "requeued"}]


@sound_and(damaged_text, LINES)
@example("-w n[1-9999999999]")
@example("-x n[1-9999][1-9999][1-9999]")
def test_options_of_srun(line):
    with refusable(line, LINES, Refused):
        options = Options([*words_of(line), "true"], {"HOME": "/home/ann"})
        assert all(name and "=" not in name for name in options.exported())
        parts = layout.place(wish := options.wish(), JOB, ())
        assert parts, "it would wait for ever, although no other step runs"
        ranks = sorted(rank for part in parts for rank in part["ranks"])
        assert ranks == list(range(LINES.get(line, len(ranks)))) and all(part["ranks"] for part in parts)
        for part in parts:
            assert set(layout.gpus_of_task(part["gpus"], wish["binding"], 0)) <= set(range(JOB["gpus"]))


def test_a_file_of_nodes_may_come_from_windows_and_must_not_be_empty(tmp_path):
    (file := tmp_path / "nodes").write_bytes(b"\xef\xbb\xbfn1\r\nn2\r\n")
    assert Options(["-x", str(file), "true"], {}).wish()["excluded"] == ["n1", "n2"]
    file.write_text("\n")
    with pytest.raises(Refused, match="is an empty file"):
        Options(["-w", str(file), "true"], {}).wish()


def sent_bytes():
    ours, theirs = socket.socketpair()
    with ours, theirs:
        sender = Channel(ours)
        sender._outgoing = Seal(b"key", b"one")
        for message in MESSAGES:
            sender.tell(message)
        return theirs.recv(10_000)


@given(st.integers(0, 200), st.integers(0, 80), st.binary(max_size=6) | st.integers(0, 200))
@example(0, 0, b"")
def test_frames_between_nodes(at, removed, added):
    """Bytes are removed, and others are put in their place. A number repeats so many of the first bytes."""
    whole = sent_bytes()
    damaged = whole[:at] + (whole[:added] if isinstance(added, int) else added) + whole[at + removed :]
    (ours, theirs), heard = socket.socketpair(), []
    with ours, theirs, contextlib.suppress(OSError):
        theirs.sendall(damaged)
        theirs.shutdown(socket.SHUT_WR)
        receiver = Channel(ours)
        receiver._incoming = Seal(b"key", b"one")
        while True:
            heard.append(receiver.hear())
    assert heard == MESSAGES[: len(heard)] and (heard == MESSAGES) == damaged.startswith(whole)
