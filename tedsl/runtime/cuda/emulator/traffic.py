"""What the emulator counted in one run."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, field

from tedsl.codegen.cuda.program import SizedLaunch
from tedsl.runtime.cuda.emulator.core import WIDTHS, Counts

SECTOR_BYTES = 32


@dataclass
class Accesses:
    """The loads, the stores or the atomics that touched one buffer."""

    widths: Counter[int] = field(default_factory=Counter)
    """How many accesses there were of each size in bytes, one for each thread."""
    requests: int = 0
    """How many times a warp issued one."""
    sectors: int = 0
    """The 32-byte sectors that each request touched, summed."""

    @property
    def bytes(self) -> int:
        """What the threads asked for."""
        return sum(width * count for width, count in self.widths.items())

    @property
    def sector_bytes(self) -> int:
        """What a GPU would move to serve them, with no cache."""
        return self.sectors * SECTOR_BYTES

    @property
    def coalescing(self) -> float:
        """``bytes / sector_bytes``: 1 when no moved byte is wasted, and more when lanes share an address."""
        return self.bytes / self.sector_bytes if self.sectors else 1.0

    def add(self, counts: Counts) -> None:
        self.widths += Counter(dict(zip(WIDTHS, counts.accesses, strict=True)))
        self.requests += counts.requests
        self.sectors += counts.sectors


@dataclass
class BufferTraffic:
    reads: Accesses = field(default_factory=Accesses)
    writes: Accesses = field(default_factory=Accesses)
    atomics: Accesses = field(default_factory=Accesses)


@dataclass
class Traffic:
    """The launches of one call, and what they did to each buffer in global memory."""

    launches: list[SizedLaunch]
    buffers: dict[str, BufferTraffic]
    """By name: the array arguments, then the workspace. A repeated name gets ``#2``, ``#3``, ..."""

    def __getitem__(self, name: str) -> BufferTraffic:
        return self.buffers[name]

    @property
    def bytes_read(self) -> int:
        return sum(buffer.reads.bytes + buffer.atomics.bytes for buffer in self.buffers.values())

    @property
    def bytes_written(self) -> int:
        return sum(buffer.writes.bytes + buffer.atomics.bytes for buffer in self.buffers.values())

    def __str__(self) -> str:
        shapes = Counter((each.kernel, each.grid, each.block, each.cluster) for each in self.launches)
        lines = [
            f"{kernel}: grid {grid}, block {block}"
            + (f", cluster {cluster}" if cluster != (1, 1, 1) else "")
            + (f", {count} times" if count > 1 else "")
            for (kernel, grid, block, cluster), count in shapes.items()
        ]
        for name, buffer in self.buffers.items():
            for verb, accesses in vars(buffer).items():
                if accesses.requests:
                    widths = "/".join(str(width) for width in sorted(accesses.widths, reverse=True))
                    lines.append(
                        f"{name} {verb}: {accesses.bytes} bytes, {widths} at a time, "
                        f"{accesses.sectors / accesses.requests:.1f} sectors a request"
                    )
        return "\n".join(lines)
