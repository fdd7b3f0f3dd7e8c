"""The real Apprise, against servers on loopback. Services whose host is fixed get a stand-in for the network."""

import asyncio
import json
import re
import sys
import time
from dataclasses import replace

import apprise
import pytest
import requests
from apprise.plugins import url_to_dict

from gpucoord.cli.setup.doctor_checks import check_hooks_from_here
from gpucoord.common.errors import BadRequest
from gpucoord.config import hooks
from gpucoord.config.read import parse
from gpucoord.model.messages import Event, Message
from gpucoord.notifications.hooks.attempt import attempt
from gpucoord.notifications.hooks.responses import Verdict
from gpucoord.notifications.other_chats import member_limits
from gpucoord.notifications.other_chats.plain_text import as_text_for
from tests.support.chat import SILENCE, TOKEN, Chat
from tests.support.mail import MailServer

HOSTILE = (
    '<!channel> @all <at user_id="all">x</at> <users/all> [a](https://x.y) *b* _i_ ~c~ `d` ||e|| &#64;all my_job.py'
)
MARKUP = r"[<>*~`|\\]|@\w|\]\(|://|&#|(?<![a-z])_|_(?![a-z])"


@pytest.fixture(autouse=True)
def no_proxy(monkeypatch):
    for name in ("http_proxy", "https_proxy", "all_proxy", "no_proxy", "requests_ca_bundle", "curl_ca_bundle"):
        monkeypatch.delenv(name, raising=False)
        monkeypatch.delenv(name.upper(), raising=False)


@pytest.fixture
def mail():
    with MailServer() as server:
        yield server


def config(url):
    return parse(f'[[hooks]]\nkind = "apprise"\nurl = "{url}"\ntimeout = "2m"')


def send(url, **changes):
    message = Message(Event.FAILED, time.time(), ("ann",), HOSTILE, "gpu logs 1", lease={"id": "1"})
    result = asyncio.run(attempt(replace(config(url).hooks[0], **changes), message, (), "ann@head", None))
    assert TOKEN not in str(result)
    return result


def test_a_message_arrives_as_text_in_json_ntfy_mattermost_teams_and_e_mail(chat, mail, tmp_path, monkeypatch):
    monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "certificate"))
    with Chat().with_tls(tmp_path / "certificate") as teams:
        urls = [f"json://{chat.address}/json/{TOKEN}", f"ntfy://{chat.address}/{TOKEN}", mail.url("ann@lab.test")]
        urls += [f"mmost://{chat.address}/mattermost/{TOKEN}", f"workflows://{teams.address}/abc/{TOKEN}"]
        assert [send(url).verdict for url in urls] == [Verdict.SENT] * 5
    exact, title = f"{HOSTILE}.\nNext: gpu logs 1", "gpucoord: failed, lease 1"
    [as_json], [ntfy], [letter] = chat.accepted("json"), chat.accepted(""), mail.mails
    assert (as_json["title"], as_json["message"]) == (ntfy["title"], ntfy["message"]) == (title, exact)
    assert (letter["Subject"], letter["To"], letter.get_content_type()) == (title, "ann@lab.test", "text/plain")
    assert letter.get_content().splitlines() == exact.splitlines()
    [card] = teams.accepted("workflows")[0]["attachments"][0]["content"]["body"]
    for text in (chat.accepted("mattermost")[0]["text"], card["text"]):
        assert (re.findall(MARKUP, text), text.endswith("my_job.py.\nNext: gpu logs 1")) == ([], True)


@pytest.mark.parametrize(
    "url",
    [
        "feishu://abc123",
        "gchat://space/key/token",
        "tgram://123456789:abcdefg_hijklmnop/123",
        f"discord://{'1' * 18}/{'t' * 64}",
        "wecombot://abc",
        "dingtalk://12345678",
        "slack://T1JJ3T3L2/A1BRTD4JD/TIiajkdnlazkcOXrIdevi7FQ",
    ],
)
def test_a_service_with_a_fixed_host_gets_text_within_its_limit_and_members_may_use_it(url, monkeypatch):
    sent = []

    def in_place_of_the_network(adapter, request, **options):
        sent.append(request)
        response = requests.Response()
        response.status_code, response._content = 200, b"ok" if url.startswith("slack") else b'{"ok": true}'
        return response

    def texts(value):
        items = value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()
        return [value] if isinstance(value, str) else [text for item in items for text in texts(item)]

    monkeypatch.setattr(requests.adapters.HTTPAdapter, "send", in_place_of_the_network)
    service = apprise.Apprise.instantiate(url)
    assert service.notify(**as_text_for(service, {"title": "t", "sentence": HOSTILE * 500, "command": "gpu logs 1"}))
    [request] = sent
    [text] = [each for each in texts(json.loads(request.body)) if "my_job.py" in each]
    assert (re.findall(MARKUP, text), text.endswith("Next: gpu logs 1")) == ([], True)
    assert len(text) <= service.body_maxlen
    assert member_limits.refusal_of(url_to_dict(url)) is None
    member_limits.ServerGuard(()).check_request(request.url, {})


