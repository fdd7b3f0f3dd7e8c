"""What `gpu join`, `gpu leave` and `gpu init` change on a machine, with the user's own access.

~/.local/state/gpucoord/
    team.json        The team that the user has joined, and the route to each of its nodes.
    gate/run         The only command that the coordinator's key can run.
    gate/on.HOST     This host's node name and Python. Each host has its own file, because homes may be shared.
    gate/state.HOST  The folder of this host's leases. A second join keeps it, so that running leases are not lost.
    gate/for.NAME    A member who uses this login. The last member who leaves removes the gate.
    gate/gate.py     The gate.
    gate/version     The gate's version, so that a client never replaces a newer gate.
    gate/made        The files and folders that were created in order to add the key.
"""

import contextlib
import glob
import itertools
import json
import os
import re
import shlex
import shutil
import socket
import sys

from gpucoord.node_programs.common import files, host, wire
from gpucoord.node_programs.common.json_types import Any, Done, Failed, GateVersion, KeyAdded, Uninstalled, Vouched
from gpucoord.node_programs.jobs import recipes
from gpucoord.node_programs.jobs.starting import tmux
from gpucoord.node_programs.project import provenance
from gpucoord.node_programs.user import authorized_keys

GATE_LABEL = "gpucoord-gate"
GATE_OPTIONS = 'restrict,command="sh ~/.local/state/gpucoord/gate/run"'
LAUNCHER = """\
# Installed by `gpu join`, and removed by `gpu leave`.
settings=${0%/*}/on.$(uname -n)
[ -r "$settings" ] || { echo "the gate is not set up for $(uname -n)" >&2; exit 1; }
. "$settings"
[ -x "$python" ] || python=python3
exec "$python" -I -S -X utf8 "${0%/*}/gate.py" "$node"
"""


def vouch(
    node: str, cluster: str, listener: str, invitation: str, team: dict[str, str], may_replace: bool
) -> Vouched | Failed:
    """Present the invitation at this node's socket, where the kernel tells the coordinator which account sent it."""
    _refuse_second_team(team)
    cluster = host.cluster_name(cluster)
    with socket.socket(socket.AF_UNIX) as connection:
        connection.settimeout(30)
        if connection.connect_ex(host.socket_name(cluster)):
            return {"failed": "the coordinator does not manage the machine that this name leads to"}
        if host.user_name(host.peer_uid(connection)) != listener:
            return {"failed": "another account's coordinator manages it"}
        with connection.makefile("rb") as answers:
            answers.readline()
            request = {"op": "vouch", "node": node, "invitation": invitation, "may_replace": may_replace}
            connection.sendall(json.dumps(request).encode() + b"\n")
            answer = json.loads(answers.readline() or '{"error": "the coordinator went away"}')
    if "error" in answer:
        return {"failed": answer["error"]}
    login = host.user_name(os.getuid())
    return {"hostname": socket.gethostname(), "cluster": cluster, "login": login, "state_dir": _state_dir()}


def install_gate(node: str, account: str, gate: str, version: str, key: str) -> KeyAdded:
    os.makedirs(host.team_dir(), mode=0o700, exist_ok=True)
    os.makedirs(_gate_path(), mode=0o700, exist_ok=True)
    settings = f"node={shlex.quote(node)}\npython={shlex.quote(sys.executable)}\nunset XDG_STATE_HOME\n"
    if _state_dir() != host.team_dir():
        settings += f"export XDG_STATE_HOME={shlex.quote(os.path.dirname(_state_dir()))}\n"
    keys = authorized_keys.path()
    made = [each for each in (keys, os.path.dirname(keys)) if not os.path.lexists(each)]
    files.write(_gate_path("made"), json.dumps(made), replace=False)
    files.write(_gate_path(f"state.{socket.gethostname()}"), json.dumps(_state_dir()))
    files.write(_gate_path(f"for.{account}"), "")
    _write_gate(gate, version)
    for name, text in ((f"on.{socket.gethostname()}", settings), ("run", LAUNCHER)):
        files.write(_gate_path(name), text)
    try:
        authorized_keys.put(f"{GATE_OPTIONS} {_checked(key)}", GATE_LABEL)
    except PermissionError as error:
        return {"obstacle": f"{authorized_keys.path()} cannot be changed: {error.strerror}"}
    return {"obstacle": authorized_keys.why_sshd_may_refuse()}


