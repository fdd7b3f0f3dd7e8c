"""Reads GPUs, their links and their MIG instances with nvidia-smi."""

import contextlib
import os
import re
import signal
import subprocess
from xml.etree import ElementTree
from xml.etree.ElementTree import Element

from gpucoord.node_programs.common import host
from gpucoord.node_programs.common.json_types import Any
from gpucoord.node_programs.common.procs import program_name
from gpucoord.node_programs.probe import health, unified_memory
from gpucoord.node_programs.probe.health import DriverError

CORRUPT_INFOROM, GPU_LOST = 14, 15  # exit codes that still come with usable readings
MOST_GPUS = 64
LOST_LINE = re.compile(
    r"Unable to determine the device handle for (?:GPU|gpu) ?(?:(\d{1,9}): )?([\da-fA-F]+:\S+?): (.*)"
)
UNSUPPORTED = ("", "N/A", "Not Supported")
ACTIONS = {  # the first pattern that matches counts
    "^None$": health.NO_ACTION,
    "Drain.*Reset": health.DRAIN_AND_RESET,
    "Drain.*P2P": health.DRAIN_P2P,
    "Reset|Reboot": health.RESET,
    "IMEX": health.RECOVER_IMEX,
}
LINK = re.compile(r"X|NV[0-9]{1,3}|PIX|PXB|PHB|NODE|SYS|SOC")


class Smi:
    def __init__(self, timeout: float) -> None:
        self._timeout = timeout
        self._running: subprocess.Popen[bytes] | None = None
        self.inherit: tuple[int, ...] = ()

    def read(self) -> dict[str, Any]:
        code, output = self._run("-q", "-x")
        if "<nvidia_smi_log>" in output and code in (0, CORRUPT_INFOROM, GPU_LOST):
            return parse(output, self._run("-L")[1] if "<mig_device>" in output else "")
        if LOST_LINE.search(output):
            return parse(output) if "</gpu>" in output else self._read_one_by_one()
        raise DriverError(f"nvidia-smi exited with {code}: {_first_line(output)}")

    def links(self) -> list[list[str]]:
        try:
            return parse_links(self._run("topo", "-m")[1])
        except DriverError:
            return []

    def abandon(self) -> None:
        if self._running:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self._running.pid, signal.SIGKILL)

    def _read_one_by_one(self) -> dict[str, Any]:
        """When a GPU is lost, drivers before 580 answer only questions about one other GPU at a time."""
        gpus, driver = [], None
        for index in range(MOST_GPUS):
            _, output = self._run("-q", "-x", "-i", str(index))
            if "</gpu>" in output:
                reading = parse(output)
                driver = reading["driver"]
                gpus.append(dict(reading["gpus"][0], index=index))
            elif LOST_LINE.search(output):
                gpus.append({"index": index, "fault": health.LOST})
            else:
                break
        if driver is None:
            raise DriverError(f"nvidia-smi can read no GPU: one has {health.LOST}")
        return {"source": "smi", "driver": driver, "gpus": gpus}

    def _run(self, *arguments: str) -> tuple[int, str]:
        try:
            process = self._running = subprocess.Popen(
                ["nvidia-smi", *arguments],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                start_new_session=True,
                pass_fds=self.inherit,
            )
        except OSError as error:
            raise DriverError(f"cannot run nvidia-smi: {error.strerror}. Is the NVIDIA driver installed?") from None
        try:
            output = process.communicate(timeout=self._timeout)[0]
        except subprocess.TimeoutExpired:
            self.abandon()
            process.communicate()  # a hung driver blocks here, so a second nvidia-smi is never started
            raise DriverError(f"nvidia-smi did not answer in {self._timeout:g}s: the driver may be wedged") from None
        finally:
            self._running = None
        return process.returncode, output.decode(errors="replace")


def parse(output: str, listing: str = "") -> dict[str, Any]:
    """Return the reading in the output of `nvidia-smi -q -x`. MIG instances need the `-L` listing, and come last."""
    start, end = output.find("<nvidia_smi_log>"), output.rfind("</nvidia_smi_log>")
    if not 0 <= start < end:
        raise DriverError(f"nvidia-smi's output is incomplete: {_first_line(output)}")
    # nvidia-smi does not escape process names, and they can contain anything.
    document = re.sub(r"(?s)(?<=<process_name>).*?(?=</process_name>)", _safe_name, output[start:end])
    document = re.sub("[\x00-\x08\x0b\x0c\x0e-\x1f\ufffe\uffff]", "?", document)
    driver = next(iter(re.findall(r"<driver_version>\s*([^<\s]+)", document)), None)
    try:
        root = ElementTree.fromstring(document + "</nvidia_smi_log>")
    except ElementTree.ParseError as error:
        line = "".join(document.split("\n")[error.position[0] - 1 :][:1]).strip()
        raise DriverError(host.cannot_read("nvidia-smi", driver, "a line of its XML", line)) from None
    gpus = [_gpu(element, driver) for element in root.findall("gpu")]
    _insert_lost(gpus, output[:start] + document + output[end:])
    if not gpus:
        raise DriverError("nvidia-smi lists no GPU")
    numbered: list[dict[str, Any]] = [dict(gpu, index=index) for index, gpu in enumerate(gpus)]
    instances = parse_instances(listing)
    for gpu in [gpu for gpu in numbered if "mig_devices" in gpu]:
        for instance in _instances_of(gpu, gpu.pop("mig_devices"), instances.get(gpu["uuid"], {})):
            numbered.append(dict(instance, index=len(numbered)))
    for process in (process for gpu in numbered for process in gpu.get("processes", ())):
        process.pop("place", None)
    return {"source": "smi", "driver": driver, "gpus": numbered}


