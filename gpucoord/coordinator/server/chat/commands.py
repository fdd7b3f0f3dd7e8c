"""The words that can follow `/gpu`. None of them starts anything, and only the person who typed sees the answer."""

import html
import re
import time
from collections.abc import Awaitable, Callable
from typing import NamedTuple

from gpucoord.api import operations as ops
from gpucoord.common.errors import BadRequest, NotYours
from gpucoord.common.moments import parse_end
from gpucoord.common.strings import count, excerpt, nearest
from gpucoord.common.units import format_moment
from gpucoord.coordinator.server.chat import watches
from gpucoord.coordinator.server.chat.chat_session import ChatSession
from gpucoord.coordinator.server.chat.lease_cards import card, own_leases
from gpucoord.coordinator.server.operations import admin, maintenance
from gpucoord.model.needs import LONGEST_LABEL
from gpucoord.slack_app import blocks
from gpucoord.slack_app.app import SlackApp
from gpucoord.slack_app.blocks import Post
from gpucoord.slack_app.overview import overview

MOST_CARDS = 8
DONE_BY_BUTTONS = ("release", "extend", "cancel", "stop", "kill", "keep", "show")
HELP = """`/gpu` shows what is free, and who has the rest.
`/gpu mine` shows your leases and your place in line.
`/gpu tell 4` tells you once when 4 GPUs are free. `/gpu tell off` cancels that.
`/gpu link CODE` links your account. Get the code with `gpu notify slack` in your shell.
`/gpu unlink` ends that link."""
ADMIN_HELP = """`/gpu boost ann 2d` or `/gpu boost ann fri 18:00` puts ann first in line. `/gpu boost ann off` ends it.
`/gpu drain node02 fan rattles` keeps new work off a node, or off one GPU such as `node02:3`.
`/gpu resume node02` undoes that."""


class Typed(NamedTuple):
    session: ChatSession
    app: SlackApp
    channel: str
    words: list[str]  # those after the first


async def answer(session: ChatSession, app: SlackApp, channel: str, text: str) -> Post:
    first, *words = html.unescape(text).split() or ["status"]  # Slack escapes &, < and > in what was typed.
    if command := COMMANDS.get(first.lower()):
        return await command(Typed(session, app, channel, words))
    raise BadRequest(f"there is no `/gpu {excerpt(first, 20)}`: {instead_of(first)}")


def instead_of(word: str) -> str:
    if word.lower() in DONE_BY_BUTTONS:
        return "type `/gpu mine`, and use the lease's buttons"
    if guess := nearest(word, COMMANDS, cutoff=0.7):  # With less, `reserve` would count as a slip for `resume`.
        return f"try `/gpu {guess}`"
    return "`/gpu help` lists what there is. Jobs start only from a shell"


async def _status(typed: Typed) -> Post:
    """Guests are not told apart from others. So without a link, this works only where the board is shown anyway."""
    settings = typed.session.coordinator.config.settings.slack
    if not (settings and settings.channel == typed.channel):
        typed.session.caller()
    headline, shown = overview(await typed.session.settled_snapshot(), time.time())
    return blocks.post(headline, *shown)


async def _mine(typed: Typed) -> Post:
    session, watch = typed.session, typed.session.link.watch
    live = own_leases(session)
    summary = f"You have {count(len(live), 'lease')}." if live else "You have no leases."
    shown = [block for lease in live[:MOST_CARDS] for block in card(session, lease)] or [blocks.plain(summary)]
    if len(live) > MOST_CARDS:
        shown.append(blocks.footnote(f"`gpu status` shows your other {count(len(live) - MOST_CARDS, 'lease')}."))
    if watch:
        shown.append(blocks.footnote(f"You will be told when one node has {count(watch.gpus, 'GPU')} free."))
    return blocks.post(summary, *shown)


