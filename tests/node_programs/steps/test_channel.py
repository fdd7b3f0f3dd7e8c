"""The connections between a job's nodes."""

import socket
from concurrent.futures import ThreadPoolExecutor

import pytest

from gpucoord.node_programs.steps import channel
from gpucoord.node_programs.steps.channel import LOOPBACK, Seal


def test_only_a_caller_with_the_key_and_an_expected_name_is_taken_and_then_the_port_closes():
    listener = channel.listen(LOOPBACK)
    port = listener.getsockname()[1]
    with ThreadPoolExecutor() as pool:
        gathered = pool.submit(channel.gather, listener, "key", ["n2"], lambda: False)
        for key, node in (("another key", "n2"), ("key", "n3")):
            with pytest.raises(ConnectionError):
                channel.call(LOOPBACK, port, key, node, lambda: True)
        caller = channel.call(LOOPBACK, port, "key", "n2", lambda: True)
        callee = gathered.result()["n2"]
    with caller.connection, callee.connection:
        callee.tell({"command": "a secret"})
        assert b"secret" not in caller.connection.recv(1000, socket.MSG_PEEK)
        assert caller.hear() == {"command": "a secret"}
    assert listener.fileno() == -1


def test_a_frame_that_is_changed_repeated_or_from_another_connection_is_refused():
    sender = Seal(b"key", b"one")
    first, second = sender.close(b"\0\0same"), sender.close(b"\0\0same")
    assert first[-6:] != second[-6:]
    receiver = Seal(b"key", b"one")
    assert [receiver.open(first), receiver.open(second)] == [b"\0\0same"] * 2
    changed = first[:-1] + bytes([first[-1] ^ 1])
    for seal, frame in ((receiver, second), (Seal(b"key", b"two"), first), (Seal(b"key", b"one"), changed)):
        with pytest.raises(ConnectionError):
            seal.open(frame)
