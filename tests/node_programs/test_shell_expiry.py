"""Once a lease has ended, no shell or process that had its GPUs can still use them."""

import select
import subprocess
import sys
import textwrap

import pytest

from gpucoord.node_programs.supervisor.shells import START_UP_S
from tests.support.waiting import eventually

EXPORTS = {
    "bash": 'eval "$(gpu reserve --export --gpu-ids 2)"',
    "zsh -f": 'eval "$(gpu reserve --export --gpu-ids 2)"',
    "dash": 'eval "$(gpu reserve --export --gpu-ids 2)"',
    "fish": "gpu reserve --export --gpu-ids 2 | source",
    "tcsh": 'eval "`gpu reserve --export --gpu-ids 2`"',
}
BURN = "python train.py 0"


@pytest.fixture
def cluster(cluster):
    """Without this folder, an interactive fish spends seconds reading all manual pages."""
    (cluster.nodes["n1"].home / ".local/share/fish/generated_completions").mkdir(parents=True, exist_ok=True)
    return cluster


def has_gpu_2_until_the_lease_ends(cluster, terminal):
    cluster.reaches("1", "running")
    terminal.type(BURN)
    terminal.shows("simulated GPU 2")
    cluster.gpu("release", "-y", "1")
    cluster.reaches("1", "released")


@pytest.mark.only("n1")
@pytest.mark.parametrize("shell", EXPORTS)
def test_a_shell_that_exported_a_lease_loses_its_gpus_with_it(cluster, shell):
    terminal = cluster.terminal(shell=shell, columns=200)
    terminal.type(EXPORTS[shell])
    eventually(lambda: cluster.status()["leases"], terminal.screen)
    has_gpu_2_until_the_lease_ends(cluster, terminal)
    eventually(lambda: not list(cluster.root.glob("**/lease-*")))
    terminal.type(BURN)
    assert "lease 1 has ended" in terminal.shows("no GPU is visible")


@pytest.mark.only("n1")
def test_a_script_loses_its_gpus_when_the_time_is_up_and_keeps_those_of_a_later_lease(cluster):
    script = """eval "$(gpu reserve --export -t 1s)"; gpu wait 1; until [ -z "$GPU_LEASE_ID" ]; do sleep 0.1; done
        echo "[$CUDA_VISIBLE_DEVICES]"
        eval "$(gpu reserve --export --gpu-ids 1)"; eval "$(gpu reserve --export --gpu-ids 3)"
        gpu release 2; kill -URG $$; echo "[$CUDA_VISIBLE_DEVICES]"
    """
    result = cluster.run("bash", "-c", script)
    assert (result.stdout, result.stderr.count("sees no GPU")) == ("[]\n[3]\n", 1)


@pytest.mark.shared
@pytest.mark.only("n1")
def test_a_loop_that_is_piped_loses_its_gpus_too(cluster):
    loop = 'for step in 1 2; do echo "[$CUDA_VISIBLE_DEVICES]"; gpu release; done | cat'
    script = f'eval "$(gpu reserve --export --gpu-ids 2)"; {loop}'
    for shell in ("bash", "zsh", "bash -i", "zsh -fi"):
        assert cluster.run(*shell.split(), "-c", script).stdout == "[2]\n[]\n", shell


@pytest.mark.shared
@pytest.mark.only("n1")
def test_a_script_is_not_disturbed_by_the_end_of_its_lease(cluster):
    slow = "gpu wait $GPU_LEASE_ID; sleep 1"
    script = f"""set -u; eval "$(gpu reserve --export -t 1s)"; ({slow}; echo work; exit 7) & wait $!; echo $?
        eval "$(gpu reserve --export -t 1s)"; mkfifo $$; ({slow}; echo line) > $$ & read word < $$; echo $word
        false; echo "$? [$CUDA_VISIBLE_DEVICES]"
    """
    scripts = {shell: cluster.spawn(shell, "-c", script) for shell in ("bash", "zsh", "ksh", "dash")}
    for shell, process in scripts.items():
        assert (process.communicate(timeout=90)[0], process.returncode) == (b"work\n7\nline\n1 []\n", 0), shell


@pytest.mark.shared
@pytest.mark.only("n1")
def test_a_tcsh_script_is_not_disturbed_either(cluster):
    lines = [EXPORTS["tcsh"], "gpu release", "false", 'echo "$status [$CUDA_VISIBLE_DEVICES]"', ""]
    (cluster.project / "job.csh").write_text("\n".join(lines))
    assert cluster.run("tcsh", "-f", "job.csh").stdout == "1 []\n"


@pytest.mark.shared
@pytest.mark.only("n1")
def test_the_check_changes_nothing_that_a_bash_script_can_see(cluster):
    script = 'set -ex; true last; echo $_; true | (exit 3) | true; echo "${PIPESTATUS[@]}"'
    plain, leased = (
        cluster.run("bash", "-c", f"{each} {script}") for each in ("", 'eval "$(gpu reserve --export 2>/dev/null)";')
    )
    assert leased.stdout == plain.stdout == "last\n0 3 0\n"
    assert sorted(leased.stderr.splitlines()) == sorted(plain.stderr.splitlines())


