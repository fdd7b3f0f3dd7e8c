"""The parts of the Slack app that need no lab: its config, codes, envelopes, buttons and the board's text."""

import asyncio
import json
import re
from dataclasses import replace
from pathlib import Path

import pytest

from gpucoord.common.errors import BadRequest, NotYours
from gpucoord.config.read import parse
from gpucoord.config.slack import read_tokens
from gpucoord.coordinator.server.chat.commands import instead_of
from gpucoord.model.request import Kind
from gpucoord.model.slack import SlackUser
from gpucoord.model.snapshot import NodeState, Snapshot
from gpucoord.slack_app import blocks, buttons, checks, envelopes, link_codes, problems
from gpucoord.slack_app.buttons import Ticket
from gpucoord.slack_app.link_codes import LinkCodes
from gpucoord.slack_app.overview import overview
from tests.support.builders import node, queued, running
from tests.support.slack import Slack
from tests.support.slack_rules import acts_on, buttons_of, error_in, render

BOT, APP = "xoxb-1-" + "s3cret" * 5, "xapp-1-" + "s3cret" * 5
ANN, EVE = SlackUser("T0LAB", "U0ANN", "ann"), SlackUser("T0LAB", "U0EVE", "eve")
HOSTILE = "<!here>@channel<@U1>&😀"


@pytest.mark.parametrize(
    ("lines", "advice"),
    [
        (f'bot_token = "{BOT}"', "save it in a file"),
        (f'tokens_file = "{APP}"', "save it in a file"),
        (f'tokens_file = "/t"\nchannel = ["{BOT}"]', "save it in a file"),
        (f'"{BOT}" = 1', "save it in a file"),
        (f"tokens_file = {BOT}", "not valid TOML"),
        ('channel = "C012AB3CD"', "tokens_file is missing"),
        ('tokens_file = "/t"\nchannel = "#gpus"', "a channel's ID"),
        ('tokens_file = "/t"\napi_url = "http://example.org/api"', "must start with https://"),
    ],
)
def test_a_mistake_in_the_config_is_named_and_no_token_is_quoted(lines, advice):
    with pytest.raises(BadRequest, match=re.escape(advice)) as error:
        parse(f"[slack]\n{lines}")
    assert "s3cret" not in str(error.value)


def test_the_tokens_are_found_in_any_order_and_their_absence_is_named(tmp_path):
    settings = parse(f'[slack]\ntokens_file = "{tmp_path}/t"').slack
    for text, advice in [
        (None, "there is no file"),
        (BOT, "no app-level token"),
        (f"{APP} {BOT} {BOT}x", "2 bot tokens"),
    ]:
        if text:
            (tmp_path / "t").write_text(text)
        with pytest.raises(BadRequest, match=advice) as error:
            read_tokens(settings)
        assert "s3cret" not in str(error.value)
    (tmp_path / "t").write_text(f'\ufeffSLACK_APP_TOKEN="{APP}"\r\n{BOT}')
    tokens = read_tokens(settings)
    assert (tokens.bot, tokens.app, "s3cret" in repr(tokens)) == (BOT, APP, False)


def test_doctor_tells_which_token_is_wrong(tmp_path):
    with Slack() as slack:
        settings = parse(slack.config(tmp_path)).slack
        for tokens, words in [((BOT, slack.app_token), "Bot User OAuth Token"), ((slack.bot_token, APP), "app-level")]:
            Path(settings.tokens_file).write_text("\n".join(tokens))
            [problem] = [each for each in asyncio.run(checks.check(settings, None)) if each.level == "problem"]
            assert "invalid_auth" in problem.text and words in problem.fix
        Path(settings.tokens_file).write_text(f"{BOT} {APP}")
        assert ["invalid_auth" in each.text for each in asyncio.run(checks.check(settings, None))] == [True, True]


@pytest.mark.parametrize("method", ["*", "apps.connections.open"])
def test_doctor_blames_no_token_or_setting_while_slack_is_down(tmp_path, method):
    with Slack() as slack:
        slack.always[method] = (503, {}, "down")
        findings = asyncio.run(checks.check(parse(slack.config(tmp_path)).slack, None))
    [problem] = [each for each in findings if each.level == "problem"]
    assert "HTTP 503" in problem.text and "not accepted" not in problem.text and "it is retried" in problem.fix


def test_the_manifest_in_the_docs_has_just_the_scopes_that_doctor_wants():
    page = (Path(__file__).parents[2] / "docs/slack.md").read_text()
    manifest = json.loads(re.search(r"(?s)```json\n(.*?)```", page)[1])
    assert manifest["oauth_config"] == {"scopes": {"bot": list(problems.SCOPES)}}


def test_a_code_works_once_for_ten_minutes_and_only_the_newest():
    codes = LinkCodes()
    old, new = codes.offer("ann", 0).code, codes.offer("ann", 0).code
    for typed, now in [(old, 1), (new, link_codes.LIFETIME_S), ("", 1), ("\ud800é", 1)]:
        with pytest.raises(NotYours, match="wrong, used or too old"):
            codes.claim(typed, EVE, now)
    assert codes.claim(f"`{new.lower()}`", ANN, 1) == "ann"
    with pytest.raises(NotYours):
        codes.claim(new, EVE, 2)
    assert codes.find("ann", new, 2).claimant == ANN
    with pytest.raises(BadRequest):
        codes.find("bob", new, 2)


