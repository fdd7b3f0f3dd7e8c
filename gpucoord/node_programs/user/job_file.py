"""The steps that make a job's file on this node: its environment, its code, the checks, and writing it."""

import contextlib
import os

from gpucoord.node_programs.common import files, host
from gpucoord.node_programs.common.job_environment import OF_THE_MACHINE, OF_THE_TERMINAL
from gpucoord.node_programs.common.json_types import (
    CodeMode,
    DirectoryProof,
    JobCode,
    JobFile,
    StageRefusal,
    SubmittedJob,
)
from gpucoord.node_programs.containers import engines
from gpucoord.node_programs.jobs import command_check, inheritance, sweep_grid
from gpucoord.node_programs.project.freezing import CannotFreeze, freeze
from gpucoord.node_programs.project.store import Store
from gpucoord.node_programs.project.writing import moved_paths

KEPT = (
    *("command", "umask", "inherits", "foreground", "starts", "restart", "sweep"),
    *("nodes", "peers", "peer_key", "port", "ports", "placeholders", "awaits"),
)
CANNOT_RUN, UNSHARED = "the job's command cannot be run there", "it does not share this directory"


def for_this_node(job: SubmittedJob, directory: str, with_login: bool, is_remote: bool) -> JobFile:
    kept: JobFile = {key: value for key, value in job.items() if key in KEPT}  # type: ignore[assignment]
    if "container" in job:
        kept["container"] = job["container"].copy()
    if "batch" in job:
        kept["batch"] = job["batch"].copy()
    env, export = job["env"], job["batch"]["export"] if "batch" in job else "all"
    if export != "all":
        env = login_environment(_before_login()) if export == "login" else {}
        env.update((name, value) for name, value in job["env"].items() if name.startswith(("SLURM_", "GPU_USER")))
    elif with_login:
        env = login_environment()
        env.update((name, value) for name, value in job["env"].items() if name in ("TERM", "GPU_USER"))
        kept.update({"login": True, "inherits": inheritance.describe()})
    elif is_remote:
        env = {name: value for name, value in env.items() if name not in OF_THE_MACHINE}
        env.update((name, os.environ[name]) for name in OF_THE_MACHINE if name in os.environ)
    env = dict({name: value for name, value in env.items() if name not in OF_THE_TERMINAL}, **job["extra_env"])
    name_owner(env, job["account"])
    kept.update({"directory": directory, "env": env, "given": [*job["extra_env"]], "user": job["env"].get("GPU_USER")})
    return kept


def name_owner(env: dict[str, str], account: str | None) -> None:
    """Set $GPU_USER if the login has another name than the member, because several members may share it."""
    if account and account != host.user_name(os.getuid()):
        env["GPU_USER"] = env.get("GPU_USER") or account


def add_code(job: JobFile, mode: CodeMode, copy: str, dry_run: bool) -> StageRefusal | None:
    """Add to the job what its code is now."""
    try:
        if command := job["command"]:
            job["code"] = freeze(job["directory"], command, mode, copy, dry_run)
    except CannotFreeze as error:
        return refusal(str(error), "its code cannot be kept there")
    except OSError as error:
        return _unwritable(error)
    return None


def move_to_place(job: JobFile, code: JobCode, roots: set[str]) -> None:
    """Make the job run in the place that its project was sent to. `roots` are the project's other paths."""
    root = code["root"]
    job["code"], job["directory"] = code, os.path.normpath(os.path.join(root, code["inner"]))
    job["command"] = [moved_paths(word, roots, root) for word in job["command"] or ()]
    if batch := job.get("batch"):
        batch["submit_dir"] = job["directory"]
        batch["input"], batch["output"], batch["error"] = (
            moved_paths(path, roots, root) for path in (batch["input"], batch["output"], batch["error"])
        )
    if container := job.get("container"):
        container["image"] = moved_paths(container["image"], roots, root)
        container["mounts"] = [moved_paths(path, roots, root) for path in container["mounts"]]
    for name in {"PYTHONPATH", *job.get("given", ())} & job["env"].keys():
        job["env"][name] = moved_paths(job["env"][name], roots, root)
    os.makedirs(job["directory"], exist_ok=True)


def add_engine(job: JobFile, has_gpus: bool) -> StageRefusal | None:
    """If the job has an image, add the engine that will run it."""
    if container := job.get("container"):
        try:
            container["engine"] = engines.choose(container["image"], has_gpus, engines.environment(job, job["env"]))
        except engines.NoEngine as error:
            return {**refusal(str(error)), "lacks_engine": True}
    return None


def _check_container_files(job: JobFile) -> StageRefusal | None:
    image = job["container"]["image"]
    if "/" in (job["directory"], *engines.mounts_of(job)):
        return refusal("a container cannot have the node's / as its own: use another directory", "it cannot mount /")
    is_fixed_file = engines.is_file(image) and not ("sweep" in job and sweep_grid.has_placeholder(job["sweep"], image))
    needed = {"--image": [engines.path_in(job, image)] if is_fixed_file else [], "--mount": engines.mounts_of(job)}
    for flag, paths in () if job["awaits"] else needed.items():
        if missing := [path for path in paths if not os.path.exists(path)]:
            return refusal(f"there is no {missing[0]}: check {flag}", f"the job's {flag} is not there")
    return None


