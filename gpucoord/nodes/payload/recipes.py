"""What stays of a job's file when it has failed, for `gpu retry`: all but the variables that look like secrets."""

from __future__ import annotations

import contextlib
import json
import os
import re
import time
from typing import Any

from . import files

KEPT_S = 30 * 86400
SECRET_NAME = (
    r"(?i)(^|_)(TOKEN|KEY|PASS|PW|PAT|AUTH|COOKIE|DSN)S?($|_|\d)|TOKEN$|KEY$|SECRET|PASSW|PASSPHRASE|CREDENTIAL|WEBHOOK"
)
SECRET_VALUE = r"://[^/\s]*@|PRIVATE KEY"


def retire(job_path: str, keep_recipe: bool) -> None:
    """Remove a job file. A full disk costs the recipe, and nothing else."""
    path = _beside(job_path)
    with contextlib.suppress(OSError, ValueError):
        job = files.read_json(job_path) if keep_recipe else None
        if job:
            secrets = [k for k, v in job["env"].items() if re.search(SECRET_NAME, k) or re.search(SECRET_VALUE, v)]
            env = {name: value for name, value in job["env"].items() if name not in secrets}
            files.make_private_dir(os.path.dirname(path))
            files.write(path, json.dumps(dict(job, env=env, secrets=secrets)))
            _remove_old(os.path.dirname(path))
        elif not keep_recipe:
            files.remove(path)
    files.remove(job_path)


def revive(job_path: str, env: dict[str, str]) -> tuple[dict[str, Any] | None, list[str]]:
    """The job, with its secrets taken from `env`; and the names of those that are not there."""
    job = files.read_json(job_path) or files.read_json(_beside(job_path))
    if job is None:
        return None, []
    secrets = job.pop("secrets", [])
    job["env"].update((name, env[name]) for name in secrets if name in env)
    return job, [name for name in secrets if name not in env]


def _beside(job_path: str) -> str:
    return os.path.join(os.path.dirname(os.path.dirname(job_path)), "recipes", os.path.basename(job_path))


def _remove_old(folder: str) -> None:
    for entry in list(os.scandir(folder)):
        if entry.stat().st_mtime < time.time() - KEPT_S:
            files.remove(entry.path)
