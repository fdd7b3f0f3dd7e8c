"""The linked Slack accounts, and which message is the board. No token is ever stored."""

import json
from dataclasses import asdict

from msgspec import convert
from sqlite_utils import Database

from gpucoord.ledger.file import transaction
from gpucoord.ledger.people import Log
from gpucoord.model.slack import BoardMessage, Link, SlackUser


class SlackRecords:
    def __init__(self, db: Database, log: Log) -> None:
        self._db, self._log = db, log
        meta = dict(db.execute("SELECT key, value FROM meta WHERE key GLOB 'slack_*'"))
        self.links = convert(json.loads(meta.get("slack_links", "{}")), dict[str, Link])  # by person
        self.board = convert(json.loads(meta["slack_board"]), BoardMessage) if "slack_board" in meta else None

    def link_of(self, user: SlackUser) -> Link | None:
        return next((link for link in self.links.values() if link.slack.is_same(user)), None)

    def link(self, link: Link, now: float) -> None:
        with transaction(self._db):
            self._write_links(links := self.links | {link.person: link})
            self._log(now, "slack_linked", None, None, f"{link.person} to {link.slack.title}")
        self.links = links

    def unlink(self, link: Link, why: str, now: float) -> None:
        with transaction(self._db):
            self._write_links(links := {name: each for name, each in self.links.items() if name != link.person})
            self._log(now, "slack_unlinked", None, None, f"{link.person} from {link.slack.title}, {why}")
        self.links = links

    def update(self, link: Link) -> None:
        with transaction(self._db):
            self._write_links(links := self.links | {link.person: link})
        self.links = links

    def set_board(self, board: BoardMessage) -> None:
        self.board = board  # This comes first, so that a full disk cannot cause one new board after another.
        with transaction(self._db):
            self._db.execute("REPLACE INTO meta VALUES ('slack_board', ?)", [json.dumps(asdict(board))])

    def _write_links(self, links: dict[str, Link]) -> None:
        value = json.dumps({person: asdict(link) for person, link in links.items()})
        self._db.execute("REPLACE INTO meta VALUES ('slack_links', ?)", [value])