def _check_interpreter(job: JobFile) -> StageRefusal | None:
    program = "".join(job["batch"]["script"].partition("\n")[0][2:].split()[:1])
    if command_check.find(os.path.join(".", program), job["directory"], job["env"]):
        return None
    problem = f"the script's #! line names {program!r}, and there is no such program: write #!/bin/bash, or a full path"
    return refusal(problem, CANNOT_RUN)


def check_command(job: JobFile) -> StageRefusal | None:
    directory, command = job["directory"], job["command"]
    if not os.path.isdir(directory) or not os.access(directory, os.X_OK):
        return refusal(f"there is no directory {directory} to enter", "the job's directory is not there")
    if not command:
        return None
    if "batch" in job:
        return _check_interpreter(job)
    if "container" in job:  # Only the image knows its programs.
        return _check_container_files(job)
    # The submitted code is put in place only when the job starts, so a program in it is checked by its digest.
    if digest := _digest_in_version(job, command[0]):
        problem = f"{command[0]} is not executable: run chmod +x on it" if digest[0] == "f" else None
        return refusal(problem, CANNOT_RUN) if problem else None
    may_appear_later = job["awaits"] and "/" in command[0]
    is_parameter = "sweep" in job and sweep_grid.has_placeholder(job["sweep"], command[0])
    problem = None if may_appear_later or is_parameter else command_check.problem(command, directory, job["env"])
    if problem and "/" in command[0] and not os.path.isabs(command[0]) and "sent" in job.get("code", {}):
        problem = f"{command[0]} is not there, because environments and ignored files are not sent. Let a job make it"
    return refusal(problem, CANNOT_RUN) if problem else None


def _digest_in_version(job: JobFile, program: str) -> str | None:
    code = job.get("code")
    if not (code and code["version"] and "/" in program and ("sent" in code or code["mode"] == "snapshot")):
        return None
    version = Store(code["store"]).version(code["version"]) or {}
    path = os.path.relpath(os.path.join(code["root"], code["inner"], program), code["root"])
    return version.get("code", {}).get(path) or version.get("data", {}).get(path)


def write(token: str, node: str, job: JobFile, dry_run: bool = False) -> StageRefusal | None:
    path = files.job_path(token, node)
    try:
        if not dry_run:
            files.make_private_dir(os.path.dirname(path))
            files.write_job(path, job)
    except OSError as error:
        return _unwritable(error)
    return None


def fingerprint_of(job: JobFile) -> str | None:
    return job["code"].get("fingerprint") if "code" in job else None


def _unwritable(error: OSError) -> StageRefusal:
    why = f"{host.state_dir()} cannot be written to ({error.strerror}): free some space, as with `gpu clean`"
    return {**refusal(why, files.why_unwritable(error)), "is_unwritable": True}


def refusal(problem: str, summary: str | None = None) -> StageRefusal:
    return {"problem": problem, "summary": summary or problem}


def is_same_directory(directory: str, proof: DirectoryProof | None) -> bool:
    try:
        # Opening the directory makes an NFS client ask its server again.
        fd = os.open(directory, os.O_RDONLY | os.O_DIRECTORY)
    except OSError:
        return False
    try:
        if proof is None:
            return True
        if "marker" in proof:
            return os.path.lexists(os.path.join(directory, proof["marker"]))
        stat = os.fstat(fd)
        return [stat.st_ino, stat.st_ctime_ns] == proof["stat"]
    finally:
        os.close(fd)


def _before_login() -> dict[str, str]:
    """Return what sshd would give a login shell. This process may be the client, which has its user's variables."""
    env = {name: os.environ[name] for name in (*OF_THE_MACHINE, "LANG") if name in os.environ}
    return dict(env, PATH="/usr/local/bin:/usr/bin:/bin", SHELL=host.login_shell())


def login_environment(start: dict[str, str] | None = None) -> dict[str, str]:
    import subprocess  # imported here, because most jobs bring their own environment

    shell, marker = host.login_shell(), "GPUCOORD-ENVIRONMENT"
    question = f"echo {marker}; exec env -0"
    with contextlib.suppress(OSError, subprocess.TimeoutExpired):
        output = subprocess.run(
            ["-" + os.path.basename(shell), "-c", question],
            executable=shell,
            input=f"{question}\n".encode(),  # for another shell, if the profile runs `exec zsh`
            capture_output=True,
            env=start,
            timeout=15,
        ).stdout
        pairs = (entry.partition("=") for entry in os.fsdecode(output).partition(marker + "\n")[2].split("\0"))
        return {name: value for name, equals, value in pairs if equals} or dict(start or os.environ)
    return dict(start or os.environ)
