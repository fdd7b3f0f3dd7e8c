"""Finds, in a job's last output, the error that ended it. An error after which the job went on does not count."""

import re
from collections.abc import Iterable

from gpucoord.node_programs.common.json_types import Cause

# The first pattern that matches decides, so an error that explains another comes before it.
PATTERNS: dict[Cause, str] = {
    # Python, NumPy, C++, and the CPU allocators of PyTorch, JAX and TensorFlow. Ray kills its own workers.
    "host_out_of_memory": r"\b(_Array)?MemoryError\b|std::bad_alloc|DefaultCPUAllocator: (can't allocate|not enough) "
    r"memory|\[Errno 12\] Cannot allocate|Out of memory allocating \d+ bytes|OOM when allocating.*device:CPU:"
    r"|ray\.exceptions\.OutOfMemoryError",
    # PyTorch, CuPy, CUDA with its libraries, NCCL, TensorFlow and JAX.
    "gpu_out_of_memory": r"(^|[:\]] )CUDA (error: )?out of memory|(torch|torch\.cuda|cuda\.memory)\.OutOfMemoryError"
    r"|CUDA_ERROR_OUT_OF_MEMORY|cudaErrorMemoryAllocation|CU(BLAS|DNN)_STATUS_ALLOC_FAILED"
    r"|Cuda failure (\d+ )?'out of memory'|Failed to CUDA calloc|OOM when allocating tensor"
    r"|ResourceExhaustedError.*device:GPU:.*failed to allocate memory"
    r"|(RESOURCE_EXHAUSTED|Resource exhausted): (Out of memory while trying|Failed to allocate request for)",
    # PyTorch's data loaders, and NCCL.
    "shared_memory_full": r"workers are out of shared memory|unable to (write to file|allocate shared memory.*) "
    r"</torch_.*No space left|(creating shared memory segment|failed to extend) /dev/shm/nccl"
    r"|No space left on device: '/dev/shm/|/dev/shm/\S+ No space left",
    "disk_full": r"No space left on device|Disk quota exceeded",
    "cuda_error": r"CUDA error: |CUDA_ERROR_[A-Z]|cuDNN error: CUDNN_STATUS_",
    "signal": r"DataLoader worker \(pid \d+\) is killed by signal",
    "nccl_timeout": r"Watchdog caught collective operation timeout",
    "peer_lost": r"ncclRemoteError|remote process exited or there was a network error|DistNetworkError.*[Rr]ecv"
    r"|gloo/transport/.*Connection (closed|reset) by peer",
    "nccl_error": r"NCCL [Ee]rror( in)?:|NCCL Error \d+|\bnccl[A-Z]\w+Error\b",
}
AFTER_ANOTHER_FAILURE = ("peer_lost", "nccl_timeout")

# How a launcher says that one of its processes has failed: torchrun, DeepSpeed, Lightning, torch's `spawn`, and
# `subprocess`, which accelerate uses. The group is an exit code, a signal's negative number, or a signal's name.
LAUNCHERS = (
    r"failed \(exitcode: (-?\d+)\) local_rank: \d+",
    r"sigkill_handler\].* exits with return code = (-?\d+)",
    r"Child process with PID \d+ terminated with code (-?\d+)",
    r"ProcessExitedException: process \d+ terminated with (?:signal|exit code) (\w+)",
    r"^subprocess\.CalledProcessError: .* (?:non-zero exit status |died with <Signals\.)(\w+)",
)
# What programs print after an error, on their way out.
EPILOGUE = (
    r"gpu: |wandb:|COMET |\[neptune\]|\[(rank\d+\]:\[)?[WEF]\d* .*\.(cpp|hpp|h):\d+\]|[WEI]\d{4} [\d:.]+ .*elastic"
    r"|(WARNING|ERROR):torch\.distributed|.*launch\.py:\d+:sigkill_handler|.*resource_tracker"
    r"|\S+ \[\d+\] .*NCCL (INFO|WARN)|frame #\d+:|Exception raised from|Last error:"
    r"|CUDA kernel errors might|For debugging consider|Compile with `TORCH"
    r"|Search for `cuda|For simplicity, JAX|BufferAssignment |Peak buffers:|Hint: If you want|Detected at node|Node: '"
    r"|Set the environment variable HYDRA|ERROR conda\.cli|make(\[\d+\])?: \*\*\*|.*\d%\||.*(Aborted|core dumped)"
)
ESCAPES = r"\x1b(?:\[[0-?]*[ -/]*[@-~]|\][^\x07\x1b]*(?:\x07|\x1b\\)?|[ -/]*[0-~])|\x00"
PREFIX = r"(?:\[(?:rank|default)\d+\]: ?)*"  # PyTorch adds the rank to an uncaught error, and `torchrun --tee` to all
EXCEPTION = r"(?:\w+\.)*_?[A-Z]\w*(?::(?: |$)|$)"
NAMED_AS_ERROR = r"(?:\w+\.)*_?[A-Z]\w*(?:Error|Exception)(?::(?: |$)|$)"
OUTERMOST_FRAME = r".*\bin (<module>|_run_module_as_main)"
HANDLED = r"(?i)warn|retry|skipp|falling back|ignor|^\S+ \S+ [WI] |^[WI]\d{4} "
GOES_ON = r"(?i)retrying|trying again|skipping|fall(ing )?back|continuing"
LONGEST_LINE = 2000