def replace_gate(node: str, gate: str, version: str) -> GateVersion:
    """Replace the installed gate if it is older than `version`. Return the version that is installed now."""
    if not os.path.exists(_gate_path("gate.py")):
        raise OSError("there is no gate to replace: run `gpu join`")
    installed = files.read_json(_gate_path("version"))
    if installed and not host.is_older(installed, version):
        return {"version": installed}
    _write_gate(gate, version)
    return {"version": version}


def _write_gate(gate: str, version: str) -> None:
    files.write(_gate_path("gate.py"), gate)
    files.write(_gate_path("version"), json.dumps(version))


def remember_team(node: str, team: dict[str, Any]) -> Done:
    """Write team.json, so that `gpu` also works on this node. Keep the routes that were found from here."""
    _refuse_second_team(team)
    earlier = _team_here()
    if earlier and earlier["id"] == team["id"]:
        team["ssh"] = earlier["ssh"] if earlier["account"] == team["account"] else None
        for name, known in earlier["nodes"].items():
            if team["nodes"].setdefault(name, known)["login"] == known["login"]:
                team["nodes"][name].update(ssh=known["ssh"], via=known["via"])
    os.makedirs(host.team_dir(), mode=0o700, exist_ok=True)
    files.write(host.team_path(), json.dumps(team, indent=2))
    return {}


def uninstall(node: str, team: dict[str, str]) -> Uninstalled:
    """Remove the gate. The key goes first, so that it never points to a missing file. The user's logs stay."""
    if _other_team(team):
        return {}
    files.remove(_gate_path(f"for.{team['account']}"))
    if glob.glob(glob.escape(_gate_path("for.")) + "*"):
        recipes.remove_those_of(team["account"])
        provenance.remove_those_of(team["account"])
        return {"is_shared": True}
    authorized_keys.put(None, GATE_LABEL)
    provenance.remove_those_of(None)
    for path in files.read_json(_gate_path("made")) or ():
        with contextlib.suppress(OSError):
            if os.path.isdir(path):
                os.rmdir(path)
            elif not os.path.getsize(path):
                os.unlink(path)
    for path in (
        _gate_path(),
        os.path.join(host.state_dir(), "lib"),
        os.path.join(host.state_dir(), "code"),
        *glob.glob(os.path.join(glob.escape(host.state_dir()), "standby", glob.escape(team["id"]) + ".terms")),
        recipes.folder(),
    ):
        shutil.rmtree(path, ignore_errors=True)
    for path in itertools.chain(*files.job_files(node).values(), [host.team_path()]):
        files.remove(path)
    for path in (*(os.path.join(host.state_dir(), name) for name in ("jobs", "standby")), host.team_dir()):
        with contextlib.suppress(OSError):
            os.rmdir(path)
    tmux.end_server_when_empty()
    return {}


def add_own_key(node: str, key: str, label: str) -> KeyAdded:
    authorized_keys.put(f"no-agent-forwarding,no-X11-forwarding {_checked(key)}", label)
    return {"obstacle": authorized_keys.why_sshd_may_refuse()}


def _gate_path(name: str = "") -> str:
    return os.path.join(host.team_dir(), "gate", name)


def _state_dir() -> str:
    return str(files.read_json(_gate_path(f"state.{socket.gethostname()}")) or host.state_dir())


def _other_team(team: dict[str, Any]) -> str | None:
    """Return the address of another team that this home has joined, or None.

    A team that has moved keeps its id, and a team with a new ledger keeps its address.
    """
    joined = _team_here()
    return joined["address"] if joined and joined["id"] != team["id"] and joined["address"] != team["address"] else None


def _refuse_second_team(team: dict[str, Any]) -> None:
    if other := _other_team(team):
        raise OSError(f"your home directory there has joined {other}: run `gpu leave` there first")


def _team_here() -> Any:
    with contextlib.suppress(ValueError):  # joining again must repair a damaged file
        return files.read_json(host.team_path())
    return None


def _checked(key: str) -> str:
    """Check the coordinator's key. A second line in it would become a key without any restriction."""
    if not re.fullmatch(r"ssh-ed25519 [A-Za-z0-9+/]{68}", key):
        raise OSError("the coordinator's key is malformed")
    return key


def main(verb: str, args: dict[str, Any], state_home: str | None) -> None:
    wire.answer_call((vouch, install_gate, replace_gate, remember_team, uninstall, add_own_key), verb, args, state_home)
