"""What a person at a terminal sees and types."""

import re
import shutil

import pytest

from gpucoord.cli.output.terminal import width
from tests.support.terminal import needs_ssh_terminals
from tests.support.waiting import eventually, is_running


@pytest.mark.shared
@pytest.mark.parametrize("node", ["n1", "n2"], ids=["here", "over ssh"])
def test_pdb_works_and_its_output_stays_in_the_scrollback(cluster, node):
    lease = cluster.next_id()
    (cluster.project / "debug.py").write_text("answer = 6\nbreakpoint()\nraise SystemExit(7)\n")
    terminal = cluster.terminal()
    terminal.type(f"gpu run --on {node} -- python debug.py; echo code=$?")
    terminal.shows("(Pdb)")
    terminal.type("p answer * 7")
    terminal.shows("\n42\n")
    terminal.type("c")
    assert f"lease {lease} has {node}:0" in terminal.shows("code=7")
    terminal.type("stty -a | grep -o ' icanon'")
    terminal.shows("\n icanon")


@pytest.mark.shared
@pytest.mark.only("n2")
def test_ctrl_c_interrupts_the_job_and_ctrl_z_only_the_client(cluster):
    lease = cluster.next_id()
    terminal = cluster.terminal()
    terminal.type("gpu run --on n2 -- python train.py 600")
    terminal.shows("step 1/")
    terminal.press("C-z")
    terminal.shows("Stopped")
    steps = cluster.gpu("logs", lease).stdout.count("step")
    eventually(lambda: f"step {steps + 1}/" in cluster.gpu("logs", lease).stdout)
    terminal.type("fg; echo code=$?")
    terminal.shows(f"step {steps + 1}/")
    terminal.press("C-c")
    assert "interrupted" in terminal.shows("code=130")


@pytest.mark.shared
@pytest.mark.only("n2")
def test_the_job_has_the_terminals_size(cluster):
    terminal = cluster.terminal(columns=101, rows=33)
    terminal.type("gpu run -- sh -c 'while stty size; do sleep 0.2; done'")
    terminal.shows("33 101")
    terminal.tmux("resize-window", "-x", "90", "-y", "30")
    terminal.shows("30 90")


@pytest.mark.shared
@pytest.mark.only("n2")
def test_redirecting_one_stream_leaves_the_others_on_the_terminal(cluster):
    terminal = cluster.terminal()
    terminal.type(
        """gpu run -- sh -c 'test -t 2 && echo "name"? >&2; read name; echo "hi $name"' > out; echo code=$?"""
    )
    terminal.shows("name?")
    terminal.type("there")
    terminal.shows("code=0")
    assert (cluster.project / "out").read_bytes() == b"hi there\n"


@pytest.mark.shared
@pytest.mark.only("n2")
@needs_ssh_terminals
def test_closing_the_terminal_leaves_the_job_to_attach_to(cluster):
    lease = cluster.next_id()
    terminal = cluster.terminal()
    terminal.type("gpu run --on n2 -- sh -c 'echo read$0; read word; echo got $word; exit 9' y")
    terminal.shows("ready")
    terminal.close()

    another = cluster.terminal()
    another.type("gpu attach")
    another.shows("ready")
    another.type("it")
    another.shows(f"lease {lease} failed (exit code 9)")
    assert "got it" in cluster.gpu("logs", lease).stdout


@pytest.mark.shared
@pytest.mark.only("n2")
def test_release_asks_before_stopping_live_work(cluster):
    lease = cluster.hold("--name", "precious")
    terminal = cluster.terminal()
    terminal.type("gpu release")
    terminal.shows("Stop precious")
    terminal.type("")
    terminal.shows("nothing was released")
    assert cluster.lease(lease)["state"] == "running"
    terminal.type("clear; gpu release")
    eventually(lambda: terminal.last_line().endswith("[y/N]"))
    terminal.type("y")
    terminal.shows(f"lease {lease} released")


def test_status_fits_80_columns_and_lets_no_escape_sequence_through(cluster):
    hostile = "\x1b]0;owned\x07\x1b[2J\x9b1m\u202e"
    cluster.hold("--name", f"訓練{hostile}", "--note", f"{hostile} [bold] 🙂 " + "long " * 40)
    cluster.work_by_hand("n2", 0, name=f"/opt/{hostile}\udcff --token secret")
    waiting = cluster.detach("reserve", "-g", "4", "--note", hostile)
    cluster.gpus_reach("n2", ["unleased", "free"])
    cluster.gpu("release", waiting)
    cluster.detach("reserve", "-g", "4", "--name", hostile)

    for words in (["status"], ["status", "--json"], ["show", "1"], ["show", "3"], ["history"], ["doctor"]):
        output = cluster.gpu(*words).stdout
        assert output.replace("\n", "").isprintable(), words
        assert "secret" not in output

    terminal = cluster.terminal()
    terminal.type("gpu")
    lines = terminal.shows("GPUs free").splitlines()
    assert max(map(width, lines)) <= 80
    assert re.search(r"\x1b\[32mfree", terminal.screen("-e"))
    terminal.type("clear; NO_COLOR=1 gpu; echo plain$?")
    terminal.shows("plain0")
    assert "\x1b[32m" not in terminal.tmux("capture-pane", "-pe")