# How many other lines may follow an error. Those may be the rest of its message, or come from a wrapping script.
AFTER_UNCAUGHT, AFTER_TRACEBACK = 8, 2
SAME_MOMENT_S, OTHER_RANKS_S = 5, 15


class Line:
    def __init__(self, text: str, at: float, is_stdout: bool) -> None:
        """Keep what a terminal would show. `is_stdout` is false if the line shares a terminal with standard error."""
        shown = re.sub(ESCAPES, "", text).rstrip().rpartition("\r")[2]
        if found := re.search(r"(?<!:)\[rank\d+\]: Traceback \(most.*", shown):
            shown = found[0]  # It may have begun on the line of a progress bar.
        self.rank = re.findall(PREFIX, shown[:100])[0].strip()
        self.text = re.sub(rf"^{PREFIX}", "", shown[:LONGEST_LINE])
        self.at, self.is_stdout = at, is_stdout


class Error:
    def __init__(self, line: Line, has_traceback: bool = False, is_uncaught: bool = False) -> None:
        self.line, self.cause = line, cause_in(line.text) or "exception"
        self.has_traceback, self.is_uncaught = has_traceback, is_uncaught
        self.after: list[Line] = []  # what followed it, without what belongs to errors or is an epilogue

    def explain_with(self, line: Line) -> None:
        """Take the line as the evidence, if it says more than the one so far."""
        order = [*PATTERNS, "exception"]
        if (cause := cause_in(line.text)) and order.index(cause) < order.index(self.cause):
            self.line, self.cause = line, cause

    def was_survived(self, seconds: float, end: float) -> bool:
        """Whether the job still wrote output after so many seconds. A pipe gets its last bytes only at the end."""
        return any(it.at > self.line.at + seconds and not (it.is_stdout and it.at > end - 2) for it in self.after)


def cause_in(text: str) -> Cause | None:
    return next((cause for cause, pattern in PATTERNS.items() if re.search(pattern, text)), None)


class _Reader:
    """Follows the lines of one rank."""

    def __init__(self) -> None:
        self.last: Error | None = None
        self._frames: list[str] | None = None  # of the traceback that has begun
        self._before = ""  # the line that introduced it
        self._previous = ""

    def read(self, line: Line) -> Error | bool:
        """Return the error that this line names, or else whether the line belongs to some error."""
        text, previous = re.sub(r"^  [|+] ", "", line.text), self._previous  # a group of exceptions has a margin
        self._previous = text
        if "Traceback (most recent call last)" in text and not text.startswith("  traceback : "):  # torchrun's summary
            self._frames, self._before = [], previous
        elif self._frames is not None and text.startswith((" ", "│", "╰")):
            self._frames.append(text)
        elif self._frames is not None and re.match(EXCEPTION, text):
            return self._end_traceback(line, self._frames)
        elif text.lstrip().startswith("what():"):  # C++ prints this as it aborts
            return self._found(Error(line, has_traceback=True, is_uncaught=True))
        elif re.match(
            r"During handling of|The above exception was|Exception (ignored|in thread)|terminate called", text
        ):
            pass
        elif self._is_rest_of_message(line) and self.last:
            self.last.explain_with(line)
        elif (cause_in(text) and not re.search(HANDLED, text)) or re.match(NAMED_AS_ERROR, text):
            return self._found(Error(line))
        else:
            return False
        return True

    def _is_rest_of_message(self, line: Line) -> bool:
        last = self.last
        is_near = last and line.at <= last.line.at + SAME_MOMENT_S and len(last.after) <= AFTER_TRACEBACK
        return bool(is_near and cause_in(line.text) and not re.search(HANDLED, line.text))

    def _end_traceback(self, line: Line, frames: list[str]) -> Error | bool:
        earlier, before, self._frames = self.last, self._before, None
        if before.startswith(("Exception ignored", "Exception in thread")):  # These do not end a process.
            return True
        is_uncaught = "[rank" in line.rank or any(re.match(OUTERMOST_FRAME, frame) for frame in frames[:3])
        error = Error(line, has_traceback=True, is_uncaught=is_uncaught)
        if not earlier:
            return self._found(error)
        is_passed_on = re.search(r"Caught \w+ in .* \d+\.$|ProcessRaisedException", earlier.line.text)
        if not (is_passed_on or before.startswith(("During handling of", "The above exception was"))):
            return self._found(error)
        # A handler that fails has an error of its own. But after a failed write, closing the file fails too.
        if is_passed_on or before.startswith("The above") or earlier.cause == "disk_full":
            error.explain_with(earlier.line)
        earlier.line, earlier.cause, earlier.after = error.line, error.cause, []
        earlier.is_uncaught |= is_uncaught
        return True

    def _found(self, error: Error) -> Error:
        self.last = error
        return error


