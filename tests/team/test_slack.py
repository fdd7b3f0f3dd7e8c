"""Slack acts with a member's own rights, and only for as long as they are a member."""

import os
import shutil
from pathlib import Path

import pytest
import slack_sdk

from tests.slack_app.test_in_a_lab import link, slack_findings
from tests.support.slack import Slack
from tests.support.waiting import eventually


@pytest.fixture
def install_extra(installation):
    [packages] = Path(installation).parents[1].glob("lib/*/site-packages")

    def install():
        shutil.copytree(Path(slack_sdk.__file__).parent, packages / "unpacked")
        os.rename(packages / "unpacked", packages / "slack_sdk")

    yield install
    shutil.rmtree(packages / "slack_sdk", ignore_errors=True)


def test_chat_can_do_no_more_than_its_member(site, install_extra):
    ann, bob = site.build(n1=2).ann, site.bob
    with Slack() as slack:
        site.configure(nodes=["n1"], more=(table := slack.config(site.root)))
        shutil.chown(site.root / "slack-tokens", ann.name)
        site.fork_coordinator()
        site.wait_for_nodes()
        bob.join()

        # This installation lacks the extra. The coordinator works, says what to install, and notices when that is done.
        [problem] = slack_findings(ann, code=1)
        assert problem["text"].endswith("-m pip install slack_sdk`") and not slack.calls
        install_extra()
        slack.board_shows("2 of 2 GPUs free")
        assert "gpu join" in site.eve.gpu("notify", "slack", "-y", code=77).stderr
        link(bob, slack, "bob")

        for line in ("/gpu drain n1", "/gpu resume n1", f"/gpu boost {bob.name} 1h"):
            assert "only an admin may" in slack.ask("bob", line).text
        assert "/gpu drain" not in slack.ask("bob", "/gpu help").text
        site.configure(f'admins = ["{bob.name}"]', nodes=["n1"], more=table)
        assert "goes first" in slack.ask("bob", f"/gpu boost {bob.name} 1h").text
        site.configure(nodes=["n1"], more=table)
        assert "only an admin may" in slack.ask("bob", f"/gpu boost {bob.name} off").text

        # A request that only waits is withdrawn with one click.
        ann.reaches(ann.detach("reserve", "-g", "2"), "running")
        waiting = bob.detach("run", "--", "true")
        mine = slack.ask("bob", "/gpu mine")
        shown = mine.body
        assert "You have released it" in slack.click("bob", mine, "Release").reply().text
        assert (bob.state_of(waiting), bob.name in bob.lease(waiting)["reason"]) == ("released", True)

        ann.gpu("leave", "--account", bob.name, "-y")
        assert "Sorry" in slack.click("bob", mine, "Release", body=shown).reply().text
        eventually(lambda: "not linked" in slack.ask("bob", "/gpu mine").text)
        ann.gpu("team", "--allow", bob.name)
        assert "not linked" in slack.ask("bob", "/gpu mine").text
