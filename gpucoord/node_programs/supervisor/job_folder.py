"""The folder that a job runs in, from the supervisor's side: it has the submitted code, and what ran is recorded."""

import contextlib
import os

from gpucoord.node_programs.common.files import Run
from gpucoord.node_programs.common.json_types import JobFile
from gpucoord.node_programs.jobs.joblog import LogWriter, remark
from gpucoord.node_programs.project import provenance
from gpucoord.node_programs.project.freezing import freeze
from gpucoord.node_programs.project.workspace import CodeIsGone, Workspace
from gpucoord.node_programs.supervisor.launch import CannotStart


class JobFolder:
    def __init__(self, run: Run, job: JobFile, log: LogWriter) -> None:
        self._run, self._job, self._log = run, job, log
        self._workspace: Workspace | None = None  # A job without one runs whatever is in its directory.

    def enter(self, command: list[str], env: dict[str, str]) -> list[str]:
        """Prepare the folder, and put it in $PWD. Return the command as it must be there."""
        code = self._job.get("code")
        if not (code and code["version"] and ("sent" in code or os.path.isdir(code["root"]))):
            # A job with --live records the commit and the diff that it finds as it starts.
            if code and code["mode"] == "live" and code["dirty"] is not None:
                with contextlib.suppress(OSError):
                    self._job["code"] = freeze(self._job["directory"], command, "live", code["copy"])
            provenance.record(self._run, self._job, command, None, [])
            return command
        try:
            workspace = self._workspace = Workspace(self._run, self._job)
        except CodeIsGone:
            raise CannotStart(
                "its submitted code is no longer kept there. `gpu retry` takes the code as it is"
            ) from None
        provenance.record(self._run, self._job, command, workspace.copy, workspace.changed)
        if folders := ", ".join(workspace.unsearchable[:5]):
            news = (
                f"it runs in a copy of its code, which has no search of folders, so these are only links: {folders}. "
            )
            news += "If a library must find them from above, run the job with --live"
            self._log.write(*remark(self._job, news))
        workspace.adjust(env)
        env["PWD"] = workspace.directory
        return list(map(workspace.moved, command))

    def watch(self) -> None:
        if self._workspace:
            self._workspace.watch()

    def leave(self) -> None:
        """Do this before the lease ends, so that the next job and `gpu wait` find all results in the real directory."""
        for news in self._workspace.close() if self._workspace else ():
            self._log.write(*remark(self._job, news))