def errors_in(lines: Iterable[Line]) -> list[Error]:
    """Return the errors, oldest first. A chain of exceptions is one error."""
    readers: dict[tuple[str, bool], _Reader] = {}
    errors: list[Error] = []
    for line in lines:
        if not re.search(r"[^\W_]", line.text) or _is_epilogue(line):
            continue
        found = readers.setdefault((line.rank, line.is_stdout), _Reader()).read(line)
        if isinstance(found, Error):
            errors = [*errors[-63:], found]
        for error in () if found else errors:
            if not line.text[0].isspace() or line.at > error.line.at + SAME_MOMENT_S:
                error.after.append(line)
    return errors


def _is_epilogue(line: Line) -> bool:
    """A traceback can begin on the line of a progress bar, and PyTorch logs a timeout before it aborts."""
    return bool(re.match(EPILOGUE, line.text)) and not re.search(r"Traceback \(most|Watchdog caught", line.text)


def final_error(lines: list[Line], exit_code: int | None, end: float) -> Error | None:
    """Return the last error, if the job ended right after it. Python exits with 1 after an uncaught exception."""
    errors = errors_in(lines)
    if not errors or errors[-1].was_survived(SAME_MOMENT_S, end):
        return None
    error = errors[-1]
    # The order of two streams says little, because programs hold back what they write to a pipe.
    after = [it for it in error.after if it.is_stdout == error.line.is_stdout or not error.is_uncaught]
    if any(re.search(GOES_ON, it.text) for it in after):
        return None
    if not error.is_uncaught:
        return error if len(after) <= (AFTER_TRACEBACK if error.has_traceback else 0) else None
    # With another exit code, the last program to run was not this one. Only make says that it has changed the code.
    is_from_make = exit_code == 2 and any(re.match(r"make(\[\d+\])?: \*\*\*", it.text) for it in lines[-2:])
    if len(after) > AFTER_UNCAUGHT or not (exit_code in (1, 134) or is_from_make):
        return None
    return (error.cause in AFTER_ANOTHER_FAILURE and first_error(lines, end)) or error


def first_error(lines: list[Line], end: float) -> Error | None:
    """Of the errors that have ended several processes, return the first that does not follow from another."""
    recent = [it for it in errors_in(lines) if it.has_traceback and not it.was_survived(OTHER_RANKS_S, end)]
    # An error that is not marked as uncaught counts only if little has followed it.
    fatal = [it for it in recent if it.is_uncaught] or [it for it in recent if len(it.after) <= AFTER_TRACEBACK]
    if any("[rank" in it.line.rank for it in fatal):
        fatal = [it for it in fatal if it.line.rank or "what():" in it.line.text]
    return min(fatal, key=lambda it: it.cause in AFTER_ANOTHER_FAILURE, default=None)


def launcher_report(lines: list[Line]) -> tuple[list[Line], Line, str] | None:
    """If the job ended with a launcher's report, return the output that it is about, the report, and the status."""
    reports = [
        (at, found[1]) for at, it in enumerate(lines) for each in LAUNCHERS if (found := re.search(each, it.text))
    ]
    if not reports:
        return None
    last = reports[-1][0]
    # One launcher can run inside another. An earlier report with other output after it is about an earlier try.
    while len(reports) > 1 and _is_only_the_launcher(lines[reports[-2][0] : reports[-1][0]]):
        reports.pop()
    if not _is_only_the_launcher(lines[last:]):
        return None
    (at, status), since = reports[-1], reports[-2][0] + 1 if len(reports) > 1 else 0
    return [line for line in lines[since:at] if "ChildFailedError" not in line.text], lines[at], status


def _is_only_the_launcher(lines: list[Line]) -> bool:
    """Whether the report in the first line is followed only by the launcher's own traceback and summary."""
    summary = r"\S+ FAILED$|Failures:|Root Cause \(|\[\d+\]:$|\S*ChildFailedError|.*Traceback \(most|[\s│╰]"
    others = [it for it in lines[1:] if re.search(r"\w", it.text) and not re.match(f"{summary}|{EPILOGUE}", it.text)]
    return len(others) <= AFTER_TRACEBACK and not errors_in(others)
