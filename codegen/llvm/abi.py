"""The contract between generated CPU code and whatever runs it.

In C::

    typedef void task(void *closure, int64_t begin, int64_t end, int32_t worker);
    struct runtime {
        // Run task over disjoint ranges that cover [0, n). Calls that overlap in time have
        // distinct `worker` numbers, all below `workers`. Returns when all have returned.
        void (*parallel_for)(struct runtime *, task *, void *closure, int64_t n, int32_t workers);
        int32_t (*workers)(struct runtime *);               // at least 1
        void *(*acquire)(struct runtime *, int64_t bytes);  // 64-byte aligned, or NULL
        void (*release)(struct runtime *, void *);
    };
    int32_t tedsl_kernel(const int64_t *slots, struct runtime *, int64_t *error);

``slots`` and ``error`` are laid out as ``tedsl.ir.signature`` says. A kernel asks for ``workers``
and acquires its workspace at most once, before it writes anything, and never nests
``parallel_for``. Its only other imports are ``memset``, ``memcpy`` and ``memmove``, and for AMX ``syscall``.
"""

from __future__ import annotations

from typing import NamedTuple

from tedsl.ir.signature import Signature

ENTRY = "tedsl_kernel"

PARALLEL_FOR, WORKERS, ACQUIRE, RELEASE = range(4)

OK = 0
"""The kernel ran. The error slot says whether it met a bad index."""
OUT_OF_MEMORY = 1
"""``acquire`` failed and nothing was written. Word 1 of the error slot holds the bytes asked for."""
NO_TILES = 4
"""The system refused the use of AMX, and nothing was written."""


class HostProgram(NamedTuple):
    """An unoptimised LLVM module that defines ``ENTRY``, without a triple or a data layout."""

    signature: Signature
    source: str
