"""Packs a node program into one script, which a bare Python runs from its standard input."""

import importlib.util
import os
import shlex
from functools import cache

from gpucoord.node_programs.common.host import BARE_PYTHON
from gpucoord.node_programs.loader import PACKAGE

# These start often, so a node keeps their compiled code.
CACHED_ON_NODES = ("supervisor", "member_gate", "job_rpc", "travel_rpc", "entry")
# A shell's start-up file may read the script before Python does. If that file has started another shell, this line
# ends that shell before it runs the rest as commands. If the file has read only this line, Python notices that the
# line is missing, and does not wait for the lost bytes.
FIRST_LINE = b"exit 1\n"

_BASE = "common.files common.host common.json_types common.procs"
_RPC = f"{_BASE} common.wire jobs.recipes"
_TMUX = "common.job_environment jobs.inheritance jobs.starting.tmux jobs.starting.tmux_server jobs.unix_groups"
_START = f"{_BASE} {_TMUX} jobs.lease_watch jobs.starting.supervisor_start jobs.sweep_grid jobs.starting.warm_start"
_GATE = f"""
    gate.main {_START} common.coordinator_marker common.wire jobs.preflight jobs.recipes gate.recovery common.commands
    gate.trespass_notice common.public_text common.terms jobs.visible_gpus
"""
_CHECKS = f"{_RPC} common.job_environment jobs.command_check jobs.inheritance jobs.ports jobs.sweep_grid"
_JOB = f"{_CHECKS} jobs.joblog"
_LISTING = """
    project.code_rule project.digests project.git project.listing project.store project.writing common.commands
"""
_PLACE = "project.git_checkout project.travel.place project.travel.run_times project.users"
_COPY = "project.code_copy project.mirror project.origins"
_CONTAINERS = "containers.command containers.engines containers.monitors containers.running containers.stopping"
_STAGE = f"containers.engines jobs.disks user.job_file user.staging user.staging_again project.freezing {_LISTING}"
_STEPS = """
    steps.channel steps.first_node steps.layout steps.main steps.other_node steps.own_job steps.srun steps.srun_options
    steps.task_environment steps.tasks steps.command_line supervisor.batch.batch_signals
"""
# The modules that each program gets. The first one has `main`. A test checks each list against the imports.
PROGRAMS = {
    "probe": """
        probe.main common.compile_in_child probe.health probe.unified_memory probe.nvml probe.smi probe.cgroups
        probe.machine probe.process_use probe.status_file probe.status_text common.public_text probe.socket_proxy
        containers.engines containers.monitors containers.naming jobs.command_check common.host common.json_types
        common.procs common.wire
    """,
    "gate": f"{_GATE} common.compile_in_child",
    "member_gate": f"gate.installed {_GATE}",
    "supervisor": f"""
        supervisor.main supervisor.ending.activity supervisor.child supervisor.console supervisor.ending.kill_tree
        supervisor.host_limits supervisor.memory_scope {_STEPS} supervisor.batch.batch_programs common.real_slurm
        supervisor.ending.failure supervisor.ending.error_text supervisor.batch.batch_script jobs.batch_environment
        supervisor.output_watch supervisor.window_files jobs.disks supervisor.fork_server jobs.starting.warm_start
        supervisor.launch supervisor.shell_syntax supervisor.shells {_JOB} jobs.unix_groups {_CONTAINERS}
        supervisor.job_folder project.freezing project.provenance project.workspace {_LISTING} {_PLACE} {_COPY}
        jobs.slurm_notation jobs.preflight supervisor.cgroups
    """,
    "job_rpc": f"user.job_rpc {_STAGE} {_JOB} jobs.starting.tmux_server project.provenance",
    "travel_rpc": f"user.travel_rpc {_STAGE} {_PLACE} {_CHECKS} project.travel.results project.origins",
    "cleaning": f"user.cleaning {_RPC} {_TMUX} {_LISTING} {_COPY} project.users",
    "entry": f"""
        entry.main entry.commands entry.relay entry.ssh_session entry.sshd entry.vscode entry.window common.commands
        supervisor.ending.activity supervisor.child supervisor.ending.kill_tree supervisor.launch
        supervisor.shell_syntax supervisor.shells {_BASE} common.wire common.job_environment jobs.command_check
        jobs.inheritance jobs.joblog jobs.ports jobs.preflight jobs.sweep_grid jobs.unix_groups supervisor.host_limits
        supervisor.memory_scope supervisor.batch.batch_programs common.real_slurm supervisor.batch.batch_script
        jobs.batch_environment jobs.slurm_notation supervisor.cgroups {_CONTAINERS}
    """,
    "entry_rpc": f"entry.rpc {_BASE} common.wire",
    "recipe_rpc": f"user.recipe_rpc {_RPC}",
    "sweep_rpc": f"user.sweep_rpc jobs.sweep_grid common.wire {_BASE}",
    "join": f"user.join user.authorized_keys project.provenance {_RPC} {_TMUX}",
    "standby": f"standby.main common.terms common.wire {_BASE}",
    "dial": "user.dial",
    "slurm_rpc": f"slurm.login_rpc common.real_slurm {_RPC}",
    "slurm_starter": f"slurm.starter common.real_slurm {_START}",
}


def script(program: str, *, on_channel: bool = True, **args: object) -> str:
    """Return a script that calls the program's `main(**args)`. The arguments must be plain data."""
    sources, main = ascii(sources_of(program)), PROGRAMS[program].split()[0]
    key = f"{program}-{importlib.util.source_hash(sources.encode()).hex()}" if program in CACHED_ON_NODES else None
    return f"{_source('loader')}\nlaunch({sources}, {main!r}, {args!a}, {on_channel}, {key!r})\n"


def python_command(python: str, program: str, script: str) -> tuple[list[str], bytes]:
    """Return a command that runs the script, and the first bytes to write to its standard input.

    The script itself reads whatever follows those bytes. `program` only names the process in `ps`.
    """
    source = script.encode()
    check = f"len(source.readline()) == {len(FIRST_LINE)} or sys.exit(1)"
    run = f'exec(compile(source.read({len(source)}), "<string>", "exec"))'  # so that the source is freed first
    read_and_run = f"import sys; source = sys.stdin.buffer; {check}; {run}"
    return [python, *BARE_PYTHON, "-c", read_and_run, f"gpucoord-{program}"], FIRST_LINE + source


def shell_line(command: list[str]) -> str:
    """Return the command as a line that bash, fish and tcsh all accept. The program may start with `~/`."""
    program = "~/" + shlex.quote(command[0][2:]) if command[0].startswith("~/") else shlex.quote(command[0])
    return f"exec {program} {shlex.join(command[1:])}"


def sources_of(program: str) -> dict[str, str]:
    """Return the source of each module that the program gets, by the module's full name."""
    sources = {f"{PACKAGE}.{name}": _source(name) for name in PROGRAMS[program].split()}
    if program == "probe":
        spec = importlib.util.find_spec("pynvml")
        if spec is None or spec.origin is None:
            raise ModuleNotFoundError("pynvml is missing: install nvidia-ml-py")
        sources["pynvml"] = _read(spec.origin)
    return sources


def _source(name: str) -> str:
    return _read(os.path.join(os.path.dirname(__file__), *name.split(".")) + ".py")


@cache  # this also keeps a running coordinator on one version while its package is upgraded
def _read(path: str) -> str:
    with open(path, encoding="utf-8") as file:
        return file.read()
