"""Which cause the supervisor finds. The outputs are shortened, and have the wording of the real programs."""

import subprocess
import sys

import pytest

from gpucoord.model.failure import Cause
from gpucoord.node_programs.common import wire
from gpucoord.node_programs.jobs.joblog import BLOCK, RecentOutput
from gpucoord.node_programs.supervisor import cgroups
from gpucoord.node_programs.supervisor.ending import error_text, failure
from gpucoord.text.failures import WORDS

OOM = "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB. GPU 0 has a total capacity of 23.65 GiB"
PEER = "RuntimeError: [/pytorch/third_party/gloo/gloo/transport/tcp/pair.cc:553] Connection closed by peer [10.0.0.1]:4"
TIMEOUT = "[Rank 1] Watchdog caught collective operation timeout: WorkNCCL(SeqNum=9, OpType=ALLREDUCE) ran for 600020"
NCCL = "torch.distributed.DistBackendError: NCCL error in: NCCLUtils.hpp:268, unhandled error, NCCL version 2.21.5\n"
TF = "tensorflow.python.framework.errors_impl.ResourceExhaustedError: "
TF_OOM = "OOM when allocating tensor with shape[64] and type float on /job:localhost/replica:0/task:0/device:"
BECAUSE = "\nThe above exception was the direct cause of the following exception:\n\n"
MEANWHILE = "\nDuring handling of the above exception, another exception occurred:\n\n"
STEPS = "".join(f"step {number} loss 0.5\n" for number in range(20))
SUMMARY = (
    "=====\ntrain.py FAILED\n-----\nFailures:\n  <NO_OTHER_FAILURES>\n-----\nRoot Cause (first observed failure):\n"
)


def raised(error, rank=None, function="<module>"):
    text = f'Traceback (most recent call last):\n  File "train.py", line 9, in {function}\n    step()\n{error}'
    return "".join(f"{'' if rank is None else f'[rank{rank}]: '}{line}\n" for line in text.split("\n"))


def torchrun(code):
    log = "E1231 00:11:37.417000 19517 site-packages/torch/distributed/elastic/multiprocessing/api.py:1002] "
    report = f"{log}failed (exitcode: {code}) local_rank: 1 (pid: 19536) of binary: /usr/bin/python\n"
    last = raised("torch.distributed.elastic.multiprocessing.errors.ChildFailedError: ")
    return f"{report}{last}{SUMMARY}[0]:\n  exitcode  : {code} (pid: 19536)\n=====\n"


def loader_died(how):
    first = raised(f"RuntimeError: DataLoader worker (pid 7) is killed by signal: {how}", function="_try_get_data")
    return first + BECAUSE + raised("RuntimeError: DataLoader worker (pid(s) 7) exited unexpectedly")


class Machine:
    """A job under a clock and a kernel that the test moves."""

    def __init__(self, folder, monkeypatch):
        self.now, self.output, self._folder = 1000.0, RecentOutput(), folder
        monkeypatch.setattr(cgroups, "PROC", str(folder))
        monkeypatch.setattr(cgroups, "ROOT", str(folder))
        monkeypatch.setattr(failure, "time", self)
        self.put("7/cgroup", "0::/job\n")
        self.set_kills(on_node=3, in_cgroup=1)
        self.diagnosis = failure.Diagnosis(self.output, str(folder), has_peers=True)
        self.wait(0)

    def monotonic(self):
        return self.now

    def put(self, name, text):
        (self._folder / name).parent.mkdir(parents=True, exist_ok=True)
        (self._folder / name).write_text(text)

    def set_kills(self, on_node, in_cgroup):
        self.put("vmstat", f"pgfault 9\noom_kill {on_node}\n")
        self.put("job/memory.events", "" if in_cgroup is None else f"oom 8\noom_kill {in_cgroup}\n")

    def wait(self, seconds, is_being_stopped=False):
        self.diagnosis.follow(7, is_being_stopped)
        self.now += seconds
        self.diagnosis.follow(7, is_being_stopped)
        return self

    def prints(self, text, stream=wire.TERMINAL):
        self.output.add(stream, text.replace("\n", "\r\n" if stream == wire.TERMINAL else "\n").encode(), self.now)
        return self

    def ends(self, code=1, outcome="exited"):
        ending = {"outcome": outcome, "exit_code": code if code >= 0 else 128 - code, "signal": max(0, -code) or None}
        found = self.diagnosis._cause_of(ending)
        self.line = found.get("failure_line")
        return found.get("cause")


@pytest.fixture
def job(tmp_path, monkeypatch):
    return Machine(tmp_path, monkeypatch)