async def _tell(typed: Typed) -> Post:
    if not (match := re.fullmatch(r"(?:me )?(?:([0-9]{1,4})(?: gpus?)?|off)", " ".join(typed.words).lower())):
        raise BadRequest("give a number of GPUs, as in `/gpu tell 4`, or write `/gpu tell off`")
    return blocks.post(watches.set_watch(typed.session, int(match[1]) if match[1] else None))


async def _link(typed: Typed) -> Post:
    session = typed.session
    if link := session.ledger.slack.link_of(session.user):
        # Otherwise a teammate's code would quietly take away this person's own messages.
        raise BadRequest(f"your Slack account is linked to {link.person} already: to change that, type `/gpu unlink`")
    if not typed.words:
        raise BadRequest("run `gpu notify slack` in your shell. It gives you a code to type here")
    try:
        person = typed.app.codes.claim("".join(typed.words), session.user, time.time())
    except NotYours:
        session.record_refusal("link")
        raise
    return blocks.post(f"That is {person}'s code. To finish, go back to the shell that gave it to you.")


async def _unlink(typed: Typed) -> Post:
    link = typed.session.link
    typed.session.ledger.slack.unlink(link, "in Slack", time.time())
    return blocks.post(f"Your Slack account no longer acts for {link.person}.")


async def _boost(typed: Typed) -> Post:
    if len(typed.words) < 2:
        raise BadRequest("give a name and an end, as in `/gpu boost ann 2d` or `/gpu boost ann off`")
    name, when = typed.words[0].removeprefix("@"), " ".join(typed.words[1:]).removeprefix("until ").removeprefix("for ")
    until = None if when.lower() == "off" else parse_end(when, time.time())
    news = f"goes first until {format_moment(until)}" if until else "is no longer boosted"
    what = f"boost {excerpt(name)} " + (f"until {format_moment(until)}" if until else "off")
    await typed.session.act(what, admin.boost, ops.SetBoost(user=name, until=until, note=None))
    return blocks.post(f"Now {name} {news}.")


async def _drain(typed: Typed) -> Post:
    target, node, index = _target(typed.words, "drain")
    note = excerpt(" ".join(typed.words[1:]), LONGEST_LABEL) or None
    await typed.session.act(f"drain {target}", admin.drain, ops.Drain(node=node, index=index, note=note))
    return blocks.post(f"Now {target} takes no new work. What runs there goes on.")


async def _resume(typed: Typed) -> Post:
    target, node, index = _target(typed.words, "resume")
    if len(typed.words) > 1:
        raise BadRequest("name one node or GPU, as in `/gpu resume node02`")
    resumed = await typed.session.act(f"resume {target}", maintenance.resume, ops.Resume(node=node, index=index))
    if resumed["is_back"]:
        return blocks.post(f"Now {target} takes work again.")
    cancelled = ", so its next maintenance is cancelled" if resumed["cancelled"] else ""
    return blocks.post(f"There was no drain on {target}{cancelled}.")


async def _help(typed: Typed) -> Post:
    link = typed.session.ledger.slack.link_of(typed.session.user)
    is_admin = link and link.account in typed.session.team.admins
    return blocks.post("What /gpu can do", *map(blocks.markup, [HELP, ADMIN_HELP] if is_admin else [HELP]))


def _target(words: list[str], verb: str) -> tuple[str, str, int | None]:
    if not (match := re.fullmatch(r"([\w.-]{1,63})(?::([0-9]{1,4}))?", words[0] if words else "")):
        raise BadRequest(f"name a node or a GPU, as in `/gpu {verb} node02` or `/gpu {verb} node02:3`")
    return match[0], match[1], int(match[2]) if match[2] else None


COMMANDS: dict[str, Callable[[Typed], Awaitable[Post]]] = {
    "status": _status,
    "mine": _mine,
    "tell": _tell,
    "link": _link,
    "unlink": _unlink,
    "boost": _boost,
    "drain": _drain,
    "resume": _resume,
    "help": _help,
}
