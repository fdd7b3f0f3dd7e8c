"""Checks that a job can run on this node, and leaves its file here."""

import os

from gpucoord.node_programs.common.job_environment import share_problem
from gpucoord.node_programs.common.json_types import (
    DirectoryProof,
    JobCode,
    JobFile,
    Staged,
    StageRefusal,
    SubmittedJob,
)
from gpucoord.node_programs.jobs import command_check, disks
from gpucoord.node_programs.project.writing import roots_of
from gpucoord.node_programs.user import job_file
from gpucoord.node_programs.user.staging_again import stage_again


def stage(
    token: str, node: str, job: SubmittedJob, proof: DirectoryProof | None, otherwise: str, dry_run: bool
) -> Staged | StageRefusal:
    """Check that the job can run here, and write its file.

    `proof` shows that the job's directory is the same one that the client sees. It is None if the client is on this
    node. If the directory is not the same, `otherwise` says what to do: "refuse" the job, use the "path" anyway, or use
    the "login" environment in `job["chdir"]` or in the home.
    """
    if "again" in job:
        return stage_again(token, node, job, dry_run, proof)
    directory = job["directory"] or ""
    shared = bool(directory) and job_file.is_same_directory(directory, proof)
    if not shared and otherwise == "refuse":
        if refused := _check_engine_elsewhere(job):
            return refused
        would_run = bool(directory) and _would_run_elsewhere(token, node, job, proof)
        return {**job_file.refusal(job_file.UNSHARED), "unshared": True, "would_run": would_run}
    with_login = not shared and otherwise == "login"
    if with_login:
        directory = os.path.normpath(os.path.join(os.path.expanduser("~"), os.path.expanduser(job["chdir"] or "")))
    kept = job_file.for_this_node(job, directory, with_login, is_remote=proof is not None)
    refused = _check_share(job, kept) or _add_engine(job, kept) or job_file.check_command(kept)
    refused = refused or job_file.add_code(kept, job["code_mode"] if shared else "live", job["copy"], dry_run)
    refused = refused or job_file.write(token, node, kept, dry_run)
    return refused or {
        "directory": directory,
        "shared": shared,
        "code": job_file.fingerprint_of(kept),
        "disk": None if shared else disks.identify(directory),
    }


def stage_sent(token: str, node: str, job: SubmittedJob, code: JobCode, from_a_node: bool) -> Staged | StageRefusal:
    """Write the file of a job whose project has just arrived."""
    if "again" in job:
        return stage_again(token, node, job, dry_run=False, sent=code)
    kept = job_file.for_this_node(job, code["root"], with_login=not from_a_node, is_remote=True)
    job_file.move_to_place(kept, code, roots_of(code["sent"]["root"], code["sent"]["directory"], code["inner"]))
    refused = _check_share(job, kept) or _add_engine(job, kept) or job_file.check_command(kept)
    refused = refused or job_file.write(token, node, kept)
    return refused or {
        "directory": kept["directory"],
        "shared": False,
        "was_sent": True,
        "code": job_file.fingerprint_of(kept),
        "disk": disks.identify(code["root"]),
    }


def _would_run_elsewhere(token: str, node: str, job: SubmittedJob, proof: DirectoryProof | None) -> bool:
    """Whether --anywhere would get the job to run here. A program with a relative path comes with the project."""
    program = (job["command"] or [""])[0]
    if job.get("may_travel") and "container" in job:
        return True
    if job.get("may_travel"):
        return ("/" in program and not os.path.isabs(program)) or bool(command_check.find(program, "/", job["env"]))
    return "problem" not in stage(token, node, job, proof, "path", dry_run=True)


def _add_engine(job: SubmittedJob, kept: JobFile) -> StageRefusal | None:
    return job_file.add_engine(kept, job.get("has_gpus", True))


def _check_engine_elsewhere(job: SubmittedJob) -> StageRefusal | None:
    """Refuse before the project is sent. The job would have either the client's variables or those of a login."""
    if "container" not in job:
        return None
    trials = (job_file.for_this_node(job, "/", with_login, is_remote=True) for with_login in (False, True))
    return _add_engine(job, next(trials)) and _add_engine(job, next(trials))


def _check_share(job: SubmittedJob, kept: JobFile) -> StageRefusal | None:
    problem = share_problem(kept["env"]) if job.get("share") else None  # the node's start-up files may be the cause
    return job_file.refusal(problem) if problem else None
