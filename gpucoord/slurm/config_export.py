"""Slurm's config for the nodes, weights and quotas that a team has, and what of those has no equivalent there."""

import math
import re
from collections.abc import Iterator
from itertools import groupby

import msgspec

from gpucoord.api.cluster import Hardware, Rules
from gpucoord.common.strings import commas
from gpucoord.model.settings import Policy, Quota, Quotas
from gpucoord.model.sweep import MOST_MEMBERS
from gpucoord.slurm.notation import minutes, write_time

CLUSTER = "gpucoord"
EVERYBODY = "team"  # the account of those who are in no group
NAME = re.compile(r"[A-Za-z0-9_][A-Za-z0-9_.@-]*")
SHARES_PER_WEIGHT = 100
CGROUP_CONF = (
    "# A job can use only the GPUs, CPUs and RAM that it was given.",
    *("ConstrainDevices=yes", "ConstrainCores=yes", "ConstrainRAMSpace=yes"),
)
RAM_FOR_JOBS_PCT = 95  # Slurm drains a node that has less RAM than its config says, as after a change of kernel.
ALWAYS_DIFFERENT = (
    "A time limit is strict in Slurm: there is no overtime, and idle reservations are not taken back.",
    "A job without --cpus and --mem is limited too: to its GPUs' part of the node.",
    "Slurm does not see work that was started by hand. Close the nodes to plain ssh (pam_slurm_adopt).",
    "--share, --preemptible, --restart, bookings and hooks need Slurm's shards, QOS, requeue, reservations and mail.",
)


def gres_type(model: str | None) -> str:
    """Return a type for the model. Slurm requires a type to be part of the name that it would detect itself."""
    return re.sub(r"[^a-z0-9_-]", "", (model or "").lower().replace(" ", "_").removeprefix("nvidia_")) or "gpu"


