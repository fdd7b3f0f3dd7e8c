"""Makes the file of a retry from the recipe of the earlier job."""

import os
import re

from gpucoord.node_programs.common import files
from gpucoord.node_programs.common.job_environment import OF_THE_MACHINE, OF_THE_TERMINAL, OLDER_TORCH, share_problem
from gpucoord.node_programs.common.json_types import (
    CarriedJob,
    DirectoryProof,
    JobCode,
    JobFile,
    Staged,
    StageRefusal,
    SubmittedJob,
)
from gpucoord.node_programs.jobs import disks, inheritance, ports, recipes
from gpucoord.node_programs.project.store import Store
from gpucoord.node_programs.project.writing import roots_of
from gpucoord.node_programs.user import job_file

# A retry sets these anew.
OF_THE_REQUEST = ("foreground", "starts", "restart", "nodes", "peers", "peer_key", "port", "ports", "awaits")
NO_LONGER_KEPT = "the code that it had is not kept there: retry it on the node where it ran, or submit it again"


def stage_again(
    token: str,
    node: str,
    job: SubmittedJob,
    dry_run: bool,
    proof: DirectoryProof | None = None,
    sent: JobCode | None = None,
) -> Staged | StageRefusal:
    """Stage an earlier lease's job as it was, whatever directory and environment the client has now.

    Its code is taken as it is now, unless it is a snapshot. `sent` is that code, if it has just arrived.
    """
    again = job["again"]
    kept = recipes.read(files.job_path(again["token"], node))
    carried = again.get("carried")
    if kept is not None:
        staged: Staged | StageRefusal = {"directory": kept["directory"], "shared": True}
    elif carried:
        kept = _adapted_to_this_node(carried, job["account"])
        staged = _check_carried_directory(kept, carried, node, proof)
    else:
        return job_file.refusal("its command is no longer kept: submit it again with `gpu run`")
    staged = _take_sent_code(kept, sent) if sent else _unless_it_must_travel(kept, job, staged)
    if "problem" in staged:
        return staged
    secrets = [name for name in kept.pop("secrets", []) if name not in job["extra_env"]]
    available = dict(job_file.login_environment() if secrets and kept.get("login") else {}, **job["env"])
    available.update((name, os.environ[name]) for name in OF_THE_MACHINE if name in os.environ)
    missing = [name for name in secrets if name not in available and name not in OF_THE_MACHINE]
    if missing:
        problem = (
            f"it had {', '.join(missing)}, and secrets are not kept. Export each in this shell first, "
            f"or run it with an empty one: -e {missing[0]}="
        )
        return job_file.refusal(problem, "a secret variable of the job is missing")
    kept["env"].update({name: available[name] for name in secrets if name in available}, **job["extra_env"])
    if job.get("share") and share_problem(kept["env"]):
        return job_file.refusal(
            f"it had {OLDER_TORCH}, so PyTorch would ignore the limit of a --share. "
            "Take a whole GPU with -g 1, or submit it with `gpu run` and without that variable"
        )
    if mismatch := _port_problem(kept, ports.wanted_by(job)):
        return job_file.refusal(mismatch, "its command does not fit its --port")
    for key in OF_THE_REQUEST:
        kept.pop(key, None)  # type: ignore[misc]
    kept.update({key: value for key, value in job.items() if key in OF_THE_REQUEST})  # type: ignore[typeddict-item]
    kept["given"] = [*kept.get("given", ()), *job["extra_env"]]
    if "sweep" in kept:
        kept["sweep"]["members"] = again["members"]
    if "container" in job:  # The retry has a new --image.
        earlier = kept["container"]["mounts"] if "container" in kept else []
        kept["container"] = {"image": job["container"]["image"], "mounts": job["container"]["mounts"] or earlier}
    refused = job_file.add_engine(kept, job.get("has_gpus", True))
    refused = refused or (None if sent else _renew_code(kept, job, dry_run)) or job_file.check_command(kept)
    return refused or job_file.write(token, node, kept, dry_run) or {**staged, "code": job_file.fingerprint_of(kept)}


def _port_problem(kept: JobFile, wanted: list[int]) -> str | None:
    """Return why the earlier command would not listen on the retry's ports."""
    placeholders, command = kept.get("placeholders", {}), " ".join(kept.get("command") or ())
    for position, port in enumerate(ports.wanted_by(kept)):
        name = ports.name_of(position)
        if name in placeholders and position >= len(wanted):
            return f"its command has {{{name}}}, and no --port is left for that: add --port auto"
        is_now_automatic = port and port not in wanted and wanted[position : position + 1] == [ports.AUTO]
        if is_now_automatic and re.search(rf"\b{port}\b", command):
            return f"its command names port {port}: submit it with `gpu run --port auto`, and {{{name}}} in that place"
    return None


