"""The [[hooks]] entries of the config."""

import re

import pytest

from gpucoord.common.errors import BadRequest
from gpucoord.config.read import parse
from tests.support.chat import (
    TOKEN,
)

URL = f"https://example.org/{TOKEN}"


@pytest.mark.parametrize(
    ("entry", "complaint"),
    [
        (f'url = "{URL}"', "hooks[2].kind is missing"),
        (f'kind = "slak"\nurl = "{URL}"', "hooks[2].kind: expected one of slack, discord, apprise, json, command; did"),
        (f'kind = "{URL}"', "hooks[2].kind"),
        ('kind = "slack"', "hooks[2].url is missing"),
        ('kind = "command"', "hooks[2].command is missing"),
        (f'kind = "slack"\nurl = "{URL[8:]}"', "hooks[2].url: expected one whole URL"),
        (f'kind = "slack"\nurl = "file:///{TOKEN}"', "hooks[2].url"),
        (f'kind = "slack"\nurl = "https://host:{TOKEN}/"', "hooks[2].url"),
        (f'kind = "slack"\nurl = "{URL} x"', "hooks[2].url"),
        (f'kind = "slack"\nurl = ["{URL}"]', "hooks[2].url"),
        (f'kind = "slack"\nurl = {URL}', "not valid TOML"),
        (f'kind = "slack"\nurl_env = "{URL}"', "hooks[2].url_env: expected the name of a variable"),
        (f'kind = "slack"\nurl_file = "{URL}"', "hooks[2].url_file"),
        (f'kind = "slack"\nurl = "{URL}"\nurl_env = "A"', "hooks[2].url_env: there is a url already"),
        (f'kind = "slack"\nulr = "{URL}"', "'hooks[2].ulr': the nearest known one is `url`"),
        (f'kind = "slack"\n"{URL}" = 1', "hooks[2] has a key"),
        (f'kind = "slack"\nurl = "{URL}"\nsecret = "{TOKEN}"', "hooks[2].secret does not go with the kind slack"),
        (f'kind = "json"\nurl = "{URL}"\nsecret = "whsec_{TOKEN}ab"', "hooks[2].secret: what follows whsec_"),
        (f'kind = "json"\nurl = "{URL}"\nevents = ["fail"]', "did you mean failed?"),
        (f'kind = "json"\nurl = "{URL}"\nevents = []', "hooks[2].events"),
        (f'kind = "json"\nurl = "{URL}"\nusers = "ann"', "hooks[2].users: expected a list"),
        (f'kind = "json"\nurl = "{URL}"\ntimeout = 10', "hooks[2].timeout"),
        (f'kind = "json"\nurl = "{URL}"\nname = "first"', "hooks[2].name: another hook"),
        (f'kind = "command"\ncommand = "true"\nurl = "{URL}"', "hooks[2].url does not go with"),
        (f'kind = "command"\ncommand = "jq . | curl {URL}"', "hooks[2].command: no shell"),
        ('kind = "command"\ncommand = ["./notify"]', "hooks[2].command: expected a file's path"),
        ('kind = "command"\ncommand = []', "hooks[2].command"),
    ],
)
def test_a_bad_entry_is_refused_by_its_key_without_quoting_a_url(entry, complaint):
    with pytest.raises(BadRequest, match=re.escape(complaint)) as refusal:
        parse(f'[[hooks]]\nname = "first"\nkind = "command"\ncommand = "true"\n[[hooks]]\n{entry}')
    assert TOKEN not in str(refusal.value)


def test_a_hooks_outbox_is_its_own_whatever_happens_to_its_neighbours():
    first, second = (f'[[hooks]]\nkind = "slack"\nurl = "{URL}{number}"\n' for number in (1, 2))
    both = [hook.destination for hook in parse(first + second).hooks]
    assert parse(second + 'users = ["ann"]').hooks[0].destination == both[1] != both[0]