def parse_links(output: str) -> list[list[str]]:
    """Return a row of links for each GPU, or [] if any part of the table is unreadable."""
    lines = (line.split() for line in re.sub(r"\x1b\[[0-9;]*m", "", output).splitlines())
    rows = [words for words in lines if words[1:] and re.fullmatch(r"GPU\d+", words[0]) and LINK.fullmatch(words[1])]
    table = [words[1 : len(rows) + 1] for words in rows]
    for index, row in enumerate(table):
        if rows[index][0] != f"GPU{index}" or len(row) < len(rows) or row[index] != "X":
            return []
        if not all(map(LINK.fullmatch, row)):
            return []
    return table


def parse_instances(output: str) -> dict[str, dict[int, tuple[str, str]]]:
    """Return each MIG instance's profile and UUID, by its GPU's UUID and then by its device number."""
    found: dict[str, dict[int, tuple[str, str]]] = {}
    instances: dict[int, tuple[str, str]] = {}
    for line in output.splitlines():
        gpu = re.match(r"GPU \d+: .*UUID: (GPU-[\w-]+)\)", line)
        instance = re.match(r"\s*MIG (\S+) +Device +(\d{1,9}): \(UUID: (MIG-[\w/-]+)\)", line)
        if gpu:
            instances = found[gpu[1]] = {}
        elif instance:
            instances[int(instance[2])] = instance[1], instance[3]
    return found


def _instances_of(
    gpu: dict[str, Any], devices: list[dict[str, Any]], listed: dict[int, tuple[str, str]]
) -> list[dict[str, Any]]:
    """Return a reading for each MIG instance. Each takes its processes out of `gpu`, but none of the GPU's figures."""
    processes, readings = gpu["processes"], []
    unplaced = [each for each in processes if each["place"] not in [device["place"] for device in devices]]
    for device in (device for device in devices if device["number"] in listed):
        profile, uuid = listed[device["number"]]
        here = [each for each in processes if each["place"] == device["place"]]
        # Compute instances of one GPU instance report the same memory.
        beside = [each for each in processes if each["place"][0] == device["place"][0] and each not in here]
        used_beside = sum(each["memory_mib"] or 0 for each in beside)
        used = None if device["used"] is None else max(0, device["used"] - used_beside)
        blind = "cannot tell which processes belong to it" if unplaced else None
        if used is None:
            blind = "cannot read its memory"
        reading = {"uuid": uuid, "name": f"{gpu['name']} MIG {profile}", "parent": gpu["index"], "processes": here}
        readings.append(dict(reading, memory_total_mib=device["total"], memory_used_mib=used, blind=blind))
    gpu["processes"] = unplaced if readings else processes
    return readings


def _insert_lost(gpus: list[dict[str, Any]], output: str) -> None:
    """Some drivers name a lost GPU and list only the others. Insert it, so that each GPU's position is its index."""
    for index, bus_id in sorted({match[:2] for match in LOST_LINE.findall(output)}, key=lambda m: _bus_order(m[1])):
        listed = [_bus_order(gpu["bus_id"]) for gpu in gpus]
        if _bus_order(bus_id) in listed:
            gpus[listed.index(_bus_order(bus_id))].update(fault=health.LOST, keeps_cuda_index=False)
        else:
            position = int(index) if index else sum(order < _bus_order(bus_id) for order in listed)
            gpus.insert(position, {"bus_id": bus_id, "fault": health.LOST})


def _bus_order(bus_id: str | None) -> list[int]:
    return [int(part, 16) for part in re.findall(r"[\da-fA-F]+", bus_id or "")]


