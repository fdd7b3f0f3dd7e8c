"""What Slack's error codes mean for a message, and how to fix them."""

from gpucoord.notifications.hooks.responses import Result, Verdict
from gpucoord.slack_app.connection import Answer

SCOPES = ("chat:write", "commands")
BAD_TOKEN = (
    "invalid_auth",
    "not_authed",
    "token_revoked",
    "token_expired",
    "account_inactive",
    "not_allowed_token_type",
)
# After these, the same message would never be accepted.
FINAL = ("invalid_blocks", "invalid_blocks_format", "msg_too_long", "msg_blocks_too_long", "invalid_arguments")
NO_SUCH_PERSON = ("channel_not_found", "user_not_found", "user_disabled", "cannot_dm_bot", "is_archived")
NETWORK = "check that the coordinator's machine can reach Slack; a proxy goes in $https_proxy"
FIXES = {
    **dict.fromkeys(BAD_TOKEN, "copy the Bot User OAuth Token, under OAuth & Permissions, into the `tokens_file`"),
    "missing_scope": f"give the app the scopes {' and '.join(SCOPES)}, under OAuth & Permissions, and install it again",
    "not_in_channel": "type `/invite @gpucoord` in that channel",
    "channel_not_found": "check the channel's ID. If the channel is private, type `/invite @gpucoord` in it",
    "is_archived": "give `channel` the ID of a channel that is not archived",
    "restricted_action": "allow the app to post in that channel, in the channel's settings",
    "messages_tab_disabled": "switch on the Messages Tab, under App Home in the app's settings",
}


def fix_for(error: str) -> str:
    return FIXES.get(error, NETWORK if error.startswith("no connection") else "none, unless it lasts; it is retried")


def fix_for_socket(error: str) -> str:
    if error in (*BAD_TOKEN, "missing_scope"):
        return (
            "make an app-level token with connections:write, under Basic Information, and put it in the `tokens_file`"
        )
    is_outage = error.startswith(("no connection", "HTTP 5", "ratelimited"))
    return fix_for(error) if is_outage else "check that Socket Mode is on in the app's settings"


def of_direct_message(answer: Answer) -> Result:
    if not (error := answer.get("error")):
        return Result(Verdict.SENT)
    if error in NO_SUCH_PERSON:
        return Result(Verdict.REFUSED, error, "link your Slack account again, with `gpu notify slack`")
    verdict = Verdict.REFUSED if error in FINAL else Verdict.RETRY
    return Result(verdict, error, fix_for(error), answer.get("retry_after", 0))
