"""What a member is told about each node that they join, or fail to."""

from gpucoord.api.team import GateTrial, OfferedNode
from gpucoord.common.errors import GpuError
from gpucoord.ssh.login import HostKeyChanged, LoginNeeded, NodeLost, NoPython, NoTerminal, StartUpFile
from gpucoord.ssh.node_access import RpcFailed


def verdict(login: str, trial: GateTrial, obstacle: str | None) -> tuple[str, str]:
    if trial["is_refused"]:
        why = obstacle or "this site seems to forbid keys that users add, or wants a second factor with them"
        return "yellow", f"only `gpu reserve --export` works here, as {login}: sshd refuses the key; {why}"
    if trial["problem"]:
        return "yellow", f"only `gpu reserve --export` works here, as {login}: {trial['problem']}"
    if trial["ends_at_logout"]:
        return "yellow", f"ready as {login}, but tmux and its jobs end at logout: run `loginctl enable-linger` there"
    return "green", f"ready as {login}"


def advice(name: str, facts: OfferedNode, error: GpuError) -> str:
    if isinstance(error, NoPython):
        return f"{error}. Add --python {name}=PATH; the coordinator uses {facts['python']}"
    if isinstance(error, NodeLost | LoginNeeded) and not isinstance(error, StartUpFile | HostKeyChanged):
        return f"{explain(error)}. To say how to get there, add --ssh {name}=LOGIN@HOST"
    return error.cause if isinstance(error, RpcFailed) else str(error)


def explain(error: GpuError) -> str:
    """Return the error's message. It must not advise `gpu doctor`, which logs in only to nodes that are joined."""
    return error.advising("`gpu join` again") if isinstance(error, NoTerminal) else str(error)
