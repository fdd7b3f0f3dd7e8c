"""What the coordinator and the process in `other_chats` say to each other."""

from typing import Literal, TypedDict


class Text(TypedDict):
    title: str  # never contains what users typed
    sentence: str
    command: str


class Request(TypedDict):
    url: str
    text: Text | None  # None only checks the URL
    member_servers: list[str] | None  # None for a hook of the config, which has no limits
    deadline_s: int


class HttpAnswer(TypedDict):
    status: int
    headers: dict[str, str]
    body: str


class Answer(TypedDict, total=False):
    """It has at most one key. With none, the attempt has failed for an unknown cause."""

    is_sent: Literal[True]
    refusal: Literal["url", "service", "option", "server"]
    http: HttpAnswer
    smtp_code: int
    error: str  # why the server was not reached, from `post.cause_of`