@pytest.mark.only("n1")
def test_a_python_process_is_told_and_sees_no_gpu(cluster):
    source = """
        import os, time, gpucoord
        gpucoord.reserve(time="1s")
        while os.environ["CUDA_VISIBLE_DEVICES"]:
            time.sleep(0.05)
        print(os.environ["NVIDIA_VISIBLE_DEVICES"], "GPU_LEASE_ID" in os.environ, flush=True)
        input()
    """
    process = cluster.spawn(sys.executable, "-c", textwrap.dedent(source), stdin=subprocess.PIPE)

    eventually(lambda: select.select([process.stdout], [], [], 0)[0])
    assert process.stdout.readline() == b"none False\n"
    assert b"lease 1" in process.stderr.readline()


def reserve(cluster, gpu=2, lease="1", **options):
    terminal = cluster.terminal(columns=200, shell="sh", **options)
    terminal.type(f"gpu reserve --on n1 --gpu-ids {gpu}")
    eventually(lambda: len(cluster.status()["leases"]) == int(lease), terminal.screen)
    cluster.reaches(lease, "running")
    eventually(lambda: cluster.tmux("n1", "list-clients", "-t", f"=gpu-{lease}", code=None), terminal.screen)
    return terminal


def loses_its_gpus_at_the_end(cluster, terminal):
    terminal.type(BURN)
    terminal.shows("simulated GPU 2")
    cluster.configure(policy='empty_limit = "1s"')
    cluster.reaches("1", "expired")
    eventually(lambda: list(cluster.state_dir("n1").glob("runs/*/over")))


@pytest.mark.only("n1")
@pytest.mark.parametrize("other", ["zsh", "fish"])
def test_a_bashrc_that_hands_over_to_another_shell_changes_nothing(cluster, other):
    cluster.add_to_file("n1", ".bashrc", f"export CUDA_VISIBLE_DEVICES=0\ncase $- in *i*) exec {other};; esac")
    cluster.add_to_file("n1", ".zshrc", "")
    terminal = reserve(cluster)
    loses_its_gpus_at_the_end(cluster, terminal)
    terminal.shows("sees no GPU")
    terminal.type(BURN)
    terminal.shows("no GPU is visible")


@pytest.mark.only("n1")
@pytest.mark.parametrize(("shell", "file"), [("tcsh", ".cshrc"), ("ksh", ".kshrc")])
def test_tcsh_and_ksh_lose_their_gpus_at_the_end(cluster, shell, file):
    cluster.add_to_file("n1", file, "setenv CUDA_VISIBLE_DEVICES 0" if shell == "tcsh" else "")
    terminal = reserve(cluster, env={"SHELL": f"/usr/bin/{shell}"})
    loses_its_gpus_at_the_end(cluster, terminal)
    terminal.type(BURN)
    assert "sees no GPU" in terminal.shows("no GPU is visible")


@pytest.mark.only("n1")
def test_the_leases_own_shell_stays_open(cluster):
    cluster.add_to_file("n1", ".zshrc", "")
    terminals = {}
    for gpu, shell in enumerate(["bash", "zsh", "fish", "dash"]):
        lease = str(gpu + 1)
        terminal = terminals[lease] = reserve(cluster, gpu, lease, env={"SHELL": f"/usr/bin/{shell}"})
        terminal.type(BURN)
        terminal.shows(f"simulated GPU {gpu}")
    cluster.configure(policy='empty_limit = "1s"')
    for lease in terminals:
        cluster.reaches(lease, "expired")
    eventually(lambda: len(list(cluster.state_dir("n1").glob("runs/*/over"))) == len(terminals))
    for terminal in terminals.values():
        terminal.type(f"sleep {START_UP_S}; echo sl'ept'")
    for terminal in terminals.values():
        terminal.shows("slept")
    cluster.gpu("run", "sleep", "3")  # each supervisor has looked at its shell by the end of this
    for lease, terminal in terminals.items():
        terminal.type("echo still 'here'")
        terminal.shows("still here")
        assert cluster.tmux("n1", "list-clients", "-t", f"=gpu-{lease}")


@pytest.mark.only("n1")
def test_a_shell_that_was_started_by_hand_inside_it_is_closed(cluster):
    terminal = reserve(cluster)
    terminal.type("PS1=in'ner>' dash")
    terminal.shows("inner>")  # a line that is typed while bash still edits the first one would lose its newline
    loses_its_gpus_at_the_end(cluster, terminal)
    terminal.shows("This dash still had its GPUs, so it is closed")
    terminal.type(BURN)
    terminal.shows("no GPU is visible")


@pytest.mark.shared
@pytest.mark.only("n2")
@pytest.mark.parametrize("line", ["exec zsh", "exec tmux", "read answer", "exit"])
def test_a_start_up_file_that_takes_over_a_login_is_named_with_its_guard(cluster, line):
    cluster.add_to_file("n2", ".bashrc", line)
    error = cluster.gpu("run", "--on", "n2", "true", code=None).stderr
    assert ".bashrc" in error and "case $- in" in error


@pytest.mark.only("n1")
def test_a_window_with_a_command_of_its_own_has_the_leases_gpus_until_it_ends(cluster):
    def seen_by_a_new_window(name):
        command = f'echo "[$CUDA_VISIBLE_DEVICES]" > {cluster.project}/{name}'
        cluster.tmux("n1", "new-window", "-d", "-t", "gpu-1:", command)
        return cluster.written(name)

    terminal = reserve(cluster)
    assert seen_by_a_new_window("before") == "[2]"
    loses_its_gpus_at_the_end(cluster, terminal)
    assert seen_by_a_new_window("after") == "[]"