class Export:
    def __init__(self, rules: Rules, controller: str) -> None:
        self._rules, self._controller = rules, controller
        self._policy, self._quotas = msgspec.convert(rules["policy"], Policy), msgspec.convert(rules["quotas"], Quotas)
        self._nodes = {name: node for name, node in rules["hardware"].items() if node["gpus"]}
        self._groups = {name: group for name, group in self._quotas.groups.items() if NAME.fullmatch(name)}
        members = (member for group in self._quotas.groups.values() for member in group.members)
        self._people = sorted({*rules["accounts"], *self._quotas.users, *members})

    def files(self) -> dict[str, str]:
        knows_all_ram = all(node["memory_mib"] for node in self._nodes.values())
        parts = {
            "slurm.conf": self._slurm_conf(),
            "gres.conf": self._gres_conf(),
            "cgroup.conf": CGROUP_CONF if knows_all_ram else CGROUP_CONF[:-1],
            "accounts.cfg": self._accounts(),
        }
        return {name: "".join(f"{line}\n" for line in lines) for name, lines in parts.items()}

    def without_equivalent(self) -> Iterator[str]:
        kinds = {"users": self._quotas.users, "groups": self._quotas.groups, "nodes": self._quotas.nodes}
        tables = {"policy": Quota(cap=self._policy.cap)}
        tables |= {f"{kind}.{name}": quota for kind, named in kinds.items() for name, quota in named.items()}
        for key, why in (("cap", "a cap that binds only while others wait"), ("guarantee", "a guarantee")):
            if where := [f"{name}.{key}" for name, table in tables.items() if getattr(table, key) is not None]:
                yield f"{commas(where)}: Slurm has no simple form of {why}, so it is left out."
        if limited := self._quotas.nodes:
            yield f"The limits of {commas(limited)} are left out: such a node needs a partition of its own."
        if not_joined := [
            name for name in self._people if name not in self._rules["accounts"] and NAME.fullmatch(name)
        ]:
            yield f"Not joined, or only a $GPU_USER: {commas(not_joined)}. Slurm needs a Unix account for each person."
        if odd := [name for name in (*self._people, *self._quotas.groups) if not NAME.fullmatch(name)]:
            yield f"Left out, because Slurm cannot have such a name: {commas(map(repr, odd))}."
        if twice := [name for name in self._people if len(self._groups_of(name)) > 1]:
            yield f"In several groups: {commas(twice)}. A job counts against only one, by default the first."
        if split := [name for name, node in self._nodes.items() if any(gpu["is_split"] for gpu in node["gpus"])]:
            yield f"MIG is on at {commas(split)}, and those GPUs are left out: instances need AutoDetect=nvml."
        if unread := [name for name, node in self._rules["hardware"].items() if not (node["cpus"] and node["gpus"])]:
            yield f"Not read, so guessed or left out: {commas(unread)}. Compare with `slurmd -C` there."
        yield from ALWAYS_DIFFERENT

    def _slurm_conf(self) -> Iterator[str]:
        policy = self._policy
        yield from (f"ClusterName={CLUSTER}", f"SlurmctldHost={self._controller}", "SlurmUser=slurm")
        yield from ("StateSaveLocation=/var/lib/slurm/slurmctld", "SlurmdSpoolDir=/var/lib/slurm/slurmd")
        yield from ("ProctrackType=proctrack/cgroup", "TaskPlugin=task/cgroup", "ReturnToService=2")
        yield from ("SchedulerType=sched/backfill", "SelectType=select/cons_tres")
        # Slurm takes a node whose RAM is not given to have 1 MiB, and could then start next to nothing there.
        ram = {name: (node["memory_mib"] or 0) * RAM_FOR_JOBS_PCT // 100 for name, node in self._nodes.items()}
        cpus = {name: node["cpus"] or len(node["gpus"]) for name, node in self._nodes.items()}
        if all(ram.values()):
            yield "SelectTypeParameters=CR_CPU_Memory"
            yield f"DefMemPerCPU={max(1, min(ram[name] // cpus[name] for name in ram))}"
        else:
            yield "SelectTypeParameters=CR_CPU"
        yield from ("GresTypes=gpu", f"KillWait={min(65533, math.ceil(policy.kill_after))}")
        yield from (f"MaxArraySize={MOST_MEMBERS + 1}", f"MaxJobCount={5 * MOST_MEMBERS}")
        yield "\n# Fair share and limits need slurmdbd, with accounts.cfg loaded."
        yield from ("AccountingStorageType=accounting_storage/slurmdbd", "AccountingStorageTRES=gres/gpu")
        yield from ("AccountingStorageEnforce=associations,limits", "AccountingStoreFlags=job_comment")
        yield "JobAcctGatherType=jobacct_gather/cgroup"
        yield from ("PriorityType=priority/multifactor", f"PriorityDecayHalfLife={write_time(policy.half_life)}")
        yield from ("PriorityWeightFairshare=10000", "PriorityWeightAge=1000", "")
        for name, node in self._nodes.items():
            counts = [f"gpu:{kind}:{len(list(some))}" for kind, some in groupby(kind for kind, _ in _devices(node))]
            words = [f"NodeName={name}", f"CPUs={cpus[name]}"]
            host = (node["hostname"] or name).partition(".")[0]
            words += [f"NodeHostname={host}"] if host != name else []
            words += [f"RealMemory={ram[name]}"] if ram[name] else []
            words += [f"Gres={','.join(counts)}"] if counts else []
            yield " ".join(words)
        per_gpu = min(max(1, cpus[name] // len(node["gpus"])) for name, node in self._nodes.items())
        yield "\n# Only GPUs count towards fair share."
        yield f'PartitionName=gpu Nodes=ALL Default=YES DefCpuPerGPU={per_gpu} TRESBillingWeights="GRES/gpu=1"'

    def _gres_conf(self) -> Iterator[str]:
        for name, node in self._nodes.items():
            for kind, minor in _devices(node):
                yield f"NodeName={name} Name=gpu Type={kind} File=/dev/nvidia{minor}"

    def _accounts(self) -> Iterator[str]:
        groups = self._groups
        accounts = dict.fromkeys([EVERYBODY, *map(str.lower, groups)])
        yield from (
            "# Once slurmctld has started, which makes GPUs known to slurmdbd: sacctmgr load accounts.cfg",
            f"Cluster - '{CLUSTER}'",
            "Parent - 'root'",
        )
        for account in accounts:
            cap = next((group.hard_cap for name, group in groups.items() if name.lower() == account), None)
            # `parent` keeps shares between people, as they are here, and not between groups.
            yield f"Account - '{account}':Fairshare=parent" + ("" if cap is None else f":GrpTRES=gres/gpu={cap}")
        for account in accounts:
            yield f"Parent - '{account}'"
            for name in filter(NAME.fullmatch, self._people):
                if account in (its := [each.lower() for each in self._groups_of(name)] or [EVERYBODY]):
                    yield ":".join([f"User - '{name}'", f"DefaultAccount='{its[0]}'", *self._limits(name)])

    def _groups_of(self, person: str) -> list[str]:
        return [name for name, group in self._groups.items() if person in group.members]

    def _limits(self, person: str) -> Iterator[str]:
        own = self._quotas.users.get(person, Quota())
        of_groups = max((self._groups[name].max_time or 0 for name in self._groups_of(person)), default=0)
        cap = self._policy.hard_cap if own.hard_cap is None else own.hard_cap
        yield f"Fairshare={max(1, round((own.weight or 1) * SHARES_PER_WEIGHT))}"
        if cap is not None:
            yield f"GrpTRES=gres/gpu={cap}"
        if longest := own.max_time or of_groups or self._policy.max_time:
            yield f"MaxWallDurationPerJob={minutes(longest)}"
        if person in self._rules["admins"]:
            yield "AdminLevel='Operator'"


def _devices(node: Hardware) -> list[tuple[str, int]]:
    whole = (gpu for gpu in node["gpus"] if not gpu["is_split"])
    return sorted((gres_type(gpu["name"]), gpu["index"] if gpu["minor"] is None else gpu["minor"]) for gpu in whole)
