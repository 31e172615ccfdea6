"""``Kernel``: a compiled function. Each back end has a subclass."""

from __future__ import annotations

import copy
import os
import time
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, NamedTuple

from tedsl.errors import DTypeError, ShapeError, TargetError
from tedsl.ir.signature import Parameter, Signature
from tedsl.runtime.arguments import format_size, is_array_parameter, spread
from tedsl.runtime.artifact import MAGIC, Artifact, decode, encode
from tedsl.runtime.files import write_atomically
from tedsl.target import Target

_ROUNDS = 15


class Timing(NamedTuple):
    """The seconds that one call took, in each round of a benchmark."""

    rounds: tuple[float, ...]
    calls_per_round: int

    @property
    def median(self) -> float:
        ordered = sorted(self.rounds)
        return (ordered[len(ordered) // 2] + ordered[(len(ordered) - 1) // 2]) / 2

    @property
    def best(self) -> float:
        return min(self.rounds)

    def __float__(self) -> float:
        return self.median

    def __repr__(self) -> str:
        scale, unit = (1, "s") if self.median >= 1 else (1e3, "ms") if self.median >= 1e-3 else (1e6, "us")
        return (
            f"{self.median * scale:.4g} {unit} a call (median of {len(self.rounds)} rounds of "
            f"{self.calls_per_round}; best {self.best * scale:.4g} {unit})"
        )


class Kernel:
    """A compiled function, as ``build`` and ``load`` return it.

    Call it with all its arguments to have it write into your arrays, or without the outputs to
    have it allocate them. It returns the output, or a tuple of several.
    """

    _NATIVE_SUFFIX: ClassVar[str]
    """The ending of a path that makes ``export`` write files for programs without Python."""

    # With `__call__` a slot, each kernel holds its own native entry, and no Python frame comes between.
    __slots__ = ("__call__", "__dict__", "__weakref__")

    def __init__(self, artifact: Artifact) -> None:
        self._artifact = artifact
        self.__call__: Callable[..., Any] = self._call_by_position

    @property
    def name(self) -> str:
        return self.signature.name

    @property
    def signature(self) -> Signature:
        return self._artifact.signature

    @property
    def target(self) -> Target:
        return self._artifact.target

    def get_source(self, kind: str | None = None) -> str:
        """Return the code: ``"llvm"`` or ``"asm"`` for a CPU, ``"cuda"`` or ``"ptx"`` for a GPU."""
        sources = self._sources()
        if kind is not None and kind not in list(sources):
            choices = " or ".join(repr(name) for name in sources)
            raise TargetError(f"a kernel for {str(self.target)!r} has no {kind!r} source; ask for {choices}")
        return sources[kind or next(iter(sources))]()

    def benchmark(self, *args: Any, seconds: float = 0.2) -> Timing:
        """Time calls for about ``seconds``. Outputs that are left out are allocated only once.

        An input that the kernel overwrites is copied first.
        """
        if not isinstance(seconds, (int, float)) or not 0 <= seconds < float("inf"):
            raise ShapeError(f"seconds must be a finite number that is not negative, not {seconds!r}")
        parameters = self.signature.parameters
        values = spread(self.signature, args)
        for source in {parameter.overwrites for parameter in parameters} - {None}:
            values[source] = copy.deepcopy(values[source])  # type: ignore[index]
        result = self(*values)
        outputs = iter(result if isinstance(result, tuple) else (result,))
        filled = [
            next(outputs) if p.role == "output" else value
            for p, value in zip(parameters, values, strict=True)
        ]
        timer = self._timer(filled if self._can_write_into(filled) else values)
        calls = 1
        while (elapsed := timer(calls)) < seconds / _ROUNDS / 2:
            calls *= 2
        rounds = max(3, min(_ROUNDS, int(seconds / max(elapsed, 1e-9))))
        return Timing(tuple(timer(calls) / calls for _ in range(rounds)), calls)

    def export(self, path: str | os.PathLike[str]) -> list[str]:
        """Write the kernel to a file that ``load`` reads, and return the paths written.

        If ``path`` ends in ``.o`` (for CUDA, ``.cu``), write that and a C header instead, for a
        program without Python.
        """
        path = _as_path(path)
        suffix = os.path.splitext(path)[1]
        if suffix in (".o", ".cu", ".h", ".so") and suffix != self._NATIVE_SUFFIX:
            raise TargetError(
                f"a kernel for {str(self.target)!r} cannot be exported as {suffix}; end the path in "
                f"{self._NATIVE_SUFFIX} for a C program, or in .tedsl for tedsl.load"
            )
        files = self._native_files(path) if suffix == self._NATIVE_SUFFIX else {path: encode(self._artifact)}
        for name, data in files.items():
            write_atomically(name, data)
        return list(files)

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpickle, (encode(self._artifact),)

    def __repr__(self) -> str:
        parameters = self.signature.parameters
        inputs = ", ".join(
            self._describe(parameter) for parameter in parameters if parameter.role != "output"
        )
        outputs = ", ".join(
            self._describe(parameter) for parameter in parameters if parameter.role == "output"
        )
        return f"<Kernel {self.name}({inputs}) -> ({outputs}) for {str(self.target)!r}>"

    def _repr_html_(self) -> str:
        from tedsl.ir.notebook import view

        rows = [(self._describe(parameter), parameter.role) for parameter in self.signature.parameters]
        kind = next(iter(self._sources()))
        title = f"Kernel {self.name} for {str(self.target)!r}"
        return view(title, [("argument", "role"), *rows], {kind: self.get_source(kind)})

    def _describe(self, parameter: Parameter) -> str:
        extents = ", ".join(format_size(size, self.signature.sizes) for size in parameter.shape)
        return f"{parameter.name}: {parameter.dtype}" + (
            f"[{extents}]" if is_array_parameter(parameter) else ""
        )

    def _call_by_position(self, /, *args: Any, **keywords: Any) -> Any:
        if keywords:
            raise DTypeError(f"{self!r} takes its arguments by position, not as {next(iter(keywords))}=")
        return self._call(*args)

    def _can_write_into(self, values: Sequence[Any]) -> bool:
        try:
            self(*values)
        except ShapeError:  # Some libraries' arrays are immutable.
            return False
        return True

    def _timer(self, args: Sequence[Any]) -> Callable[[int], float]:
        """Return a function that makes a number of calls and returns the seconds that they took."""

        def timer(calls: int) -> float:
            start = time.perf_counter()
            for _ in range(calls):
                self(*args)
            return time.perf_counter() - start

        return timer

    def _call(self, *args: Any) -> Any:
        raise NotImplementedError

    def _sources(self) -> dict[str, Callable[[], str]]:
        """Return a function for each kind of source, the default kind first."""
        raise NotImplementedError

    def _native_files(self, path: str) -> dict[str, bytes]:
        """Return the contents of ``path`` and of its companions, by path."""
        raise NotImplementedError


def kernel_from(artifact: Artifact) -> Kernel:
    if artifact.target.kind == "cuda":
        from tedsl.runtime.cuda.kernel import CudaKernel

        return CudaKernel(artifact)
    from tedsl.runtime.cpu.kernel import CpuKernel

    return CpuKernel(artifact)


def load(path: str | os.PathLike[str]) -> Kernel:
    """Return the kernel that ``Kernel.export`` wrote. The file holds code: load only what you trust."""
    path = _as_path(path)
    with open(path, "rb") as file:
        data = file.read(len(MAGIC))
        return kernel_from(decode(data + file.read() if data == MAGIC else data, repr(path)))


def _unpickle(data: bytes) -> Kernel:
    return kernel_from(decode(data, "the pickled kernel"))


def _as_path(path: object) -> str:
    if not isinstance(path, (str, bytes, os.PathLike)):
        raise DTypeError(f"expected the path of a file, not {type(path).__name__}")
    return os.fsdecode(path)
