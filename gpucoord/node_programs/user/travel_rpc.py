"""The verbs for a project that travels: take it in and stage its job, and send the job's results back."""

import contextlib
import io
import json
import os
import sys
from collections.abc import Iterator

from gpucoord.node_programs.common import files, wire
from gpucoord.node_programs.common.json_types import (
    Any,
    JobCode,
    Offer,
    Staged,
    StageRefusal,
    SubmittedJob,
    Version,
    WantedResult,
)
from gpucoord.node_programs.project import git_checkout, store, writing
from gpucoord.node_programs.project.digests import Changed, chunks_of, verified
from gpucoord.node_programs.project.freezing import fingerprint
from gpucoord.node_programs.project.listing import OWN_FOLDER
from gpucoord.node_programs.project.store import Store
from gpucoord.node_programs.project.travel import place, results
from gpucoord.node_programs.project.travel.place import Place
from gpucoord.node_programs.user.staging import stage_sent

NOT_ARRIVED = "its files did not arrive"
MOST_REMARKS = 5
FEW_FILES = 100  # a job's start has time to write this many, even on a slow NFS


def receive(token: str, node: str, job: SubmittedJob, from_a_node: bool) -> Staged | StageRefusal:
    """Read an `Offer`, answer with what is lacking here, read that, and stage the job."""
    wire.send(is_ready=True)
    offer: Offer = json.loads(_read_whole())
    offered = (*offer["code"].items(), *offer["data"].items(), *offer["submodules"].items())
    if odd := [path for path, digest in offered if "\0" in digest or not _is_in_project(path)]:
        return {"problem": f"{odd[0]!r} is not a path in the project: rename it", "summary": NOT_ARRIVED}
    os.umask(job["umask"])
    root = place.root_for(offer["sent"]["root"], f"{job['account']} {job['env'].get('GPU_USER', '')}")
    kept, broken = Store.of(root), _drop_broken_links(offer, root)
    here = Place(root, kept)
    try:
        code = _take_in(offer, here, kept, job)
    except Changed as error:
        return {
            "problem": f"{error.args[0]} changed while it was sent: try again",
            "summary": NOT_ARRIVED,
        }
    except OSError as error:
        problem = f"the project cannot be written to {root} ({error.strerror}): free some space there"
        return {"problem": problem, "summary": files.why_unwritable(error), "is_unwritable": True}
    store.tidy_once_a_day()
    staged = stage_sent(token, node, job, code, from_a_node)
    if "problem" not in staged:
        staged["remarks"] = [
            *(
                f"{path} was not sent, because it is a link out of the project. --include sends a linked folder"
                for path in broken
            ),
            *(
                f"your {path} replaces a job's file on {node}, and that is now {name}"
                for path, name in here.set_aside.items()
            ),
        ][:MOST_REMARKS]
    return staged


def _is_in_project(path: str) -> bool:
    parts = path.split("/")
    return "\0" not in path and {"", ".", "..", ".git", OWN_FOLDER}.isdisjoint(parts)


def _take_in(offer: Offer, here: Place, kept: Store, job: SubmittedJob) -> JobCode:
    version: Version = {"code": offer["code"], "data": offer["data"]}
    previous, commits = kept.latest(), git_checkout.commits_of(offer)
    with here.locked():
        here.remove_old_arrivals()
        data = here.lacking_data(version["data"], offer["fetched"])
        new_commits = here.lacking_commits(commits)
    # The place is not locked while files arrive, because that can take long, and other jobs must be able to start.
    new_code = store.lacking(version, previous)
    new_data = [path for path in data if not here.has_arrived(path, version)]
    wire.send(paths=[*new_code, *new_data], commits=new_commits)
    version_id = kept.add(version, previous, lambda path: _read_whole())
    for path in new_data:
        here.let_arrive(path, version, verified(path, version["data"][path], _read()))
    packs = {inner: _read_whole() for inner in new_commits}
    diff = _read_whole()
    if job["code_mode"] == "snapshot":
        kept.keep(version_id, as_snapshot=True)
    code: JobCode = {
        "root": here.root,
        "inner": offer["inner"],
        "store": kept.name,
        "mode": job["code_mode"],
        "version": version_id,
        "copy": job["copy"],
        "commit": offer["commit"],
        "submodules": offer["submodules"],
        "branch": offer["branch"],
        "dirty": offer["dirty"],
        "diff": kept.add_diff(diff),
        "changed": [],
        "fingerprint": fingerprint(offer["code"], offer["commit"]),
        "sent": offer["sent"],
    }
    with here.locked():
        for inner, pack in packs.items():
            git_checkout.add_commit(os.path.join(here.root, inner), commits[inner], pack)
        data = here.lacking_data(version["data"], offer["fetched"]) if data else []
        here.put_arrived(data, version, lasting={*offer["included"], *offer["fetched"]})
        here.remove_other_data(version)
        if len(new_code) > FEW_FILES and not here.users.are_there_others() and (stored := kept.version(version_id)):
            differing = [path for path, digest in version["code"].items() if here.digests.of(path) != digest]
            here.put_code(stored, differing, code)
        here.link_ignored_files_of(offer["sent"]["root"])
    kept.note_latest_job(code)
    return code


def _drop_broken_links(offer: Offer, root: str) -> list[str]:
    """Leave out each link that leads out of the project to something that this node lacks. Return their paths."""
    broken = []
    for digests in (offer["code"], offer["data"]):
        for path, target in [(path, digest[1:]) for path, digest in digests.items() if digest[0] == "l"]:
            leads_to = os.path.normpath(os.path.join(root, os.path.dirname(path), target))
            if not (writing.stays_inside(path, target) or os.path.exists(leads_to)):
                del digests[path]
                broken.append(path)
    return broken


def _read() -> Iterator[bytes]:
    while (frame := wire.read_frame(sys.stdin.buffer))[0] == wire.CONTENT:
        yield frame[1]


def _read_whole() -> bytes:
    return b"".join(_read())


def send_results(token: str, node: str, label: str, wanted: list[str], seconds: float | None) -> dict[str, bool] | None:
    """Answer with the job's results, read which of them to send, and send each as frames."""
    found = results.find(token, label, wanted, seconds)
    if found is None:
        return {"has_not_run": True}
    wire.send(**found)
    requests: list[WantedResult] = json.loads(_read_whole())
    with open(1, "wb", closefd=False) as output:
        for request in requests:
            path = os.path.join(found["root"], request["source"])
            trouble = "" if request["kind"][0] == "l" else _send_file(path, request, output)
            output.write(wire.frame(wire.END_OF_CONTENT, trouble.encode()))
    return None


def _send_file(path: str, request: WantedResult, output: io.BufferedWriter) -> str:
    """Return why the file did not go whole, or "". Half of a checkpoint must not look like a whole one."""
    try:
        with open(path, "rb", buffering=0) as file:
            file.seek(request["offset"])
            for chunk in chunks_of(file.fileno(), request["size"] - request["offset"]):
                output.write(wire.frame(wire.CONTENT, chunk))
            now = os.fstat(file.fileno())
    except (FileNotFoundError, PermissionError, IsADirectoryError) as error:
        return str(error.strerror)
    return "" if (now.st_size, now.st_mtime_ns) == (request["size"], request["mtime_ns"]) else wire.STILL_WRITTEN


def main(verb: str, args: dict[str, Any], state_home: str | None) -> None:
    with contextlib.suppress(EOFError):  # The link is cut, so nobody waits for an answer.
        wire.answer_call((receive, send_results), verb, args, state_home)
