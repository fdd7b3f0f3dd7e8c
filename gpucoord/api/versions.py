"""Which clients and coordinators can work together, and what to tell those that cannot."""

import sys

PROTOCOL = 8  # raise this when an operation or an argument is added
OLDEST_PROTOCOL = 7  # that the other side may have
UNKNOWN_SOURCE = "PATH-OR-GIT-URL-OF-GPUCOORD"


def installed_from(pinned: bool) -> str:
    """Return where this copy came from. It is never the bare name, which on a package index may be somebody else's."""
    # These are slow to import, and everyday commands need only the numbers above.
    import json
    from importlib import metadata
    from urllib.parse import unquote, urlsplit

    try:
        origin = json.loads(metadata.distribution("gpucoord").read_text("direct_url.json") or "{}")
    except (metadata.PackageNotFoundError, ValueError):
        origin = {}
    if vcs := origin.get("vcs_info"):
        return f"{vcs['vcs']}+{origin['url']}" + (f"@{vcs['commit_id']}" if pinned else "")
    url: str = origin.get("url", UNKNOWN_SOURCE)
    return unquote(urlsplit(url).path) if url.startswith("file:") else url


def upgrade_client_advice() -> str:
    """The source is this copy's own, because a line that the coordinator chose could run anything."""
    import shlex

    source = installed_from(pinned=False)
    if source.startswith(f"{sys.prefix}/"):  # The line for a laptop has put a copy there, which is as old as this one.
        return "upgrade your gpucoord: run again the line for a laptop that `gpu init` prints"
    line = shlex.join([sys.executable, "-m", "pip", "install", "-U", source])
    return f"upgrade your gpucoord with `{line}`"


def upgrade_coordinator_advice(address: str) -> str:
    import shlex

    line = f"pip install -U {shlex.quote(installed_from(pinned=True))} && gpu serve --stop && gpu serve -d"
    return f"{address} must upgrade the coordinator, in the environment that it is installed in: `{line}`"