def _gpu(gpu: Element, driver: str | None) -> dict[str, Any]:
    no_memory = _why_unread(gpu, "fb_memory_usage/used", r"\d+ Mi?B", driver)
    no_processes = _why_unread(gpu, "processes", "|None", driver)
    power = ("gpu_power_readings", "power_readings")
    draws = ("power_draw", "average_power_draw", "instant_power_draw")
    uuid = _text(gpu, "uuid")
    reading = {
        "uuid": uuid if uuid.startswith("GPU-") else None,
        "name": _text(gpu, "product_name") or None,
        "bus_id": gpu.get("id"),
        "minor": _integer(gpu, "minor_number"),
        "memory_total_mib": _integer(gpu, "fb_memory_usage/total"),
        "memory_used_mib": None if no_memory else _integer(gpu, "fb_memory_usage/used"),
        "utilization_pct": _integer(gpu, "utilization/gpu_util"),
        "temperature_c": _integer(gpu, "temperature/gpu_temp"),
        "power_w": _number(gpu, *(f"{section}/{draw}" for section in power for draw in draws)),
        "power_limit_w": _number(gpu, f"{power[0]}/current_power_limit", f"{power[1]}/enforced_power_limit"),
        **_health(gpu, driver),
        "blind": health.blindness(no_memory, no_processes),
        "mig_instances": len(gpu.findall("*/mig_device")) if _text(gpu, "mig_mode/current_mig") == "Enabled" else None,
        "mig_devices": [
            {
                "number": _integer(device, "index"),
                "place": _place(device),
                "total": _integer(device, "fb_memory_usage/total"),
                "used": _integer(device, "fb_memory_usage/used"),
            }
            for device in gpu.findall("*/mig_device")
        ],
        "drives_display": _text(gpu, "display_active") == "Enabled",
        "reserve_counts_as_used": _text(gpu, "gpu_virtualization_mode/virtualization_mode") == "VGPU"
        and _integer(gpu, "fb_memory_usage/reserved") is None,
        "processes": [
            {
                "pid": _integer(process, "pid"),
                "type": _text(process, "type"),
                "name": _text(process, "process_name") or "?",
                "memory_mib": _integer(process, "used_memory"),
                "place": _place(process),
            }
            for process in gpu.findall("processes/process_info")
        ],
    }
    return unified_memory.adjusted(reading, lists_processes=not no_processes)


def _place(element: Element) -> tuple[int | None, int | None]:
    return _integer(element, "gpu_instance_id"), _integer(element, "compute_instance_id")


def _health(gpu: Element, driver: str | None) -> dict[str, Any]:
    readings = " ".join(text for child in gpu if child.tag != "processes" for text in child.itertext()).lower()
    if "gpu is lost" in readings:
        return {"fault": health.LOST}
    counters = [element for element in gpu.findall("ecc_errors/volatile/*") if "uncorrectable" in element.tag]
    has_errors = any(_integer(each, ".") for each in counters) or _integer(gpu, "ecc_errors/volatile/double_bit/total")
    is_pending, has_failed = (_text(gpu, f"remapped_rows/remapped_row_{it}") == "Yes" for it in ("pending", "failure"))
    action, mode = health.RESET if "requires reset" in readings else _action(gpu, driver), _text(gpu, "compute_mode")
    verdict = health.verdict(action, is_pending, has_failed, bool(has_errors), mode == "Prohibited")
    return dict(verdict, is_exclusive=mode.startswith("Exclusive"))


def _action(gpu: Element, driver: str | None) -> str | None:
    text = _text(gpu, "gpu_recovery_action")
    if text in UNSUPPORTED:  # drivers without recovery actions have reset_required instead
        return {"Yes": health.RESET, "No": health.NO_ACTION}.get(_text(gpu, "gpu_reset_status/reset_required"))
    known = (action for words, action in ACTIONS.items() if re.search(words, text, re.IGNORECASE))
    return next(known, None) or host.cannot_read("nvidia-smi", driver, "gpu_recovery_action", text)


def _why_unread(gpu: Element, path: str, readable: str, driver: str | None) -> str | None:
    text = _text(gpu, path)
    if re.fullmatch(readable, text):
        return None
    return health.UNSUPPORTED if text in UNSUPPORTED else host.cannot_read("nvidia-smi", driver, path, text)


def _safe_name(match: re.Match[str]) -> str:
    if not re.search("[&<>]", match[0]):
        return program_name(match[0])
    import html  # Its table of entities would stay in every probe's memory, and few names need it.

    return html.escape(program_name(html.unescape(match[0])), quote=False)


def _text(element: Element, path: str) -> str:
    return (element.findtext(path) or "").strip().strip("[]")


def _number(element: Element, *paths: str) -> float | None:
    matches = (re.match(r"-?\d{1,18}(\.\d+)?", _text(element, path)) for path in paths)
    return next((float(match[0]) for match in matches if match), None)


def _integer(element: Element, path: str) -> int | None:
    number = _number(element, path)
    return None if number is None else round(number)


def _first_line(output: str) -> str:
    return output.strip().partition("\n")[0][:200] or "no output"