def test_guessing_shuts_out_only_the_guesser_and_only_for_a_while():
    codes = LinkCodes()
    code = codes.offer("ann", 0).code
    for _ in range(link_codes.MOST_GUESSES):
        with pytest.raises(NotYours, match="wrong"):
            codes.claim("AAAAA-AAAAA", EVE, 1)
    with pytest.raises(NotYours, match="too many"):
        codes.claim(code, EVE, 2)
    assert codes.claim(code, ANN, 2) == "ann"
    assert codes.claim(codes.offer("eve", 700).code, EVE, 701) == "eve"


def command(number, **changes):
    payload = {
        "team_id": "T0LAB",
        "user_id": "U0ANN",
        "channel_id": "C1",
        "response_url": "x",
        "trigger_id": f"t{number}",
    }
    return {"id": str(number), "type": "slash_commands", "payload": payload | changes, "at": 0}


def test_repeats_floods_late_and_broken_envelopes_get_no_answer():
    screen = envelopes.EnvelopeFilter()

    def admits(envelope, now=1):
        return bool((incoming := envelopes.read(envelope)) and screen.admits(envelope, incoming, now))

    assert [admits(command(1)), admits(command(1)), admits(command(2, trigger_id="t1"))] == [True, False, False]
    assert not admits(command(3), now=envelopes.TOO_OLD_S + 1)
    assert not any(admits(command(4, user_id=each)) for each in (None, 7, "<!here>"))
    assert sum(admits(command(number)) for number in range(10, 200)) == envelopes.PER_MINUTE - 1
    assert admits(command(200, user_id="U0BOB"))
    assert [Ticket.read(value) for value in ("", "[]", "{}", '[1, "a", 1, [], 0]', "[" * 5000)] == [None] * 5


def test_a_word_of_the_shell_is_not_taken_for_a_slip_of_an_admins_word():
    assert all("/gpu mine" in instead_of(word) for word in ("release", "Extend", "mien"))
    assert "only from a shell" in instead_of("reserve") and instead_of("resmue") == "try `/gpu resume`"


def labels(lease, **options):
    return [each["text"]["text"] for each in buttons_of({"blocks": buttons.for_lease(lease, 0, **options)})]


def test_a_lease_gets_only_the_buttons_that_can_do_something():
    assert labels(running(1, "n1", 0, kind=Kind.SHELL)) == ["Still using it", "Extend 2h", "Release"]
    assert labels(running(1, "n1", 0)) == labels(queued(1)) == ["Release"]
    assert labels(running(1, "n1", 0), is_asked=True) == ["Still using it", "Release"]
    assert labels(running(1, "n1", 0, time_s=60)) == ["Extend 2h", "Release"]
    assert labels(replace(running(1, "n1", 0), released_by="ann")) == []


@pytest.mark.parametrize(
    "lease", [queued(1, time_s=60), running(1, "n1", 0, time_s=60), running(1, "n1", 0, kind=Kind.SHELL)]
)
def test_a_ticket_changes_with_each_extension_and_hides_the_token(lease):
    ticket = Ticket.of(lease, 0)
    assert Ticket.read(json.dumps(ticket)) == ticket != Ticket.of(lease.extend(60, 0), 0)
    assert lease.token not in json.dumps(ticket) and ticket != Ticket.of(replace(lease, token="other"), 0)


def board(nodes, leases):
    headline, shown = overview(Snapshot(tuple(nodes), tuple(leases)), 0)
    return blocks.post(headline, *shown)


def test_the_board_says_what_is_free_and_who_has_the_rest():
    silent = node("n3", "??", state=NodeState.UNREACHABLE, detail="ssh: /home/ann/.ssh/key")
    leases = [running(1, "n1", 0, 1, time_s=7200, name="secret"), running(2, "n2", 0, account="lab", user="kim")]
    shown = board([node("n1", "ww"), node("n2", "..wx"), silent], [*leases, queued(3, 4, account="eve")])
    assert render(shown).splitlines() == [
        "*1 of 8 GPUs free*",
        *["🟢 n2: 1 of 4 free", "• lab/kim: 1 GPU", "• bob: 1 GPU, no lease", "• 1 unhealthy", ""],
        *["🔴 n1: 0 of 2 free", "• ann: 2 GPUs, 2h left", ""],
        "⚪ n3: not answering",
        "⏳ Waiting: eve (4 GPUs)",
        "Free GPUs may be held for them.",
    ]


@pytest.mark.parametrize("size", [0, 1, 300])
def test_a_board_of_any_size_is_within_slacks_limits_and_pings_nobody(size):
    nodes = [node(f"node{number}", "." * 16) for number in range(size)]
    places = [(each.name, index) for each in nodes for index in range(16)]
    leases = [running(n, *place, user=f"{n}{HOSTILE * 3}") for n, place in enumerate(places, 1)]
    shown = board(nodes, [*leases, *(queued(n, user=f"{n}{HOSTILE * 3}") for n in range(9000, 9050))])
    assert (error_in(shown, 4000), acts_on(shown)) == (None, set())
    assert ("more nodes" in render(shown)) == (size == 300)


def test_long_and_hostile_text_is_cut_and_stays_text():
    shown = blocks.post(HOSTILE * 2000)
    assert (error_in(shown), acts_on(shown)) == (None, set())
    assert render(shown).startswith(HOSTILE) and render(shown).endswith("…")


def test_paths_are_left_out_and_other_slashes_stay():
    text = "lab/kim/x: no /home/ann/secret, or ~/data/a.py; see `/gpu mine` 1/2"
    assert blocks.without_paths(text) == "lab/kim/x: no (a path), or (a path); see `/gpu mine` 1/2"
