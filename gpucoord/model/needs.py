"""The resources that a request needs.

`resources.feasibility.pools` compares them with what a node has, and `Capacity.shortage` with what it has left.
"""

import re
from collections.abc import Iterator, Sequence

from gpucoord.common.records import record, replace

LONGEST_LABEL = 500
AUTO_PORT, MOST_PORTS = 0, 16
PORT_RULE = "--port is `auto`, or the port that your server listens on, from 1024 to 65535"


@record
class Needs:
    gpus: int = 1  # how many on each node
    node_count: int = 1
    gpu_ids: tuple[int, ...] = ()
    model: str | None = None  # the text of --type
    min_mib: int | None = None
    share_mib: int | None = None
    port: int | None = None  # This and the next are set by `with_ports`, and read through `all_ports`.
    ports: tuple[int, ...] = ()
    cpus: int | None = None  # this and the next are for each node
    memory_mib: int | None = None

    @property
    def size(self) -> int:
        """The number of GPUs on all its nodes together."""
        return self.gpus * self.node_count

    @property
    def is_selective(self) -> bool:
        """Whether some GPUs would not do, because of their model or their memory."""
        return bool(self.model or self.min_mib or self.share_mib)

    @property
    def takes_cpus_or_ram(self) -> bool:
        """Whether it can have to wait for CPUs or RAM. A request for GPUs that names neither never does."""
        return bool(self.cpus or self.memory_mib or not self.gpus)

    @property
    def in_words(self) -> str:
        """What a waiting request may need of such a lease, in words that follow "needs its"."""
        return "CPUs or RAM" if not self.gpus else "GPUs, CPUs or RAM" if self.takes_cpus_or_ram else "GPUs"

    @property
    def goes_beyond_gpus(self) -> bool:
        return bool(self.fixed_ports) or self.takes_cpus_or_ram

    @property
    def all_ports(self) -> tuple[int, ...]:
        """Each --port in the order given. The node chooses a number for each AUTO_PORT when the lease starts."""
        return self.ports or (() if self.port is None else (self.port,))

    @property
    def fixed_ports(self) -> tuple[int, ...]:
        return tuple(filter(None, self.ports)) if self.ports else self.all_ports

    def with_ports(self, ports: Sequence[int]) -> "Needs":
        """One fixed port is stored as `port`, as 0.8 sends and stores it."""
        is_one_fixed = len(ports) == 1 and ports[0] != AUTO_PORT
        return replace(self, port=ports[0], ports=()) if is_one_fixed else replace(self, port=None, ports=tuple(ports))

    def problems(self) -> Iterator[str]:
        """Yield what makes no sense. Only the first is reliable, because each check counts on those before it."""
        if type(self.gpus) is not int or self.gpus < 0:
            yield f"cannot lease {self.gpus!r} GPUs: -g is how many. For GPU number 0, use --gpu-ids 0"
        if any(type(index) is not int or index < 0 for index in self.gpu_ids):
            yield "GPU ids are the numbers in `gpu status`, as in --gpu-ids 0,3"
        if len(set(self.gpu_ids)) != len(self.gpu_ids):
            yield "--gpu-ids names a GPU twice: name each once"
        if self.gpu_ids and len(self.gpu_ids) != self.gpus:
            yield f"-g says {self.gpus} but --gpu-ids names {len(self.gpu_ids)}: leave out one of them"
        if self.node_count < 1:
            yield "--nodes is how many nodes, as in --nodes 2. To name one, use --on"
        if self.node_count > 1 and self.gpu_ids:
            yield "--gpu-ids names GPUs of one node: with --nodes, use -g for how many on each"
        if self.model is not None and not _is_model(self.model):
            yield "--type is a GPU's model, as in --type a100"
        if any(size is not None and not 1 <= size < 2**63 for size in (self.min_mib, self.share_mib)):
            yield "--min-mem and --share must be at least 1M"
        if self.cpus is not None and not 1 <= self.cpus < 2**31:
            yield "--cpus is how many CPUs, as in --cpus 8"
        if self.memory_mib is not None and not 1 <= self.memory_mib < 2**43:
            yield "--mem is how much RAM, as in --mem 64G"
        if not self.gpus and self.is_selective:
            yield "-g 0 takes no GPU: leave out --type, --min-mem and --share. For RAM, use --mem"
        if not all(1024 <= port <= 65535 for port in self.fixed_ports):
            yield PORT_RULE
        if len(set(self.fixed_ports)) != len(self.fixed_ports):
            yield "--port names a port twice: name each once"
        if len(self.ports) > MOST_PORTS:
            yield f"a lease may have {MOST_PORTS} ports: leave out some --port"


def _is_model(text: object) -> bool:
    return isinstance(text, str) and len(text) <= LONGEST_LABEL and bool(re.search("[A-Za-z0-9]", text))
