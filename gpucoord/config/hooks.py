"""Building hooks from the [[hooks]] tables, and finding their URLs and signing keys. No error here quotes a value.

`keys.py` has checked each value already. A URL or a key comes from the config, a variable or a file.
"""

import base64
import os
import re
import shlex
import shutil
import sys
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from gpucoord.common.errors import BadRequest
from gpucoord.common.strings import commas
from gpucoord.common.text_files import decode_text
from gpucoord.model.settings import Hook, Secret

KINDS = ("slack", "discord", "apprise", "json", "command")
KINDS_WITH_KEY = {"url": ("slack", "discord", "apprise", "json"), "secret": ("json",), "command": ("command",)}
LONGEST_TIMEOUT_S = 600
APPRISE_TIMEOUT_S = 30.0  # Apprise takes a while to load, and mail servers are slow.
APPRISE = "apprise>=2.4"
LONGEST_URL = 2000
BASE64_PREFIX = "whsec_"  # Standard Webhooks marks a key in base64 with this


def build_hooks(tables: list[dict[str, Any]]) -> Iterator[Hook]:
    import hashlib  # not earlier, because `coordinator/memory.py` must be the first to load it

    seen: Counter[str] = Counter()
    for number, table in enumerate(tables, 1):
        where, kind, name = f"hooks[{number}]", table.get("kind"), table.get("name")
        if not kind:
            raise BadRequest(f"{where}.kind is missing: make it one of {commas(KINDS)}")
        for key in table:
            if kind not in KINDS_WITH_KEY.get(key.partition("_")[0], KINDS):
                raise BadRequest(f"{where}.{key} does not go with the kind {kind}: leave it out, or change the kind")
        url, secret = _secret(table, "url", where), _secret(table, "secret", where)
        if kind == "command" and "command" not in table:
            raise BadRequest(f'{where}.command is missing: add command = ["program"]')
        if kind != "command" and not url:
            raise BadRequest(f"{where}.url is missing: add url, url_file or url_env")
        if url and url.text:
            _reveal(url, _check_for(kind))
        # The ledger files waiting messages under this identity, so it must not change when other hooks are edited.
        identity = name or repr((kind, url and (url.text, url.env, url.file), table.get("command")))
        seen[identity] += 1
        if name and seen[name] > 1:
            raise BadRequest(f"{where}.name: another hook has that name, so choose a new one")
        destination = "hook " + hashlib.sha256(f"{identity} {seen[identity]}".encode()).hexdigest()[:16]
        options = {key: table[key] for key in ("command", "events", "users", "timeout") if key in table}
        if kind == "apprise":
            options.setdefault("timeout", APPRISE_TIMEOUT_S)
        yield Hook(destination, f"hook {name}" if name else f"{where} ({kind})", kind, url, secret, **options)


def _secret(table: dict[str, Any], stem: str, where: str) -> Secret | None:
    keys = (stem, f"{stem}_env", f"{stem}_file")
    given = [key for key in keys if key in table]
    if len(given) > 1:
        raise BadRequest(f"{where}.{given[1]}: there is a {given[0]} already, so keep one of the two")
    return Secret(f"{where}.{given[0]}", *map(table.get, keys)) if given else None


def check_url(url: str) -> str:
    try:
        parts = urlsplit(url)
        if re.fullmatch(r"[!-~]+", url) and parts.scheme in ("http", "https") and parts.hostname and parts.port != 0:
            return url
    except ValueError:
        pass
    raise BadRequest("expected one whole URL, starting with https:// or http://, with no spaces")


def check_apprise_url(url: str) -> str:
    """Only Apprise knows what each service needs, and it is asked in a process of its own."""
    if not re.fullmatch(r"[A-Za-z0-9]{2,32}://\S+", url) or not url.isprintable() or len(url) > LONGEST_URL:
        raise BadRequest("expected one whole Apprise URL, such as ntfys://TOPIC, with no spaces")
    return url


def _check_for(kind: str) -> Callable[[str], str]:
    return check_apprise_url if kind == "apprise" else check_url


def check_secret(secret: str) -> str:
    key_of(secret)
    return secret


def key_of(secret: str) -> bytes:
    if not secret.startswith(BASE64_PREFIX):
        return secret.encode(errors="surrogateescape")
    try:
        return base64.b64decode(secret.removeprefix(BASE64_PREFIX).rstrip("=") + "==")
    except ValueError:
        raise BadRequest(f"what follows {BASE64_PREFIX} must be base64: copy all of it again") from None


def url_of(hook: Hook) -> str:
    return _reveal(_within_hook(hook.url), _check_for(hook.kind)) if hook.url else ""


def signing_key_of(hook: Hook) -> bytes | None:
    return key_of(_reveal(_within_hook(hook.secret), check_secret)) if hook.secret else None


def _within_hook(secret: Secret) -> Secret:
    """Errors name only the key, because whoever shows them has named the hook already."""
    return replace(secret, key=secret.key.rpartition(".")[2])


def check_apprise_installed() -> None:
    if not find_spec("apprise"):  # This looks for it, and does not import it.
        line = shlex.join([sys.executable, "-m", "pip", "install", APPRISE])
        raise BadRequest(f"the coordinator lacks the extra `apprise`: its owner can install that with `{line}`")


def check_usable(hook: Hook) -> None:
    """Raise BadRequest unless this process can find the hook's URL, signing key and program. It names the key."""
    url_of(hook)
    signing_key_of(hook)
    if hook.command and not shutil.which(hook.command[0]):
        raise BadRequest("command: the program is missing or is not executable: check its path")
    if hook.kind == "apprise":
        try:
            check_apprise_installed()
        except BadRequest as error:
            raise BadRequest(f"kind: {error}") from None


def _reveal(secret: Secret, check: Callable[[str], str]) -> str:
    """Return the secret's value. A file is read at each call, so that a new file needs no restart."""
    try:
        if secret.file:
            if not Path(secret.file).is_file():
                raise BadRequest(f"there is no file {secret.file}: make it, or correct the path")
            if not (text := decode_text(Path(secret.file).read_bytes(), secret.file).strip()):
                raise BadRequest(f"{secret.file} is empty: put the value in it")
        elif secret.env:
            if not (text := os.environ.get(secret.env, "").strip()):
                raise BadRequest(f"${secret.env} is not set for the coordinator: export it and restart, or use a file")
        else:
            text = secret.text or ""
        return check(text)
    except OSError as error:
        raise BadRequest(f"{secret.key}: cannot read {secret.file}: {error.strerror}") from None
    except BadRequest as error:
        raise BadRequest(f"{secret.key}: {error}") from None
