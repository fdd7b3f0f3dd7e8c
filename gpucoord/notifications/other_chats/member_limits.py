"""What a member's own URL may do. The coordinator's account uses that URL, so all that is not listed here is refused.

Apprise can write to syslog and D-Bus, and options such as `template` and `pgpprv` read files. Servers are listed by
name, because an address does not show what is private: a campus often has public addresses behind its firewall.
"""

import re
from collections.abc import Iterable, Mapping
from fnmatch import fnmatchcase
from typing import Any, Literal
from urllib.parse import urlsplit

# The schemes that members may use, and the options that each may have after its `?`.
SERVICES = {
    "bark barks": "sound level group",
    "dingtalk": "secret token",
    "discord": "thread",
    "feishu lark wecombot": "token key",
    "gchat": "key token thread threadkey workspace",
    "gotify gotifys pover": "priority sound",
    "json jsons": "",
    "mailto mailtos": "from name smtp mode user pass",
    "mmost mmosts": "channel channels team botname mode",
    "ntfy ntfys": "priority tags token auth mode",
    "rocket rockets": "mode webhook",
    "slack": "token mode",
    "tgram": "silent topic thread",
    "workflow workflows": "api-version ver sp sv sig pa powerautomate route routeid tenantid wrap",
    "zulip": "token",
}
OPTIONS = {scheme: {"to", *options.split()} for schemes, options in SERVICES.items() for scheme in schemes.split()}
PUBLIC_SERVERS = (
    *("api.day.app", "api.pushover.net", "api.telegram.org", "chat.googleapis.com", "ntfy.sh", "*.zulipchat.com"),
    *("discord.com", "hooks.slack.com", "slack.com", "*.logic.azure.com", "*.api.powerplatform.com"),
    *("oapi.dingtalk.com", "open.feishu.cn", "open.larksuite.com", "qyapi.weixin.qq.com"),
    *("smtp.gmail.com:587", "smtp.fastmail.com:465", "smtp.163.com:465", "smtp.qq.com:587"),
)
PORTS = {"https": 443, "http": 80}


def refusal_of(parts: Mapping[str, Any]) -> Literal["service", "option"] | None:
    """Judge a URL as Apprise has parsed it, so that the two cannot read it in different ways."""
    if parts.get("schema") not in OPTIONS:
        return "service"
    has_own_fields = any(parts.get(kind) for kind in ("qsd+", "qsd-", "qsd:"))  # headers, and parts of the payload
    return "option" if has_own_fields or not set(parts.get("qsd", ())) <= OPTIONS[parts["schema"]] else None


class ServerGuard:
    """Checks each connection as it is made, because only then is it certain which server a URL leads to."""

    def __init__(self, servers: Iterable[str]) -> None:
        self._allowed = [each.lower() if ":" in each else f"{each.lower()}:443" for each in (*PUBLIC_SERVERS, *servers)]
        self._proxies: set[str | None] = set()
        self.has_refused = False

    def allows(self, host: str, port: object) -> bool:
        if not re.fullmatch(r"[A-Za-z0-9.-]+", host):  # The resolver would read a name only up to a NUL.
            return False
        return any(fnmatchcase(f"{host.lower()}:{port}", pattern) for pattern in self._allowed)

    def check_request(self, url: str, proxies: Mapping[str, str]) -> None:
        """Through a proxy, only the request shows the server. The proxy may be reached once a request has passed."""
        parts = urlsplit(url)
        self._require(self.allows(parts.hostname or "", parts.port or PORTS.get(parts.scheme)))
        proxy = proxies.get(parts.scheme) or proxies.get("all")
        self._proxies = {urlsplit(proxy if "://" in proxy else f"//{proxy}").hostname} if proxy else set()

    def audit(self, event: str, arguments: tuple[Any, ...]) -> None:
        """Python calls this before each lookup and connection. That covers e-mail too."""
        if event == "socket.getaddrinfo":
            host, port, *_ = arguments
            self._require(host in self._proxies or self.allows(str(host), port))
        elif event in ("socket.connect", "socket.sendto"):
            self._require(isinstance(arguments[1], tuple))  # A Unix socket would know the account, and obey it.

    def _require(self, is_allowed: bool) -> None:
        if not is_allowed:
            self.has_refused = True
            raise PermissionError("members may not use this server")