@pytest.mark.shared
@pytest.mark.parametrize("node", ["n1", pytest.param("n2", marks=needs_ssh_terminals)], ids=["here", "over ssh"])
def test_reserve_opens_a_shell_in_which_gpu_commands_work(cluster, node):
    lease = cluster.next_id()
    with (cluster.nodes[node].home / ".bashrc").open("a") as bashrc:
        bashrc.write("export CUDA_VISIBLE_DEVICES=5 FROM_RC=yes\n")
    terminal = cluster.terminal(env={"MINE": "kept"})
    terminal.type(f"gpu reserve -g 2 -t 2h --on {node}")
    terminal.shows(f"(lease {lease})")
    terminal.type("echo $HOSTNAME $CUDA_VISIBLE_DEVICES $FROM_RC $MINE ${PWD##*/}")
    terminal.shows(f"{node} 0,1 yes kept {cluster.project.name}")
    terminal.type("gpu extend 1h")
    terminal.shows("(3h left)")

    terminal.press("C-b", "d")
    terminal.shows(f"lease {lease} goes on")
    terminal.type(f"gpu attach {lease}")
    terminal.shows("(3h left)")
    terminal.type("gpu release")
    terminal.shows(f"lease {lease} released")
    assert cluster.states(node)[:2] == ["free", "free"]


@pytest.mark.only("n1")
def test_leaving_the_shell_ends_the_lease_and_spares_work_under_nohup(cluster):
    terminal = cluster.terminal()
    terminal.type("gpu reserve")
    terminal.shows("(lease 1)")
    terminal.type("nohup python train.py 600 & echo $! > pid")
    eventually(lambda: cluster.node("n1")["gpus"][0]["processes"])
    terminal.type("exit")
    terminal.shows("lease 1 completed")
    assert is_running(cluster.written("pid"))
    assert cluster.states("n1")[0] == "unleased"


@pytest.mark.shared
@pytest.mark.only("n1")
def test_a_second_window_belongs_to_the_lease(cluster):
    lease = cluster.detach("reserve", "--gpu-ids", "2")
    session = f"=gpu-{lease}:"
    first = cluster.tmux("n1", "display", "-p", "-t", session, "#{pane_pid}")
    cluster.tmux("n1", "new-window", "-t", session)
    typed = "nohup setsid sh -c 'echo $$ $CUDA_VISIBLE_DEVICES > second; exec sleep 600' &"
    cluster.tmux("n1", "send-keys", "-t", session, typed, "Enter")
    pid, visible = cluster.written("second").split()
    assert visible == "2"

    assert "nohup setsid" in cluster.gpu("logs", lease).stdout
    cluster.tmux("n1", "kill-window", "-a", "-t", session)
    eventually(lambda: not is_running(first))
    assert cluster.lease(lease)["state"] == "running"
    cluster.gpu("release", lease)
    cluster.reaches(lease, "released")
    assert not is_running(pid)


@pytest.mark.only("n1")
def test_what_a_closed_window_left_running_is_still_stopped_with_the_lease(cluster):
    lease = cluster.detach("reserve")
    session = f"=gpu-{lease}:"
    cluster.tmux("n1", "new-window", "-d", "-t", session)
    eventually(lambda: len(list(cluster.state_dir("n1").glob("runs/*/*.window"))) == 2)
    cluster.tmux("n1", "send-keys", "-t", session, "nohup sh -c 'echo $$ > pid; exec sleep 600' &", "Enter")
    pid = cluster.written("pid")
    cluster.tmux("n1", "send-keys", "-t", session, "exit", "Enter")
    eventually(lambda: cluster.tmux("n1", "display", "-p", "-t", session, "#{session_windows}") == "1\n")
    assert is_running(pid)
    cluster.gpu("release", lease)
    cluster.reaches(lease, "released")
    assert not is_running(pid)


