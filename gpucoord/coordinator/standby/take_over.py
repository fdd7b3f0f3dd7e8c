"""Making this machine the coordinator's: finding the newest ledger, and fitting the config to this machine."""

import os
import shlex
import socket
import tempfile
import time
from collections.abc import Callable, Sequence

from msgspec import convert

from gpucoord.common.errors import BadRequest, GpuError
from gpucoord.common.units import rough
from gpucoord.config import belongings, edit
from gpucoord.config.paths import config_path, ledger_path
from gpucoord.config.read import load, parse, this_machine
from gpucoord.coordinator.standby.search import HERE, Found, fetch, search
from gpucoord.ledger import backups, custody
from gpucoord.ledger.custody import Summary
from gpucoord.model.custody import Belongings, CopyLabel, CopyPlace, Move
from gpucoord.model.settings import LOCAL, NodeSpec, Settings
from gpucoord.node_programs.common import files, host, terms
from gpucoord.nodes.survey import survey
from gpucoord.ssh.openssh import is_configured

Tell = Callable[[str], None]
Copy = tuple[CopyLabel, NodeSpec]  # and where it is


def prepare(tell: Tell, team: str | None) -> bool:
    """Leave a ledger and a config here with which a coordinator can start. Return False if there is no ledger.

    `team` is the id of the ledger that this account has joined, if it has. No other ledger will do then.
    """
    here = search([HERE], {})
    settings = _settings_here(may_be_broken=bool(here[0].labels))
    own = custody.summarize(ledger_path(settings))
    if not (settings.nodes or here[0].labels):
        here += _ask_holders()
    brought = next((label.belongings for label, _ in newer_copies(own, here)), None)
    if brought:
        belongings.put_own_key(brought)
        settings = parse(brought.config)
    nodes = search([spec for spec in settings.nodes if spec.ssh != LOCAL], brought.known_logins if brought else {})
    brought = _install_first(newer_copies(own, [*here, *nodes]), tell)
    settings = load(config_path())
    if not (ledger := custody.summarize(path := ledger_path(settings))) or team not in (None, ledger.id):
        return False
    node = _node_here(ledger, settings)
    _fit_config(settings, ledger, node, nodes, brought, tell)
    numbers = [term["number"] for found in (*here, *nodes) for term in found.terms if term["ledger"] == ledger.id]
    numbers += [ledger.custody.term, ledger.custody.successor.number if ledger.custody.successor else 0]
    # With the time as its number, the latest take-over wins, even over one that it has not heard of.
    term, now = max(max(numbers) + 1, int(time.time())), time.time()
    move = Move(node, host.user_name(os.getuid()), brought.owner) if brought else ledger.custody.move
    custody.take_charge(path, term, socket.gethostname(), move, now)
    return True


def _ask_holders() -> list[Found]:
    """On a node that has no copy, the coordinator's notes say which nodes have one."""
    for path, notes in terms.notes_of_other_machines().items():
        places = convert(notes["copies"], list[CopyPlace])
        found = search(
            [each.spec for each in places], {each.spec.name: each.known_login for each in places if each.known_login}
        )
        if labels := [label for each in found for label in each.labels]:
            config = parse(max(labels, key=lambda label: (label.term, label.at)).belongings.config)
            if any(spec.name == notes["node"] for spec in config.nodes):
                return found
        elif problems := [f"{each.spec.name}: {each.problem}" for each in found if each.problem]:
            raise GpuError(
                f"the copies of the ledger cannot be reached from here ({'; '.join(problems)}). Take over on one of "
                f"those nodes. To start with an empty ledger instead, delete {path} first"
            )
        files.remove(path)  # This machine has left that cluster, or the cluster has no copy.
    return []


def newer_copies(own: Summary | None, found: Sequence[Found]) -> list[Copy]:
    """Return the copies that have more than this machine's ledger, best first. The team is the one last in use."""
    copies = [(label, each.spec) for each in found for label in each.labels]
    in_use = [(label.at, label.ledger) for label, _ in copies] + ([(own.changed_at, own.id)] if own else [])
    team = max(in_use, default=(0, ""))[1]
    ours = (own.custody.term, own.newest_event) if own and own.id == team else (-1, -1)
    newer = [copy for copy in copies if copy[0].ledger == team and (copy[0].term, copy[0].newest_event) > ours]
    return sorted(newer, key=lambda copy: (copy[0].term, copy[0].newest_event, copy[0].at), reverse=True)


def _settings_here(may_be_broken: bool) -> Settings:
    try:
        return load(config_path())
    except BadRequest:
        if may_be_broken:
            return Settings()
        raise


def _install_first(copies: list[Copy], tell: Tell) -> Belongings | None:
    """Install the first of these copies that can be read."""
    for number, (label, place) in enumerate(copies, 1):
        tell(f"using the copy on {place.name}, which was current {rough(max(0, time.time() - label.at))} ago")
        if label.is_final:
            tell("the coordinator was stopped then, so the copy lacks nothing")
        try:
            _install(label, place, tell)
        except GpuError as error:
            if number == len(copies):
                raise
            tell(str(error))
        else:
            return label.belongings
    return None


def _install(label: CopyLabel, place: NodeSpec, tell: Tell) -> None:
    text = belongings.usable_here(label.belongings.config, tell)
    path = ledger_path(settings := parse(text))
    try:
        with tempfile.TemporaryFile() as rows:
            fetch(place, label, rows)
            rows.seek(0)
            earlier_ledger = backups.restore_rows(rows, f"the copy on {place.name}", label, path)
    except OSError as error:
        raise GpuError(f"cannot fetch the copy: {error.strerror}. Free some space in {tempfile.gettempdir()}") from None
    belongings.put_secrets(label.belongings, settings, path)
    for what, aside in (("ledger", earlier_ledger), ("config", belongings.put_file(text, config_path()))):
        if aside:
            tell(f"the {what} that was here is now {aside}")


def _node_here(ledger: Summary, settings: Settings) -> str | None:
    """Return the node that this machine is. Only its GPUs can tell a machine with a new name from another machine."""
    if reading := survey([this_machine()], settings.coordinator, ledger.id)[0].reading:
        ours = {gpu.uuid for gpu in reading.gpus}
        return next((name for name, uuids in ledger.gpus.items() if uuids & ours), None)
    if ledger.host == socket.gethostname():
        return next((spec.name for spec in settings.nodes if spec.ssh == LOCAL), None)
    return next((spec.name for spec in settings.nodes if spec.name == this_machine().name), None)


def _fit_config(
    settings: Settings, ledger: Summary, here: str | None, nodes: list[Found], brought: Belongings | None, tell: Tell
) -> None:
    found, changes = {each.spec.name: each for each in nodes}, {}
    for spec in settings.nodes:
        tried = found.get(spec.name, Found(spec))
        if spec.ssh == LOCAL and spec.name != here:
            name = spec.name if is_configured(spec.name) else ledger.host
            is_other_login = brought and brought.login != host.user_name(os.getuid())
            changes[spec.name] = shlex.quote(f"{brought.login}@{name}" if brought and is_other_login else name)
        elif tried.problem and spec.name == here:
            changes[spec.name] = LOCAL
        elif tried.spec.ssh != spec.ssh:
            changes[spec.name] = tried.spec.ssh
    if changes:
        edit.set_ssh(config_path(), changes)
    for name, ssh in changes.items():
        tell(f"in the config, {name} now has ssh = {ssh!r}")