def _keeps_its_code(kept: JobFile, job: SubmittedJob) -> bool:
    return job["code_mode"] == "snapshot" or ("code" in kept and kept["code"]["mode"] == "snapshot")


def _unless_it_must_travel(kept: JobFile, job: SubmittedJob, staged: Staged | StageRefusal) -> Staged | StageRefusal:
    """Ask for the project if it was sent before, or if --on names a node that has only a directory of the same path."""
    code, carried = kept.get("code"), job["again"].get("carried")
    if not (code and code["version"]):
        return staged
    sent = code.get("sent")
    if sent and _keeps_its_code(kept, job):
        is_here = os.path.isdir(code["root"])
        same: Staged = {"directory": kept["directory"], "shared": False, "was_sent": True, "sent_as": sent["id"]}
        return {**same, "disk": disks.identify(code["root"])} if is_here else job_file.refusal(NO_LONGER_KEPT)
    is_moved = carried and carried["is_named"] and ("problem" in staged or not staged["shared"])
    if not (sent or is_moved) or _keeps_its_code(kept, job):
        return staged
    where = sent["directory"] if sent else kept["directory"]
    problem = f"its project must be sent: run `gpu retry` on the machine that has {where}"
    return {
        **job_file.refusal(
            problem + (", or add --snapshot for the code that it had" if sent else ""), "its project is not there"
        ),
        "needs_project": {"sent_as": sent["id"] if sent else None, "command": kept["command"] or []},
    }


def _take_sent_code(kept: JobFile, sent: JobCode) -> Staged | StageRefusal:
    old = kept["code"]
    sent["mode"] = old["mode"]
    job_file.move_to_place(kept, sent, roots_of(old["root"], kept["directory"], old["inner"]))
    return {"directory": kept["directory"], "shared": False, "was_sent": True, "disk": disks.identify(sent["root"])}


def _renew_code(kept: JobFile, job: SubmittedJob, dry_run: bool) -> StageRefusal | None:
    code = kept.get("code")
    if kept.get("frozen"):  # Its directory is a snapshot that 0.8 made.
        return None
    if not _keeps_its_code(kept, job):
        mode = code["mode"] if code else "live" if kept.get("login") else "frozen"
        return job_file.add_code(kept, mode, job["copy"], dry_run)
    if not (code and code["version"] and Store(code["store"]).version(code["version"])):
        return job_file.refusal(NO_LONGER_KEPT)
    if code["mode"] != "snapshot":
        code["mode"], code["copy"] = "snapshot", job["copy"]
    if not dry_run:
        Store(code["store"]).keep(code["version"], as_snapshot=True)
    return None


def _adapted_to_this_node(carried: CarriedJob, account: str | None) -> JobFile:
    """Return another node's job file as `stage` would have written it here."""
    job = carried["job"]
    given, env = job.get("given", []), job["env"]
    if job.get("login"):
        job["env"] = job_file.login_environment()
        job["env"].update((name, value) for name, value in env.items() if name in (*given, "TERM", "GPU_USER"))
        job["env"] = {name: value for name, value in job["env"].items() if name not in OF_THE_TERMINAL or name in given}
        job["secrets"] = [name for name in job.get("secrets", []) if name in given]
        job["inherits"] = inheritance.describe()
        if (job["directory"] + "/").startswith(carried["home"] + "/"):
            job["directory"] = os.path.expanduser("~") + job["directory"][len(carried["home"]) :]
    else:
        job["env"] = {name: value for name, value in env.items() if name not in OF_THE_MACHINE or name in given}
        job["env"].update((name, os.environ[name]) for name in OF_THE_MACHINE if name in os.environ.keys() - given)
    job_file.name_owner(job["env"], account)
    return job


def _check_carried_directory(
    job: JobFile, carried: CarriedJob, node: str, of_client: DirectoryProof | None
) -> Staged | StageRefusal:
    """Like `gpu run`, use a directory that only has the same path if its owner has named this node."""
    directory, proof = job["directory"], carried["proof"]
    if node in carried["checked_on"]:
        return {"directory": directory, "shared": True}
    if proof and job_file.is_same_directory(directory, proof):
        return {"directory": directory, "shared": True, "disk": carried["disk"]}
    if carried["is_named"] and not proof and job_file.is_same_directory(directory, of_client):
        return {"directory": directory, "shared": True}  # Its old node is down, but the client has this directory too.
    is_there = os.path.isdir(directory)
    if job.get("frozen") and not is_there:
        return job_file.refusal("its snapshot is not there: submit it again with `gpu run`", job_file.UNSHARED)
    if not (carried["is_named"] and is_there):
        return {**job_file.refusal(job_file.UNSHARED), "unshared": True, "would_run": is_there}
    return {"directory": directory, "shared": False, "disk": disks.identify(directory)}