@pytest.mark.only("n1")
@pytest.mark.parametrize("shell", ["bash", "zsh", "fish", "dash"])
def test_a_lapsed_shell_stays_open_and_its_next_command_sees_no_gpu(cluster, shell):
    if not shutil.which(shell):
        pytest.skip(f"{shell} is not installed")
    home = cluster.nodes["n1"].home
    (home / ".config/fish").mkdir()
    (home / ".local/share/fish/generated_completions").mkdir(parents=True)  # or fish spends seconds making them
    for rc in (".zshrc", ".bashrc", ".config/fish/config.fish"):
        (home / rc).write_text("export CUDA_VISIBLE_DEVICES=5\n")
    cluster.configure(policy='empty_limit = "1h"')
    lease = cluster.detach("reserve", env={"SHELL": shutil.which(shell)})

    def type_there(line):
        cluster.tmux("n1", "send-keys", "-t", f"=gpu-{lease}:", line, "Enter")

    type_there("""sh -c 'echo "[$CUDA_VISIBLE_DEVICES]" > before'""")
    assert cluster.written("before") == "[0]"
    cluster.configure(policy='empty_limit = "1s"')
    assert cluster.reaches(lease, "expired")["reason"] == "its GPUs were empty for 1s"
    eventually(lambda: not cluster.job_files())  # the order that follows the lapse
    type_there("""sh -c 'echo "[$CUDA_VISIBLE_DEVICES]" > after'""")
    assert cluster.written("after") == "[]"
    assert "sees no GPU" in cluster.tmux("n1", "capture-pane", "-pJ", "-t", f"=gpu-{lease}:")


@pytest.mark.only("n2")
@pytest.mark.parametrize(
    ("shell", "setup"),
    [
        ("bash", 'eval "$(gpu completion bash)"'),
        ("zsh", 'autoload compinit; compinit -u; eval "$(gpu completion zsh)"'),
        ("fish", "gpu completion fish | source"),
    ],
)
def test_tab_completes_verbs_flags_and_nodes(cluster, shell, setup):
    if not shutil.which(shell):
        pytest.skip(f"{shell} is not installed")
    (cluster.nodes["n1"].home / ".local/share/fish/generated_completions").mkdir(parents=True)
    terminal = cluster.terminal(shell="zsh -f" if shell == "zsh" else shell)
    terminal.type(f"{setup}; echo loaded > loaded")
    cluster.written("loaded")
    for typed, completed in [("gpu rese", "gpu reserve"), ("--dr", "reserve --dry-run"), ("--on n", "--on n2")]:
        terminal.tmux("send-keys", "-l", "--", typed, ";", "send-keys", "Tab")
        terminal.shows(completed)


@pytest.mark.shared
@pytest.mark.only("n2")
@pytest.mark.parametrize("form", ["{}", "bash -c '{}'", "bash -c '{}' </dev/null"], ids=["typed", "script", "no keys"])
def test_ctrl_c_leaves_a_loop_of_jobs(cluster, form):
    (cluster.project / "job").write_text("echo begun; exec sleep 600\n")
    terminal, lease = cluster.terminal(), cluster.next_id()
    terminal.type(form.format("for n in 1 2; do gpu run -- sh job; done"))
    terminal.shows("begun")
    terminal.press("C-c")
    terminal.wait_for_prompt()
    assert (int(cluster.next_id()), cluster.status()["leases"]) == (int(lease) + 1, [])


@pytest.mark.shared
@pytest.mark.only("n2")
def test_ctrl_c_on_a_script_spares_its_background_job(cluster):
    terminal = cluster.terminal()
    terminal.type("bash -c 'nohup gpu run -- python train.py 600 & sleep 600'")
    cluster.written("nohup.out")
    terminal.press("C-c")
    terminal.wait_for_prompt()
    steps = cluster.written("nohup.out").count("step")
    eventually(lambda: f"step {steps + 2}/" in cluster.written("nohup.out"))


@pytest.mark.shared
@pytest.mark.only("n2")
def test_release_asks_about_work_in_a_shell_that_has_not_reached_the_gpu_yet(cluster):
    lease = cluster.detach("reserve", "--on", "n2")
    cluster.tmux("n2", "send-keys", "-t", f"=gpu-{lease}:", "tail -f /dev/null & echo yes > begun", "Enter")
    cluster.written("begun")
    terminal = cluster.terminal()
    terminal.type("gpu release")
    terminal.shows("Stop tail")


@pytest.mark.shared
@pytest.mark.only("n2")
def test_a_pager_down_the_pipeline_keeps_its_keys(cluster):
    pager = (
        "stty -icanon </dev/tty; read line; echo paging; until [ -e go ]; do sleep 0.15; done; head -c1 /dev/tty > key"
    )
    (cluster.project / "pager").write_text(pager)
    terminal = cluster.terminal()
    terminal.type("gpu run -- python train.py 600 | sh pager")
    terminal.shows("paging")
    terminal.press("q")
    terminal.shows("\nq")
    (cluster.project / "go").touch()
    assert cluster.written("key") == "q"
