"""Under --json, standard output is one JSON value, whatever goes wrong. These tests need no lab."""

import importlib
import json
import pkgutil
import re
import sys
from pathlib import Path

import pytest

import gpucoord
from gpucoord.cli import verbs
from gpucoord.cli.commands import boost
from gpucoord.cli.main import main
from gpucoord.cli.outcomes import Outcomes
from gpucoord.cli.output.json_result import print_json_list, set_result
from gpucoord.common.errors import GpuError, NotYours, Unreachable

REFERENCE = (Path(__file__).parents[2] / "docs/json.md").read_text()


@pytest.fixture
def gpu(monkeypatch, capsys):
    """Run a line in this process. With `doing`, that function is the whole command."""
    monkeypatch.setattr("gc.freeze", lambda: None)

    def gpu(line="boost ann --off --json", doing=None):
        monkeypatch.setattr(sys, "argv", ["gpu", *line.split()])
        if doing:
            monkeypatch.setattr(boost, "run", lambda args: doing())
        return main(), *capsys.readouterr()

    return gpu


def descendants(kind):
    return [kind, *(each for child in kind.__subclasses__() for each in descendants(child))]


def test_the_docs_list_exactly_the_codes_that_exist():
    for module in pkgutil.walk_packages(gpucoord.__path__, "gpucoord."):
        if re.search(r"(?m)^class \w+\(\w+\):", Path(importlib.util.find_spec(module.name).origin).read_text()):
            importlib.import_module(module.name)
    exist = {(kind.code, str(kind.exit_code)) for kind in descendants(GpuError) if kind.code != "interrupted"}
    listed = set(re.findall(r"(?m)^\| `(\w+)` \| (\d[^|]*) \|", REFERENCE))
    assert listed == exist | {("interrupted", "128 + the signal")}


def test_the_docs_have_the_result_of_every_verb_with_the_flag():
    cells = re.findall(r"(?m)^\| (`[^|]*) \|", REFERENCE.partition("## Results")[2])
    with_flag = {verb for verb in verbs.VERBS if "--json" in verbs.load(verb)[1]._option_string_actions}
    assert set(re.findall(r"`([\w-]+)`", " ".join(cells))) == with_flag


@pytest.mark.parametrize(
    "line",
    [
        "nonsense --json",
        "--json nonsense",
        "--json extend",
        "cancel --json --bogus",
        "wait 1 --timeout 5 --json",
        "status --mine --json --prometheus",
        "logs 1 --json",
        "run --json",
        "run --json -- true",
        "run -d --bogus 3 --json -- true",
        "run -d -t soon --json true",
        "run -d -t soon --json -- true --json",
        "exec 12 --json -- true",
        "serve --json",
    ],
)
def test_a_wrong_line_is_one_error_object(gpu, line, monkeypatch, tmp_path):
    monkeypatch.setenv("GPUCOORD_CONFIG", str(tmp_path / "config.toml"))
    code, out, err = gpu(line)
    message = err.removeprefix("gpu: ").removesuffix("\n")
    assert (code, json.loads(out)) == (2, {"error": {"code": "bad_request", "message": message, "exit_code": 2}})


@pytest.mark.parametrize(
    "line",
    [
        "run -t soon -- true --json",
        "run -t soon true --json",
        "run -d -t soon 7z --json",
        "run --bogus -- true --json",
        "run -t soon true --json -- x",
        "exec twelve --json",
    ],
)
def test_the_flag_of_the_users_command_is_not_ours(gpu, line):
    assert gpu(line)[:2] == (2, "")


def test_a_shell_is_never_given_a_message_to_eval(gpu, monkeypatch):
    monkeypatch.setattr("os.isatty", lambda fd: False)
    assert gpu("reserve --export --json")[:2] == (2, "sh -c 'exit 2'\n")


def test_text_goes_to_stderr_and_only_the_last_result_is_printed(gpu):
    def work():
        set_result({"step": 1})
        print("for people")
        set_result({"step": 2})

    assert gpu(doing=work) == (0, '{\n  "step": 2\n}\n', "for people\n")
    assert gpu("boost ann --off", doing=work) == (0, "for people\n", "")


@pytest.mark.parametrize(
    ("raised", "code", "exit_code"),
    [
        (NotYours("no"), "not_yours", 77),
        (PermissionError(13, "denied"), "failed", 1),
        (KeyboardInterrupt, "interrupted", 130),
    ],
)
def test_what_was_done_stands_beside_the_error(gpu, monkeypatch, raised, code, exit_code):
    def work():
        set_result({"id": "7"})
        raise raised

    monkeypatch.setattr("signal.raise_signal", lambda number: None)
    monkeypatch.setattr("signal.signal", lambda number, handler: None)
    status, out, _ = gpu(doing=work)
    value = json.loads(out)
    assert (status, value["id"], value["error"]["code"], value["error"]["exit_code"]) == (
        exit_code,
        "7",
        code,
        exit_code,
    )


def test_a_fault_of_ours_is_an_error_object_and_keeps_its_traceback(gpu, capsys):
    with pytest.raises(ZeroDivisionError):
        gpu(doing=lambda: 1 / 0)
    assert json.loads(capsys.readouterr().out)["error"]["code"] == "internal"


def test_a_long_list_is_printed_whole_or_not_at_all(gpu):
    rows = [{"name": "x" * 1000, "number": number} for number in range(2000)]

    def broken_off():
        yield from rows
        raise Unreachable("gone")

    assert json.loads(gpu(doing=lambda: print_json_list(rows))[1]) == rows
    assert json.loads(gpu(doing=lambda: print_json_list(broken_off()))[1]) == {"error": Unreachable("gone").as_json()}


def test_each_target_is_tried_until_the_back_end_is_lost_and_none_is_left_out(gpu):
    tried = []

    def act(target):
        tried.append(target)
        if error := {"b": NotYours("not yours"), "d": Unreachable("gone")}.get(target):
            raise error
        return {"state": "done"}

    def work():
        outcomes = Outcomes("id", "abcde")
        for target in "cbade":
            outcomes.attempt(target, act)
        outcomes.raise_errors()

    code, out, err = gpu(doing=work)
    fates = {each["id"]: each.get("state") or each["error"]["code"] for each in json.loads(out)["results"]}
    assert list(fates.items()) == list(zip("abcde", ["done", "not_yours", "done", *["unreachable"] * 2], strict=True))
    assert (code, tried, err) == (77, list("cbad"), "gpu: for b: not yours; for d, e: gone\n")
