"""The host's processor, and the memory that this process may use, which a container's limit can lower."""

import os
import platform
from collections.abc import Iterator
from pathlib import Path

# For cgroups of version 2 and 1: the mount, the limits, the usage, and the prefix of its statistics.
VERSION_2 = "sys/fs/cgroup", ("memory.max", "memory.high"), "memory.current", ""
VERSION_1 = "sys/fs/cgroup/memory", ("memory.limit_in_bytes",), "memory.usage_in_bytes", "total_"


def processor_name() -> str:
    return _fields(Path("/proc/cpuinfo"), ":").get("model name") or platform.machine()


def host_memory(root: Path = Path("/")) -> tuple[int, int]:
    """Total and free bytes. Cached files count as free."""
    total = free = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    if available := _fields(root / "proc/meminfo", ":").get("MemAvailable"):
        free = int(available.split()[0]) * 1024
    for limit, used in _cgroup_limits(root):
        total, free = min(total, limit), min(free, max(0, limit - used))
    return total, free


def peak_resident_bytes() -> int:
    """Of this process alone, which `getrusage` is not: that starts from the parent's peak. 0 off Linux."""
    return 1024 * int(_fields(Path("/proc/self/status"), ":").get("VmHWM", "0").split()[0])


def _cgroup_limits(root: Path) -> Iterator[tuple[int, int]]:
    """Each limit on this process's group or on one above it, with the bytes that cannot be reclaimed."""
    for line in _text(root / "proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if controllers and "memory" not in controllers.split(","):
            continue
        mount, limits, usage, prefix = VERSION_1 if controllers else VERSION_2
        own = Path(path.lstrip("/"))
        for group in own, *own.parents:  # a container may see only its own group, as the mount's root
            folder = root / mount / group
            for limit in filter(str.isdigit, (_text(folder / name).strip() for name in limits)):
                statistics = _fields(folder / "memory.stat", " ")
                cached = sum(int(statistics.get(f"{prefix}{age}_file", 0)) for age in ("active", "inactive"))
                yield int(limit), max(0, int(_text(folder / usage) or 0) - cached)


def _fields(path: Path, separator: str) -> dict[str, str]:
    pairs = (line.partition(separator) for line in _text(path).splitlines())
    return {key.strip(): value.strip() for key, _, value in pairs}


def _text(path: Path) -> str:
    try:
        return path.read_text()
    except OSError:  # not Linux, or not this version of cgroups
        return ""
