"""Whatever a failed job has printed, looking for the cause ends, and any evidence is one of the job's own lines."""

from hypothesis import given
from hypothesis import strategies as st

from gpucoord.model.failure import known_cause
from gpucoord.node_programs.common import wire
from gpucoord.node_programs.supervisor.ending.failure import OomKills, find_cause, lines_of
from tests.support.mutations import damaged_text, sound_and

TRACEBACK = 'Traceback (most recent call last):\n  File "x.py", line 1, in <module>\n    f()\n'
OUTPUTS = {
    f"\x1b[1m10%|#\r20%|##\n{TRACEBACK}torch.OutOfMemoryError: CUDA out of memory.\n": "gpu_out_of_memory",
    f"{TRACEBACK}OSError: No space left on device\nDuring handling of it:\n{TRACEBACK}KeyError: 1\n": "disk_full",
    "".join(f"[rank1]: {line}\n" for line in f"{TRACEBACK}MemoryError".split("\n"))
    + "E0101 12:00:00.1 elastic] failed (exitcode: 1) local_rank: 1\nx.py FAILED\n": "host_out_of_memory",
    "terminate called after throwing\n  what():  NCCL error in: x.cpp\nwandb: bye\n": "nccl_error",
    f"{TRACEBACK}ValueError: x\nsubprocess.CalledProcessError: 'x' died with <Signals.SIGKILL: 9>\n": "signal",
}


def cause_of(chunks, exit_code=1, killer=None):
    lines = lines_of(chunks)
    cause, line = find_cause(lines, exit_code, killer, 100, OomKills())
    assert cause is None or known_cause(cause)
    assert line is None or (line in lines and "\n" not in line.text and "\r" not in line.text)
    return cause


@sound_and(damaged_text, OUTPUTS)
def test_damaged_output(text):
    cause = cause_of([(100, wire.STDERR, text.encode(errors="surrogatepass"))])
    assert cause == OUTPUTS.get(text, cause)


@given(
    st.lists(st.tuples(st.sampled_from("".join(OUTPUTS).splitlines(True)), st.booleans(), st.integers(0, 6))),
    st.sampled_from([(1, None), (2, None), (134, 6), (137, None), (137, 9)]),
)
def test_lines_in_any_order_on_both_streams(pieces, ending):
    at, chunks = 80, []
    for text, is_stdout, pause in pieces:
        chunks.append((at := min(100, at + pause), wire.STDOUT if is_stdout else wire.STDERR, text.encode()))
    cause_of(chunks, *ending)
