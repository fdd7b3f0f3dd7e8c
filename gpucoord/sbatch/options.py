"""Which options `sbatch` has, and what becomes of each here."""

from collections.abc import Sequence

from gpucoord.common.errors import BadRequest
from gpucoord.common.strings import excerpt
from gpucoord.node_programs.steps import command_line
from gpucoord.node_programs.steps.command_line import BadOption, Option, UnknownOption, by_name

Settings = dict[str, str]  # by long name. An option that was given without a value has ""

# `Option` explains how these are written.
HONOURED = """
a/array= b/begin= D/chdir= comment= C/constraint= cpus-per-gpu= c/cpus-per-task= d/dependency= m/distribution=
e/error= x/exclude= exclusive? export= G/gpus= gpus-per-node= gpus-per-task= gres= h/help ignore-pbs i/input=
J/job-name= kill-on-invalid-dep= mem= mem-per-cpu= mem-per-gpu= mincpus= no-requeue w/nodelist= N/nodes= n/ntasks=
ntasks-per-gpu= ntasks-per-node= tasks-per-node= open-mode= o/output= O/overcommit parsable Q/quiet requeue signal=
gpu-bind= test-only t/time= anywhere json project= usage V/version W/wait wrap=
"""
# These choose among a site's queues and accounts, send mail, or only tune speed.
IGNORED = """
A/account= acctg-freq= batch= cluster= cluster-constraint= M/clusters= contiguous S/core-spec= cores-per-socket=
cpu-freq= delay-boot= extra= B/extra-node-info= get-user-env? gpu-freq= gres-flags= hint= L/licenses=
mail-type= mail-user= mcs-label= mem-bind= network= nice? k/no-kill? ntasks-per-core= ntasks-per-socket= oom-kill-step?
s/oversubscribe p/partition= power= prefer= priority= profile= propagate? q/qos= reservation= segment= sockets-per-node=
spread-job switches= thread-spec= threads-per-core= time-min= tmp= tres-bind= use-min-nodes v/verbose wait-all-nodes=
wckey=
"""
REFUSED = {
    "bb=": "there are no burst buffers here: copy the files in the script",
    "bbf=": "there are no burst buffers here: copy the files in the script",
    "container=": "start the container in the script, or use `gpu run --image`",
    "deadline=": "a job waits for as long as it takes: leave it out, and `gpu release` the job if it is too late",
    "export-file=": "list the variables in --export",
    "gid=": "a job runs with your own groups: run `newgrp` before you submit it",
    "gpus-per-socket=": "use --gpus-per-node",
    "H/hold": "nothing could release the job: submit it when it may start, or use --dependency",
    "F/nodefile=": "list the nodes in --nodelist",
    "reboot": "nodes are never rebooted: leave it out",
    "tres-per-task=": "use --cpus-per-task and --gpus-per-task",
    "uid=": "nobody runs commands as somebody else: leave it out",
}
# In each group, a later option or a stronger source replaces the others.
RIVALS = (("mem", "mem-per-cpu", "mem-per-gpu"), ("requeue", "no-requeue"), ("cpus-per-task", "cpus-per-gpu"))


OPTIONS = by_name([*HONOURED.split(), *IGNORED.split(), *REFUSED])
HELP_OF = {"sbatch": "gpu sbatch --help", "srun": "srun --help"}


def read_words(
    words: Sequence[str], known: dict[str, Option] = OPTIONS, program: str = "sbatch"
) -> tuple[Settings, list[str]]:
    """Return the options, and the words from the first one that is no option."""
    try:
        return command_line.read(words, known)
    except UnknownOption as option:
        raise BadRequest(f"{program} has no option {excerpt(str(option))}: see `{HELP_OF[program]}`") from None
    except BadOption as error:
        raise BadRequest(str(error)) from None


def combine(*sources: Settings) -> Settings:
    """Combine the sources, of which a later one is stronger."""
    settings: Settings = {}
    for source in sources:
        for group in (group for group in RIVALS if not source.keys().isdisjoint(group)):
            given = [name for name in source if name in group]
            if len(given) > 1 and "requeue" not in group:
                raise BadRequest(f"--{given[0]} and --{given[1]} exclude each other: keep one of them")
            settings = {name: value for name, value in settings.items() if name not in group}
            source = {name: value for name, value in source.items() if name not in given[:-1]}
        settings |= source
    return settings


def ignored_among(settings: Settings) -> list[str]:
    """Return the options that mean nothing here. Raise for one that would change the result and cannot be honoured."""
    for name, fix in zip(by_name(REFUSED), REFUSED.values(), strict=True):
        if name in settings:
            raise refusal(f"--{name}", fix)
    ignored = by_name(IGNORED.split())
    return [f"--{name}" for name in settings if name in ignored]


def refusal(option: str, fix: str) -> BadRequest:
    return BadRequest(f"{option} cannot be honoured: {fix}")