def test_the_node_the_coordinator_and_the_words_know_the_same_codes():
    assert {*error_text.PATTERNS, "exception"} == set(Cause) == set(WORDS)


ERRORS = {
    "gpu_out_of_memory": [
        OOM,
        "RuntimeError: CUDA out of memory. Tried to allocate 20.00 MiB (GPU 0; 1.96 GiB total capacity)",
        "RuntimeError: CUDA error: out of memory\nCUDA kernel errors might be asynchronously reported",
        "RuntimeError: CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`",
        "cupy.cuda.memory.OutOfMemoryError: Out of memory allocating 8,000,000,000 bytes (allocated so far: 0 bytes).",
        "jaxlib.xla_extension.XlaRuntimeError: RESOURCE_EXHAUSTED: Out of memory while trying to allocate 64 bytes.\n"
        "BufferAssignment OOM Debugging.\nPeak buffers:\n" + "\tBuffer 1:\n\t\tSize: 6.00MiB\n\t\t=====\n\n" * 15,
        "jax.errors.JaxRuntimeError: RESOURCE_EXHAUSTED: Failed to allocate request for 2.99GiB (3206250496B)",
        f"{TF}Graph execution error:\n\nDetected at node conv defined at (most recent call last):\n"
        + '  File "train.py", line 9, in <module>\n\n' * 30
        + f"{TF_OOM}GPU:0 by allocator GPU_0_bfc\n\t [[{{{{node conv}}}}]]\nHint: If you want to see a list",
        f"{TF}{{{{function_node __wrapped__AddV2_device_/job:localhost/device:GPU:0}}}} failed to allocate memory",
        f"{NCCL}ncclUnhandledCudaError: Call to CUDA function failed.\nLast error:\nCuda failure 2 'out of memory'",
    ],
    "host_out_of_memory": [
        "MemoryError",
        "numpy._core._exceptions._ArrayMemoryError: Unable to allocate 256. TiB for an array",
        "RuntimeError: [enforce fail at alloc_cpu.cpp:127] err == 0. DefaultCPUAllocator: can't allocate memory: you",
        "jax.errors.JaxRuntimeError: RESOURCE_EXHAUSTED: Out of memory allocating 17592186044416 bytes.\n-------\n"
        "For simplicity, JAX has removed its internal frames from the traceback of the following exception.",
        f"{TF}{TF_OOM}CPU:0 by allocator cpu",
    ],
    "shared_memory_full": [
        "RuntimeError: unable to write to file </torch_18_1_0>: No space left on device (28)",
        f"{NCCL}ncclSystemError: System call failed.\nLast error:\nError while creating shared memory segment "
        "/dev/shm/nccl-cjY8K5 (size 10617216), error: No space left on device (28)",
    ],
    "disk_full": ["OSError: [Errno 28] No space left on device", "OSError: [Errno 122] Disk quota exceeded: 'last.pt'"],
    "cuda_error": ["torch.AcceleratorError: CUDA error: device-side assert triggered\nFor debugging consider passing"],
    "nccl_error": [f"{NCCL}ncclInternalError: Internal check failed.\nLast error:\nBootstrap : no socket interface"],
    "peer_lost": [PEER, f"{NCCL}ncclRemoteError: A call failed possibly due to a network error\nLast error:\nreset"],
    "exception": ["KeyError: 'label'", "AssertionError", "my.Halt: now", "ValueError: one\nand two\n\tand three"],
}


@pytest.mark.parametrize(("cause", "error"), [(cause, each) for cause, some in ERRORS.items() for each in some])
@pytest.mark.parametrize("rank", [None, 1])
def test_an_uncaught_error_is_the_cause_also_behind_torchrun(job, cause, error, rank):
    job.prints(STEPS + "\r 50%|█████     | 5/10" * 3 + raised(error, rank))
    assert job.prints("wandb: Run summary:\n" * 30 if rank is None else torchrun(1)).ends() == cause
    assert job.line in error.split("\n")