@pytest.mark.thorough
def test_a_failure_has_its_cause_and_decides_whether_the_message_is_tried_again(chat, mail):
    url = f"mmost://{chat.address}/mattermost/{TOKEN}"
    chat.script["mattermost"] += [
        (429, {"Retry-After": "7"}, url),
        (404, {}, url),
        (302, {"Location": chat.url("elsewhere")}, ""),
    ]
    busy, gone, moved = send(url), send(url), send(url)
    assert (busy.verdict, busy.problem, busy.pause_s) == (Verdict.RETRY, "HTTP 429", 7)
    assert (gone[:2], moved[:2]) == ((Verdict.REFUSED, "HTTP 404"), (Verdict.REFUSED, "HTTP 302, a redirect"))
    mail.answer_to_recipient = f"451 {TOKEN} later"
    assert send(mail.url("ann@lab.test"))[:2] == (Verdict.RETRY, "SMTP 451")
    mail.answer_to_recipient = f"550 {TOKEN} unknown"
    assert send(mail.url("ann@lab.test"))[:2] == (Verdict.REFUSED, "SMTP 550")
    chat.always["mattermost"] = SILENCE, {}, ""
    assert send(url, timeout=1)[:2] == (Verdict.RETRY, "no answer in 1s")


def test_a_certificate_must_be_trusted(tmp_path):
    with Chat().with_tls(tmp_path / "certificate") as server:
        result = send(f"jsons://{server.address}/json/{TOKEN}")
    assert (result[:2], server.posts) == ((Verdict.RETRY, "its certificate is not trusted"), {})
    assert "SSL_CERT_FILE" in result.fix


def test_doctor_finds_a_bad_url_and_a_missing_extra_and_names_the_hook_once(monkeypatch):
    [found] = check_hooks_from_here(config(f"nosuchservice://{TOKEN}"), trial=False)
    assert (found.level, found.text, TOKEN in str(found)) == ("problem", "Apprise does not understand the URL", False)
    monkeypatch.setattr(hooks, "find_spec", lambda name: None)
    [found] = check_hooks_from_here(config(f"nosuchservice://{TOKEN}"), trial=False)
    assert f"`{sys.executable} -m pip install 'apprise>=2.4'`" in found.text
    broken = parse('[[hooks]]\nkind = "command"\ncommand = "/no/such"\n[[hooks]]\nkind = "slack"\nurl_env = "NO_SUCH"')
    assert [f"{each.subject}: {each.text}".count("hooks[") for each in check_hooks_from_here(broken, False)] == [1, 1]
    with pytest.raises(BadRequest, match=r"hooks\[1\].url: expected one whole Apprise URL") as refusal:
        config(TOKEN)
    assert TOKEN not in str(refusal.value)


@pytest.mark.parametrize(
    ("url", "refusal"),
    [
        ("syslog://", "service"),
        ("dbus://", "service"),
        ("form://chat.test/a", "service"),
        ("workflows://chat.test/a/b?template=/a/file", "option"),
        ("workflows://chat.test/a/b?%54emplate=/a/file", "option"),
        ("https://a.logic.azure.com/workflows/a/triggers/manual/paths/invoke?sig=b&template=/a/file", "option"),
        ("mailto://ann:b@lab.test?pgpprv=/a/file", "option"),
        ("ntfy://chat.test/a?attach=/a/file", "option"),
        ("json://chat.test/a?+Host=b", "option"),
        ("json://chat.test/a?:a=b", "option"),
        ("json://chat.test/a?method=DELETE", "option"),
        ("mmosts://chat.test/a?verify=no", "option"),
        ("mmosts://chat.test/a?channel=gpus", None),
        ("https://a.logic.azure.com:443/workflows/a/triggers/manual/paths/invoke?api-version=1&sp=x&sv=1&sig=b", None),
        ("https://chat.googleapis.com/v1/spaces/a/messages?key=b&token=c", None),
        ("https://ntfy.sh/a", None),
    ],
)
def test_a_member_may_use_only_listed_services_and_options(url, refusal):
    assert member_limits.refusal_of(url_to_dict(url)) == refusal


def test_a_listed_server_is_matched_by_its_whole_name_and_port():
    allows = member_limits.ServerGuard(["Chat.test", "*.lab.test:25"]).allows
    assert all(allows(*each) for each in [("chat.test", 443), ("mail.lab.test", 25)])
    assert not any(allows(*each) for each in [("chat.test", 80), ("chat.test.x.test", 443), ("xlab.test", 25)])
    assert not allows("other.test\0.lab.test", 25)


@pytest.mark.thorough
def test_a_members_url_reaches_only_listed_servers_and_gets_none_of_the_accounts_files(
    chat, mail, tmp_path, monkeypatch
):
    url, refused = f"json://{chat.address}/json/{TOKEN}", "members may not use that server"
    assert send(url, person="bob").problem == refused
    assert send(mail.url("bob@lab.test"), person="bob", servers=(chat.address,)).problem == refused
    (tmp_path / "private").write_text("{}")
    assert "option" in send(f"{url}?template={tmp_path}/private", person="bob", servers=(chat.address,)).problem
    with monkeypatch.context() as with_proxy, Chat() as proxy:
        with_proxy.setenv("http_proxy", f"http://{proxy.address}")
        assert (send(url, person="bob").problem, proxy.posts) == (refused, {})
        assert send(url, person="bob", servers=(chat.address,)).verdict is Verdict.SENT
        assert len(proxy.posts["json"]) == 1
    assert (chat.posts, mail.connections) == ({}, 0)

    assert send(mail.url("bob@lab.test"), person="bob", servers=(mail.address,)).verdict is Verdict.SENT
    (tmp_path / ".netrc").write_text("default login ann password private")
    monkeypatch.setenv("HOME", str(tmp_path))
    assert send(url).verdict is Verdict.SENT
    assert "authorization" not in chat.posts["json"][0].headers
