"""What `gpu doctor` says about the Slack app. No finding holds a token."""

import asyncio
import contextlib
from pathlib import Path

from gpucoord.api.cluster import Finding
from gpucoord.common.errors import BadRequest
from gpucoord.common.strings import commas, excerpt
from gpucoord.config.paths import can_anybody_read
from gpucoord.config.slack import read_tokens
from gpucoord.model.settings import SlackSettings
from gpucoord.slack_app import problems
from gpucoord.slack_app.app import SlackApp
from gpucoord.slack_app.connection import NOT_CONNECTED, Answer, Connection, check_installed, connect

SUBJECT = "Slack"
SETTLING_S = 10  # An app that has only just been set up needs a moment to connect.


async def check(settings: SlackSettings, app: SlackApp | None) -> list[Finding]:
    """Ask Slack afresh, with the tokens as they are now. `app` is None if no coordinator is running."""
    try:
        check_installed()
        tokens = read_tokens(settings)
    except BadRequest as error:
        return [Finding("problem", SUBJECT, str(error), "correct that; the coordinator notices without a restart")]
    findings = []
    if can_anybody_read(path := Path(settings.tokens_file).resolve()):
        findings.append(
            Finding("warning", SUBJECT, f"every account can read the tokens in {path}", f"chmod 600 {path}")
        )
    async with connect(settings.api_url, tokens, lambda envelope: None) as connection:
        bot = await connection.call("auth.test")
        findings += _of_bot_token(bot)
        if bot.get("error") in problems.BAD_TOKEN:  # Both tokens are often wrong together, as after a new app.
            return [*findings, await _of_socket(connection, None)]
        if "error" in bot:
            return findings
        if app:
            await _until_settled(app)
        findings.append(await _of_socket(connection, app))
    return [*findings, await _of_channel(settings.channel, app)]


def _of_bot_token(answer: Answer) -> list[Finding]:
    if error := answer.get("error"):
        what = "the bot token was not accepted" if error in problems.BAD_TOKEN else "the tokens could not be checked"
        return [Finding("problem", SUBJECT, f"{what} ({error})", problems.fix_for(error))]
    who = f"@{excerpt(answer.get('user', '?'))} in {excerpt(answer.get('team', '?'))}"
    findings = [Finding("ok", SUBJECT, f"the bot token works, as {who}")]
    if "scopes" not in answer:
        return [*findings, Finding("warning", SUBJECT, "Slack did not say which scopes the bot token has")]
    if missing := [scope for scope in problems.SCOPES if scope not in answer["scopes"]]:
        findings.append(
            Finding("problem", SUBJECT, f"the app lacks {commas(missing)}", problems.FIXES["missing_scope"])
        )
    if spare := [scope for scope in answer["scopes"] if scope not in (*problems.SCOPES, "incoming-webhook")]:
        fix = "remove them under OAuth & Permissions, so that a stolen token can do less"
        findings.append(Finding("warning", SUBJECT, f"the app has scopes that it does not need: {commas(spare)}", fix))
    return findings


async def _until_settled(app: SlackApp) -> None:
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(SETTLING_S):
            while not app.connection or app.connection.socket_problem == NOT_CONNECTED:
                await asyncio.sleep(0.1)


async def _of_socket(connection: Connection, app: SlackApp | None) -> Finding:
    if app is None:
        error, good = (await connection.call("apps.connections.open")).get("error"), "the app-level token works"
    else:  # Slack allows few calls of that method, and an open connection is better proof.
        error, good = app.connection.socket_problem if app.connection else NOT_CONNECTED, "Socket Mode is connected"
    if error == NOT_CONNECTED:
        return Finding("problem", SUBJECT, "Socket Mode is not connected yet", "wait a minute, and run this again")
    if error:
        return Finding("problem", SUBJECT, f"Socket Mode cannot connect ({error})", problems.fix_for_socket(error))
    return Finding("ok", SUBJECT, good)


async def _of_channel(channel: str | None, app: SlackApp | None) -> Finding:
    """With its few scopes, the app can check a channel only by writing there. So it refreshes the board."""
    if not channel:
        return Finding("ok", SUBJECT, "there is no board, because [slack] has no `channel`")
    if not (app and app.board):
        return Finding("warning", SUBJECT, f"{channel} is not checked until the coordinator is connected to Slack")
    if error := (await app.board.refresh(is_forced=True)).get("error"):
        return Finding("problem", SUBJECT, f"the board cannot be shown in {channel} ({error})", problems.fix_for(error))
    return Finding("ok", SUBJECT, f"the board in {channel} is up to date")
