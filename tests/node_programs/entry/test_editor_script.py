"""The one line that is added to Remote-SSH's script."""

from hypothesis import given
from hypothesis import strategies as st

from gpucoord.node_programs.entry.vscode import Script

HEAD = b'echo ready\nCOMMIT_ID="' + b"0f" * 20 + b'"\nVSCODE_AGENT_FOLDER="/scratch/my vscode/.vscode-server"\n'
REST = b'CLI_PATH="$VSCODE_AGENT_FOLDER/code"\nVSCODE_AGENT_FOLDER=again\n'


@given(st.lists(st.integers(0, len(HEAD + REST))).map(sorted))
def test_it_is_added_once_wherever_the_input_is_cut(cuts):
    script = Script(b"added\n")
    pieces = [(HEAD + REST)[start:end] for start, end in zip([0, *cuts], [*cuts, None], strict=True)]
    assert b"".join(map(script.feed, pieces)) == HEAD + b"added\n" + REST


@given(st.lists(st.binary() | st.sampled_from([REST, b"COMMIT_ID=$(git rev-parse HEAD)\n", b"\n"])))
def test_any_other_input_passes_at_once_and_unchanged(pieces):
    assert list(map(Script(b"added\n").feed, pieces)) == pieces
