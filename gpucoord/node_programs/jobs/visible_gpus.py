"""Changes which GPUs a running reservation sees, when it gives some back or a booking lends some to its jobs.

New windows and sessions read the variables from `lease.json`. A shell that is open already reads a small script, which
is written here, before each command or when it gets SIGURG.
"""

import contextlib
import os
import signal

from gpucoord.node_programs.common import files, job_environment, procs
from gpucoord.node_programs.common.files import Run
from gpucoord.node_programs.common.json_types import LeaseFile

CUDA, NVIDIA = "CUDA_VISIBLE_DEVICES", "NVIDIA_VISIBLE_DEVICES"
START_UP_S = 10  # time for a window's own shell to run its start-up files and set its trap


def write_scripts(prefix: str, label: str, variables: dict[str, str]) -> None:
    """Write a script for each kind of shell. Each acts once, so a value that the user sets afterwards stays.

    The values must be those of `job_environment.of_lease`, which need no quoting.
    """
    cuda, seen = variables[CUDA], f"{label} {variables[NVIDIA]}"
    notice = f"gpu: this shell now sees {f'GPU {cuda}' if cuda else 'no GPU'} of lease {label}"
    values = {CUDA: cuda, NVIDIA: variables[NVIDIA], **job_environment.for_torchrun(len(cuda.split(",")))}

    def lines(form: str) -> str:
        return "".join(form.format(name, f"'{value}'") + "\n" for name, value in values.items())

    say = f"printf '\\n%s\\n' '{notice}'"
    posix = f"if test \"${{__gpu_seen-}}\" != '{seen}'; then __gpu_seen='{seen}'\n{lines('export {}={}')}"
    files.write(f"{prefix}.posix", f'{posix}{say} >&"${{1:-2}}"; fi\n')
    fish = f"if test \"$__gpu_seen\" != '{seen}'; set -g __gpu_seen '{seen}'\n{lines('set -gx {} {}')}"
    files.write(f"{prefix}.fish", f"{fish}{say} >&2; end\n")
    csh = f"if ( ! $?__gpu_seen ) set __gpu_seen\nif ( \"$__gpu_seen\" != '{seen}' ) then\nset __gpu_seen = '{seen}'\n"
    files.write(f"{prefix}.csh", f"{csh}{lines('setenv {} {}')}echo '{notice}' >> /dev/stderr\nendif\n")


def give_back(run: Run, uuids: list[str]) -> dict[str, str]:
    """Take the GPUs from the lease for good, and return its new variables. Refuse if a shell would keep them."""
    lease = run.lease()
    if "all_gpus" not in lease or lease.get("has_old_shells"):
        raise ValueError("it was started by an older gpucoord, whose shells cannot change their GPUs")
    for shell in _shells(run):
        with contextlib.suppress(OSError):
            if not _follows_lease(shell) and set(procs.environment(shell.pid).get(NVIDIA, "").split(",")) & set(uuids):
                raise ValueError(f"a {shell.name} (pid {shell.pid}) was started by hand in it, so exit that first")
    lease["all_gpus"] = [gpu for gpu in lease["all_gpus"] if gpu[1] not in uuids]
    return _apply(run, lease)


def lend(run: Run, kept: list[str]) -> dict[str, str]:
    """Hide all GPUs but the `kept` ones while other leases have them, and return the lease's new variables."""
    lease = run.lease()
    if "all_gpus" not in lease:  # Its open shells are an older gpucoord's, so only new windows can follow.
        lease["all_gpus"], lease["has_old_shells"] = as_pairs(lease["variables"]), True
    lease["lent"] = [gpu[1] for gpu in lease["all_gpus"] if gpu[1] not in kept]
    return _apply(run, lease)


def as_pairs(variables: dict[str, str]) -> list[tuple[str, str]]:
    """Return each GPU as CUDA names it, with its UUID."""
    return list(zip(variables[CUDA].split(","), variables[NVIDIA].split(","))) if variables[CUDA] else []


def _apply(run: Run, lease: LeaseFile) -> dict[str, str]:
    gpus = [gpu for gpu in lease["all_gpus"] if gpu[1] not in lease.get("lent", ())]
    visible = {CUDA: ",".join(gpu[0] for gpu in gpus), NVIDIA: ",".join(gpu[1] for gpu in gpus) or "none"}
    lease["variables"].update(visible)
    write_scripts(run.path(files.GPU_SCRIPTS), str(lease["id"]), visible)
    started = os.stat(run.path("lease.json"))
    run.write("lease.json", lease)
    os.utime(run.path("lease.json"), ns=(started.st_atime_ns, started.st_mtime_ns))  # it says when the lease started
    procs.send_signal(_shells(run), signal.SIGURG)
    return visible


def _shells(run: Run) -> list[procs.Stat]:
    return [stat for pid in run.supervisor_pids() for stat in procs.descendants(pid) if stat.is_interactive_shell]


def _follows_lease(shell: procs.Stat) -> bool:
    """Return whether the shell reads our scripts. One that somebody has started by hand in another shell does not."""
    parent = procs.Stat(shell.parent)
    if shell.catches(signal.SIGURG) or procs.command_line(shell.pid) == procs.command_line(parent.pid):  # a subshell
        return True
    return not parent.is_shell and (shell.name.endswith("csh") or shell.age_s < START_UP_S)  # csh has no trap