@pytest.mark.parametrize(
    ("output", "code", "cause"),
    [
        (raised(OOM) + STEPS, 1, None),
        (raised(OOM, function="step") + "halving the batch\nstep 1\nstep 2\n", 1, None),
        (raised(OOM) + "halving the batch\nstep 1\nstep 2\n", 3, None),
        (raised(OOM, function="step") + "giving up\n", 3, "gpu_out_of_memory"),
        (raised(OOM) + "retrying with batch 8\naccuracy below threshold\n", 1, None),
        (raised(OOM, function="step") + "retrying with batch 8\naccuracy below threshold\n", 1, None),
        (raised("ModuleNotFoundError: x") + "ls: cannot access '/nodata'\n", 2, None),
        (raised(OOM), 3, None),
        (raised(OOM) + "make: *** [Makefile:2: train] Error 1\n", 2, "gpu_out_of_memory"),
        (raised("AssertionError: test for CUDA out of memory handling failed"), 1, "exception"),
        (raised("OSError: [Errno 28] No space left on device: '/dev/shm/x'"), 1, "shared_memory_full"),
        (raised(OOM) + "step 1\n" + raised("KeyError: 1"), 1, "exception"),
        (raised(OOM, function="step") + MEANWHILE + raised("KeyError: 1"), 1, "exception"),
        (raised(OOM, function="step") + BECAUSE + raised("ValueError: too large"), 1, "gpu_out_of_memory"),
        (raised("OSError: [Errno 28] No space left on device") + MEANWHILE + raised("RuntimeError: 1"), 1, "disk_full"),
        (
            raised("KeyError: Caught KeyError in DataLoader worker process 0.") + "Original " + raised(OOM),
            1,
            "gpu_out_of_memory",
        ),
        (
            raised(OOM) + "Exception ignored in: <function f>\n" + raised("OSError: 9", function="f"),
            1,
            "gpu_out_of_memory",
        ),
        ("Exception in thread Thread-1:\n" + raised(OOM, function="run"), 1, None),
        (f"{OOM}\n", 1, "gpu_out_of_memory"),
        (f"{OOM}\nstep 1\n", 1, None),
        ("WARNING: CUDA out of memory, retrying with a smaller batch\n", 1, None),
        ("cp: error writing 'last.pt': No space left on device\n", 1, "disk_full"),
        ('  File "train.py", line 1\n    (\n    ^\nSyntaxError: never closed\n', 1, "exception"),
        (STEPS, 1, None),
        ("", 137, None),
        (raised(OOM), 0, None),
        (raised(OOM), -9, "signal"),
        (raised("KeyboardInterrupt"), 1, None),
        ("job.sh: line 3:  4711 Segmentation fault      (core dumped) python train.py\n", 139, "signal"),
        (
            "terminate called after throwing an instance of 'std::bad_alloc'\n  what():  std::bad_alloc\n",
            -6,
            "host_out_of_memory",
        ),
        (
            f"  what():  [PG 1 Rank 1] {TIMEOUT}\nException raised from checkTimeout\n" + "frame #0: c10\n" * 20,
            -6,
            "nccl_timeout",
        ),
        (
            loader_died("Bus error. It is possible that dataloader's workers are out of shared memory."),
            1,
            "shared_memory_full",
        ),
        (loader_died("Killed. "), 1, "signal"),
        (raised(PEER, 0) + raised(OOM, 1) + raised("KeyError: 1", 2) + torchrun(1), 1, "gpu_out_of_memory"),
        (raised(OOM, function="step") + STEPS + raised("KeyError: 1", 1) + torchrun(1), 1, "exception"),
        (raised(OOM, function="step") + STEPS + torchrun(3), 1, None),
        (raised(PEER, 0) + torchrun(-9), 1, "signal"),
        (f"  what():  [PG 1 Rank 1] {TIMEOUT}\n" + torchrun(-6), 1, "nccl_timeout"),
        (raised(OOM, 1) + torchrun(1) + STEPS + raised("KeyError: 1"), 1, "exception"),
        (raised(OOM, 1) + torchrun(1) + STEPS + raised("KeyError: 1", 1) + torchrun(1), 1, "exception"),
        (
            raised(OOM) + raised("subprocess.CalledProcessError: Command 'x' returned non-zero exit status 1."),
            1,
            "gpu_out_of_memory",
        ),
        (raised("subprocess.CalledProcessError: Command 'x' returned non-zero exit status 2."), 1, "exception"),
        (
            raised(OOM, 1) + "[rank: 1] Child process with PID 8 terminated with code 1. Forcefully\n",
            -9,
            "gpu_out_of_memory",
        ),
        (
            raised(OOM, 1) + "[ERROR] [launch.py:325:sigkill_handler] ['python'] exits with return code = 1\n",
            1,
            "gpu_out_of_memory",
        ),
    ],
    ids=lambda value: "" if len(str(value)) > 20 else None,
)
def test_only_the_error_that_ended_the_job_counts(job, output, code, cause):
    assert job.prints(output).ends(code) == cause


def test_an_error_does_not_count_once_the_job_has_gone_on(job):
    assert job.prints(raised(OOM)).wait(60).prints("wandb: Synced 5 files\n").ends() == "gpu_out_of_memory"
    assert job.prints("  step 1\n").ends() is None
    assert job.prints(raised(OOM)).wait(3600).ends() is None


