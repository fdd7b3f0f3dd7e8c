"""Making text safe for a chat: it mentions nobody, links nowhere, and fits the chat's limit."""

from collections.abc import Mapping

GAP = "\N{ZERO WIDTH SPACE}"
# Zulip reads even a plain block as Markdown, where @*all* is a mention.
SLACK_PLAIN = {"&": "&amp;", "<": "&lt;", ">": "&gt;", "@": f"@{GAP}"}
# Slack's markup has no way to escape a backtick. Mattermost and Rocket.Chat also act on [links] and @names.
SLACK_MARKUP = SLACK_PLAIN | {"`": "\N{MODIFIER LETTER GRAVE ACCENT}", "]": f"]{GAP}"}
DISCORD = {char: f"\\{char}" for char in "\\`*_~|<>[]#"} | {"@": f"@{GAP}"}


def unlinked(text: str) -> str:
    return text.replace("://", f":{GAP}//")


def escaped_size(text: str, escapes: Mapping[str, str]) -> int:
    """Return the length once the text is escaped. It is in UTF-16 units, which is the stricter way to count."""
    return len(_escaped(text, escapes).encode("utf-16-le")) // 2


def fit(text: str, escapes: Mapping[str, str], longest: int) -> str:
    """Escape the text, and cut it to the limit. The cut never falls inside an escape."""
    if escaped_size(text, escapes) > longest:
        used = 0
        for at, char in enumerate(text):
            if (used := used + escaped_size(char, escapes)) >= longest:
                return _escaped(text[:at], escapes) + "…"
    return _escaped(text, escapes)


def _escaped(text: str, escapes: Mapping[str, str]) -> str:
    return "".join(map(escapes.get, text, text))
