"""The Apprise URLs that members have named for themselves.

They are in a private file beside the ledger, and not in it. So no copy on a node and no backup has them.
"""

import json
import logging
from collections.abc import Callable, Container
from dataclasses import replace
from pathlib import Path

from msgspec import DecodeError
from msgspec.json import decode

from gpucoord.common.errors import GpuError
from gpucoord.config.hooks import APPRISE_TIMEOUT_S
from gpucoord.config.live import LiveConfig
from gpucoord.model.settings import Hook, Secret
from gpucoord.node_programs.common import files
from gpucoord.notifications.destinations import personal_hook

MOST_FOR_ACCOUNT = 50  # An account can make up any number of people with $GPU_USER.
log = logging.getLogger(__name__)


def _account_in(person: str) -> str:
    return person.partition("/")[0]


class MemberUrls:
    def __init__(self, ledger: Path, config: LiveConfig, accounts: Callable[[], Container[str]]) -> None:
        self._path, self._config, self._accounts = Path(f"{ledger}.urls"), config, accounts
        self._urls: dict[str, str] = {}  # by person
        self._hooks: dict[str, Hook] = {}
        self.being_tried: set[str] = set()  # the accounts whose new URL is getting its trial message
        try:
            self._urls = decode(self._path.read_bytes(), type=dict[str, str])
        except FileNotFoundError:
            pass
        except (OSError, DecodeError) as error:  # Grants matter more, and each member is told to set theirs again.
            log.error("cannot read %s (%s)", self._path, type(error).__name__)

    def __contains__(self, person: str) -> bool:
        return person in self._urls

    def hooks(self) -> list[Hook]:
        accounts, servers = self._accounts() if self._urls else (), self._config.settings.notices.member_servers
        for person, url in self._urls.items():
            if person not in self._hooks or self._hooks[person].servers != servers:
                self._hooks[person] = self.hook_for(person, url)
        return [hook for person, hook in self._hooks.items() if _account_in(person) in accounts]

    def hook_for(self, person: str, url: str = "") -> Hook:
        hook = personal_hook("apprise", person, f"the URL of {person}", Secret("url", url))
        return replace(hook, timeout=APPRISE_TIMEOUT_S, servers=self._config.settings.notices.member_servers)

    def has_room_for(self, person: str) -> bool:
        return person in self or sum(_account_in(each) == _account_in(person) for each in self._urls) < MOST_FOR_ACCOUNT

    def put(self, person: str, url: str) -> None:
        self._save(self._urls | {person: url})

    def remove(self, person: str) -> None:
        self._save({each: url for each, url in self._urls.items() if each != person})

    def remove_account(self, account: str) -> None:
        self._save({each: url for each, url in self._urls.items() if _account_in(each) != account})

    def _save(self, urls: dict[str, str]) -> None:
        if urls == self._urls:
            return
        try:
            files.write(str(self._path), json.dumps(urls), durable=True)
        except OSError as error:
            raise GpuError(f"the coordinator cannot write {self._path}: {error.strerror}") from None
        self._urls, self._hooks = urls, {}