def test_what_a_pipe_gets_only_at_the_exit_hides_no_error(job):
    assert job.prints(raised(OOM), wire.STDERR).wait(9).prints(STEPS, wire.STDOUT).ends() == "gpu_out_of_memory"


def test_a_stopped_rank_has_a_cause_only_if_it_had_failed_before(job):
    job.prints(STEPS).wait(1, is_being_stopped=True)
    assert job.prints(raised("RuntimeError: told to stop", 1)).ends(1, "stopped") is None


def test_a_rank_that_is_stopped_on_its_way_out_keeps_its_cause(job):
    assert job.prints(raised(OOM, 1)).wait(1, is_being_stopped=True).ends(-15, "stopped") == "gpu_out_of_memory"


@pytest.mark.parametrize(
    ("output", "code", "on_node", "in_cgroup", "seconds", "cause"),
    [
        ("", -9, 4, 2, 0, "host_out_of_memory"),
        ("", -9, 4, None, 0, "host_out_of_memory"),  # systemd has removed the empty cgroup
        ("", -9, 3, 1, 0, "signal"),
        ("", -9, 4, 1, 0, "signal"),  # The kernel killed somebody else's process.
        ("", -9, 4, 2, 600, "signal"),
        ("", -11, 4, 2, 0, "signal"),
        ("", 1, 4, 2, 0, None),
        ("", 137, 4, 1, 0, "host_out_of_memory"),  # A container has a cgroup of its own.
        (raised("KeyError: 1"), 1, 4, 2, 0, "exception"),
        (loader_died("Killed. "), 1, 4, 2, 5, "host_out_of_memory"),
        (raised(PEER, 0) + torchrun(-9), 1, 4, 2, 5, "host_out_of_memory"),
        (torchrun(-11), 1, 4, 2, 5, "signal"),
    ],
    ids=lambda value: "" if len(str(value)) > 20 else None,
)
def test_a_kill_is_put_down_to_ram_only_if_the_kernel_has_counted_it(
    job, output, code, on_node, in_cgroup, seconds, cause
):
    job.wait(10).set_kills(on_node, in_cgroup)
    assert job.wait(2).wait(seconds).prints(output).ends(code) == cause


def test_the_older_kind_of_cgroup_is_read_too(job):
    job.put("7/cgroup", "4:memory:/old\n0::/job\n")
    job.put("memory/old/memory.oom_control", "oom_kill_disable 0\noom_kill 0\n")
    job.wait(5).set_kills(on_node=4, in_cgroup=2)
    assert job.wait(5).ends(-9) == "signal"
    job.put("memory/old/memory.oom_control", "oom_kill_disable 0\noom_kill 1\n")
    job.set_kills(on_node=5, in_cgroup=2)
    assert job.ends(-9) == "host_out_of_memory"


def test_a_failed_save_is_put_down_to_the_disk_only_if_that_is_full(job, monkeypatch):
    job.prints(raised("RuntimeError: [enforce fail at inline_container.cc:672] . unexpected pos 704 vs 598"))
    monkeypatch.setattr(failure, "FULL_BYTES", 0)
    assert job.ends() == "exception"
    monkeypatch.setattr(failure, "FULL_BYTES", 2**80)
    assert job.ends() == "disk_full"


@pytest.mark.parametrize(
    ("program", "cause", "line"),
    [
        ("{}['é']", "exception", "KeyError: 'é'"),
        ("bytearray(2**62)", "host_out_of_memory", "MemoryError"),
        ("with open('/dev/full', 'w') as f: f.write('x')", "disk_full", "OSError: [Errno 28] No space left on device"),
        ("raise ExceptionGroup('all', [MemoryError()])", "host_out_of_memory", "| MemoryError"),
        ("raise ValueError('\\x1b[31m\\x1b]0;title\\x07' + 'x' * 9999)", "exception", "ValueError: " + "x" * 488),
    ],
    ids=range(5),
)
def test_what_python_really_prints(job, program, cause, line):
    result = subprocess.run([sys.executable, "-X", "utf8", "-c", program], capture_output=True, encoding="utf-8")
    assert (job.prints(result.stderr).ends(result.returncode), job.line) == (cause, line)


def test_the_output_that_is_kept_in_memory_is_bounded(job):
    for number in range(50_000):
        job.output.add((wire.STDOUT, wire.STDERR)[number % 2], b"x" * (1 if number < 40_000 else 3000), job.now)
        assert number % 5000 or len(job.output.chunks()) < 3000
    assert BLOCK <= sum(len(data) for _, _, data in job.output.chunks()) < 2 * BLOCK
