"""A ``libcuda.so.1`` for tests, whose launches run in the emulator.

The library's entry points only forward to ``Driver``. Work stays queued on its stream until something
waits for it, and no stream waits for another unless told to, so a missing or needless wait shows.
Installing it cannot be undone, so it belongs in a process of its own.
"""

import atexit
import collections
import contextlib
import ctypes
import functools
import gc
import importlib.util
import itertools
import re
import threading
import time
import traceback
from pathlib import Path
from types import SimpleNamespace

import numpy as np

from tedsl.codegen.cuda.nvrtc import compile_cuda
from tedsl.codegen.cuda.program import SizedLaunch
from tedsl.driver import packaging
from tedsl.runtime.cuda import store
from tedsl.runtime.cuda.emulator import core
from tedsl.runtime.cuda.emulator.module import EmulatorFault, Module

INVALID_VALUE, OUT_OF_MEMORY, INVALID_CONTEXT, NO_BINARY = 1, 2, 201, 209
INVALID_HANDLE, NOT_READY, ILLEGAL_ADDRESS, NOT_SUPPORTED = 400, 600, 700, 801
CAPTURE_UNSUPPORTED, RELAXED, RELEASE_THRESHOLD = 900, 2, 4
# During a capture the first calls are never allowed, and the second only in the relaxed mode.
WAITS = {"cuCtxSynchronize", "cuCtxRecordEvent", "cuMemFree"}
UNSAFE = {"cuMemAlloc", "cuMemHostAlloc", "cuEventQuery", "cuEventSynchronize", "cuModuleUnload"}
MESSAGES = {OUT_OF_MEMORY: b"out of memory", ILLEGAL_ADDRESS: b"an illegal memory access was encountered"}
CAPACITY = 1 << 26

FORWARDER = r"""
#include <dlfcn.h>
#include <stdio.h>
typedef unsigned long long word;
extern "C" {
int (*dispatch)(const char *, const word *);
#define ENTRY(name) \
  int name(word a, word b, word c, word d, word e, word f, word g, word h, word i, word j, word k) { \
    word arguments[] = {a, b, c, d, e, f, g, h, i, j, k}; \
    return dispatch ? dispatch(#name, arguments) : 0; \
  }
int cuGetProcAddress_v2(const char *name, void **function, int, word, int *found) {
  static void *self = dlopen("libcuda.so.1", RTLD_NOW | RTLD_NOLOAD);
  *function = dlsym(self, name);
  if (found) *found = !*function;
  return 0;
}
"""


class Refusal(Exception):
    pass


def require(condition, status):
    if not condition:
        raise Refusal(status)


def put(address, value, kind=ctypes.c_uint64):
    kind.from_address(address).value = value


def put_int(address, value):
    put(address, value, ctypes.c_int)


def word(address):
    return ctypes.c_uint64.from_address(address).value


def narrow(value):
    """The upper half of a register that holds a 32-bit argument is undefined."""
    return value & 0xFFFFFFFF


class Driver:
    """Two devices, of compute capability 9.0 and 8.0. Each ``cu`` method is that entry point."""

    ARCHS = (90, 80)

    def __init__(self):
        self.sources = {}
        self.objects = {}
        self.memory = {}
        self.queues = collections.defaultdict(collections.deque)
        self.calls = collections.Counter()
        self.launches = []
        self.waits = 0
        self.problems = []
        self.has_pools = True
        self.freeing_waits = True
        self.graphs = {}
        self._handles = itertools.count(0x1000, 0x10)
        self._thread = threading.local()
        self._lock = threading.RLock()
        self.primaries = [self._new(device=device) for device in range(2)]

    def dispatch(self, name, arguments):
        name = re.sub(r"_v\d$", "", name.decode())
        method = getattr(self, name, None)
        if method is None:
            return NOT_SUPPORTED
        with self._lock:
            self.calls[name] += 1
            collecting = gc.isenabled()
            gc.disable()  # A destructor must not enter the driver while it is at work.
            try:
                if self.graphs and name in (WAITS if self.capture_mode == RELAXED else WAITS | UNSAFE):
                    self.problems.append(f"{name} spoiled a capture")
                    return CAPTURE_UNSUPPORTED
                method(*arguments[: method.__code__.co_argcount - 1])
            except Refusal as refusal:
                return refusal.args[0]
            except EmulatorFault as fault:
                self.problems.append(str(fault))
                return ILLEGAL_ADDRESS
            except Exception:
                self.problems.append(traceback.format_exc())
                return INVALID_VALUE
            finally:
                if collecting:
                    gc.enable()
        return 0

    # What tests use to play another library.

    def allocate(self, size, device=0):
        require(0 < size < CAPACITY, OUT_OF_MEMORY if size else INVALID_VALUE)
        whole = np.full(size + 1024, 0xFF, np.uint8)
        start = 256 + -whole.ctypes.data % 256
        return self.register(whole[start : start + size], device)

    def register(self, block, device=0):
        self.memory[block.ctypes.data] = SimpleNamespace(block=block, device=device)
        return block

    def new_stream(self):
        return self._new()

    def drain(self, stream, until=None):
        queue = self.queues[0 if stream == 1 else stream]
        while queue and not (until and until.done):
            queue.popleft()()

    def drain_all(self):
        for stream in list(self.queues):
            self.drain(stream)

    def enqueue(self, stream, work):
        require(stream in (0, 1) or stream in self.objects, INVALID_HANDLE)
        self.graphs.get(stream, self.queues[0 if stream == 1 else stream]).append(work)

    @contextlib.contextmanager
    def capture(self, stream):
        """Put the stream's work into a list, whose functions can then be called any number of times."""
        try:
            yield self.graphs.setdefault(stream, [])
        finally:
            del self.graphs[stream]

    @property
    def capture_mode(self):
        return getattr(self._thread, "capture_mode", 0)

    @property
    def stack(self):
        return vars(self._thread).setdefault("stack", [])

    def _new(self, **fields):
        handle = next(self._handles)
        self.objects[handle] = SimpleNamespace(id=handle, **fields)
        return handle

    def _get(self, handle):
        require(handle in self.objects, INVALID_HANDLE)
        return self.objects[handle]

    def _context(self):
        require(self.stack, INVALID_CONTEXT)
        return self._get(self.stack[-1])

    def _holding(self, address, size=1):
        for start, allocation in self.memory.items():
            if start <= address and address + size <= start + allocation.block.nbytes:
                return allocation
        raise Refusal(INVALID_VALUE)

    # Devices and contexts.

    def cuInit(self):
        pass

    def cuDriverGetVersion(self, result):
        put_int(result, 13000)

    def cuGetErrorString(self, status, result):
        put(result, MESSAGES.get(narrow(status), b"invalid request"), ctypes.c_char_p)

    def cuDeviceGet(self, result, ordinal):
        require(narrow(ordinal) < len(self.ARCHS), INVALID_VALUE)
        put_int(result, ordinal)

    def cuDeviceGetName(self, result, length, device):
        name = b"Emulated sm_%d\0" % self.ARCHS[narrow(device)]
        ctypes.memmove(result, name, min(len(name), narrow(length)))

    def cuDeviceGetAttribute(self, result, attribute, device):
        from cuda.bindings.driver import CUdevice_attribute

        arch = self.ARCHS[narrow(device)]
        values = {
            "COMPUTE_CAPABILITY_MAJOR": arch // 10,
            "COMPUTE_CAPABILITY_MINOR": arch % 10,
            "MAX_SHARED_MEMORY_PER_BLOCK_OPTIN": self._shared_limit(arch),
            "MULTIPROCESSOR_COUNT": 1,
            "MEMORY_POOLS_SUPPORTED": self.has_pools,
        }
        name = CUdevice_attribute(narrow(attribute)).name.removeprefix("CU_DEVICE_ATTRIBUTE_")
        put_int(result, values.get(name, 1024))

    @staticmethod
    def _shared_limit(arch):
        return 1024 * {90: 227, 80: 163}[arch]

    def cuDeviceTotalMem(self, result):
        put(result, CAPACITY)

    def cuDeviceComputeCapability(self, major, minor, device):
        put_int(major, self.ARCHS[narrow(device)] // 10)
        put_int(minor, 0)

    def cuDevicePrimaryCtxRetain(self, result, device):
        put(result, self.primaries[narrow(device)])

    def cuDevicePrimaryCtxRelease(self):
        pass

    def cuCtxCreate(self, result, options, flags, device):
        # Like the real driver, this one hands out the handle of a destroyed context again.
        self.objects[0x10] = self.objects.pop(self._new(device=narrow(device)))
        self.stack.append(0x10)
        put(result, 0x10)

    def cuCtxDetach(self, context):
        del self.objects[context]
        self.stack.pop()

    def cuCtxGetId(self, context, result):
        put(result, self._get(context).id)

    def cuCtxGetCurrent(self, result):
        put(result, self.stack[-1] if self.stack else 0)

    def cuCtxPushCurrent(self, context):
        self._get(context)
        self.stack.append(context)

    def cuCtxSetCurrent(self, context):
        self.stack[-1:] = [context] if context else []

    def cuCtxPopCurrent(self, result):
        self._context()
        context = self.stack.pop()
        if result:
            put(result, context)

    def cuCtxGetDevice(self, result):
        put_int(result, self._context().device)

    def cuCtxSynchronize(self):
        self._context()
        self.waits += 1
        self.drain_all()

    def cuCtxRecordEvent(self, context, handle):
        self._get(context)
        self._get(handle).parts = parts = [SimpleNamespace(done=False, stream=each) for each in self.queues]
        for part in parts:
            self.queues[part.stream].append(functools.partial(setattr, part, "done", True))

    # Memory.

    def cuMemAlloc(self, result, size):
        put(result, self.allocate(size, self._context().device).ctypes.data)

    def cuMemFree(self, address):
        if self.freeing_waits:  # The driver's documents say that it may.
            self.cuCtxSynchronize()
        del self.memory[address]

    def cuMemPoolCreate(self, result, properties):
        kind, handle_types, location, device = (ctypes.c_int * 4).from_address(properties)
        require(self.has_pools and (kind, handle_types, location) == (1, 0, 1), NOT_SUPPORTED)
        put(result, self._new(device=device, threshold=0))

    def cuMemPoolSetAttribute(self, pool, attribute, value):
        require(narrow(attribute) == RELEASE_THRESHOLD, NOT_SUPPORTED)
        self._get(pool).threshold = word(value)

    def cuMemAllocFromPoolAsync(self, result, size, pool, stream):
        """Until the stream gets this far, the memory is no device's."""
        address = self.allocate(size, device=-1).ctypes.data
        self.memory[address].pool = self._get(pool)
        self.enqueue(
            stream, functools.partial(setattr, self.memory[address], "device", self._get(pool).device)
        )
        put(result, address)

    def cuMemFreeAsync(self, address, stream):
        self.enqueue(stream, lambda: self.memory.pop(address))

    def cuMemHostAlloc(self, result, size, flags):
        require(flags & 2, NOT_SUPPORTED)
        self._context()
        put(result, self.allocate(size, None).ctypes.data)

    def cuMemFreeHost(self, address):
        del self.memory[address]

    def cuMemHostGetDevicePointer(self, result, address):
        put(result, address)

    def cuPointerGetAttribute(self, result, attribute, address):
        require(narrow(attribute) == 9, NOT_SUPPORTED)
        allocation = self._holding(address)
        put_int(result, getattr(allocation, "pool", allocation).device)

    def cuMemcpyHtoDAsync(self, to, source, size, stream):
        self._holding(to, size)
        self.enqueue(stream, lambda: ctypes.memmove(to, source, size))

    def cuMemcpyDtoHAsync(self, to, source, size, stream):
        self._holding(source, size)
        self.enqueue(stream, lambda: ctypes.memmove(to, source, size))

    def cuMemcpyHtoD(self, to, source, size):
        self.cuStreamSynchronize(0)
        ctypes.memmove(to, source, size)

    cuMemcpyDtoH = cuMemcpyHtoD

    # Streams and events.

    def cuStreamCreate(self, result):
        put(result, self.new_stream())

    def cuStreamDestroy(self, stream):
        del self.objects[stream]  # Its work still runs.

    def cuStreamIsCapturing(self, stream, result):
        put_int(result, stream in self.graphs)

    def cuThreadExchangeStreamCaptureMode(self, mode):
        previous, self._thread.capture_mode = self.capture_mode, ctypes.c_int.from_address(mode).value
        put_int(mode, previous)

    def cuStreamSynchronize(self, stream):
        self.waits += 1
        self.drain(stream)

    def cuEventCreate(self, result):
        self._context()
        put(result, self._new(done=False))

    def cuEventDestroy(self, event):
        del self.objects[event]

    def cuEventRecord(self, handle, stream):
        event = self._get(handle)
        event.stream = stream
        self.enqueue(stream, lambda: vars(event).update(done=True, time=time.perf_counter()))

    def cuStreamWaitEvent(self, stream, handle):
        event = self._get(handle)
        for part in getattr(event, "parts", [event]):
            self.enqueue(stream, functools.partial(self.drain, part.stream, part))

    def cuEventQuery(self, event):
        require(self._get(event).done, NOT_READY)

    def cuEventSynchronize(self, handle):
        self.waits += 1
        self.drain(self._get(handle).stream, self._get(handle))

    def cuEventElapsedTime(self, result, start, end):
        self.cuEventQuery(end)
        put(result, 1000 * (self._get(end).time - self._get(start).time), ctypes.c_float)

    # Modules and launches.

    def cuModuleLoadData(self, result, image):
        context = self._context()
        source, binary = next(
            found
            for cubin, found in self.sources.items()
            if all(ctypes.string_at(image, size) == cubin[:size] for size in (64, len(cubin)))
        )
        require(binary.arch == self.ARCHS[context.device], NO_BINARY)
        put(result, self._new(context=context, binary=binary, code=compiled(source)))

    cuModuleLoadDataEx = cuModuleLoadData

    def cuModuleUnload(self, module):
        del self.objects[module]

    def cuModuleGetFunction(self, result, module, name):
        name = ctypes.string_at(name).decode()
        static = self._get(module).binary.resources[name].static_shared_bytes
        put(result, self._new(module=module, name=name, static=static, room=48 * 1024 - static, cluster=8))

    def cuFuncGetAttribute(self, result, attribute, function):
        require(narrow(attribute) == 1, NOT_SUPPORTED)
        put_int(result, self._get(function).static)

    def cuFuncSetAttribute(self, handle, attribute, value):
        from cuda.bindings.driver import CUfunction_attribute

        function, name = self._get(handle), CUfunction_attribute(narrow(attribute)).name
        if name.endswith("NON_PORTABLE_CLUSTER_SIZE_ALLOWED"):
            function.cluster = 16
            return
        require(name.endswith("MAX_DYNAMIC_SHARED_SIZE_BYTES"), NOT_SUPPORTED)
        function.room = narrow(value)
        limit = self._shared_limit(self.ARCHS[self._context().device])
        require(function.room + function.static <= limit, INVALID_VALUE)

    def cuLaunchKernel(self, handle, gx, gy, gz, bx, by, bz, shared, stream, pointers, extra):
        function = self._get(handle)
        module = self._get(function.module)
        require(module.context is self._context(), INVALID_HANDLE)
        grid, block = tuple(map(narrow, (gx, gy, gz))), tuple(map(narrow, (bx, by, bz)))
        cluster = module.code.kernels[function.name].cluster
        require(min(*grid, *block) > 0 and narrow(shared) <= function.room, INVALID_VALUE)
        require(np.prod(cluster) <= function.cluster, INVALID_VALUE)
        if extra:
            slots = [word(word(extra + 8) + k) for k in range(0, word(word(extra + 24)), 8)]
        else:
            with module.code.load() as code:
                slots = [word(word(pointers + 8 * k)) for k in range(code.parameter_count(function.name))]
        launch = SizedLaunch(function.name, grid, block, (), narrow(shared), cluster)
        self.launches.append(SimpleNamespace(kernel=function.name, stream=stream, slots=slots))

        def run():
            assert function.module in self.objects, "the module was unloaded before its launch ran"
            buffers = [
                core.Buffer(b"device memory", address, allocation.block.nbytes, 1, True)
                for address, allocation in self.memory.items()
                if allocation.device in (None, module.context.device)
            ]
            with module.code.load() as code:
                code.launch(launch, slots, (core.Buffer * len(buffers))(*buffers))

        self.enqueue(stream, run)


@functools.cache
def compiled(source):
    """The emulator has no clock. This one counts nanoseconds of the processor's time."""
    return Module(f'extern "C" long clock();\n#define clock64() (1000LL * clock())\n#line 1\n{source}')


def pycuda_imports():
    """The names that PyCUDA's extension needs to load. Most are never called."""
    spec = importlib.util.find_spec("pycuda")
    libraries = Path(spec.origin).parent.glob("_driver*.so") if spec else []
    return {name.decode() for path in libraries for name in re.findall(rb"\0(cu[A-Z]\w+)", path.read_bytes())}


@functools.cache
def install():
    driver = Driver()
    own = {name for name in vars(Driver) if name.startswith("cu")}
    names = own | {f"{name}_v2" for name in own} | pycuda_imports()
    text = FORWARDER + "".join(f"ENTRY({name})\n" for name in sorted(names)) + "}"
    flags = ["-Wl,-soname,libcuda.so.1", "-x", "c++", "-"]
    with core.library_file(
        store.cached(["fake driver", text], lambda: core.compile_library(flags, text))
    ) as path:
        library = ctypes.CDLL(path, ctypes.RTLD_GLOBAL)
    signature = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_char_p, ctypes.POINTER(ctypes.c_uint64))
    driver.callback = signature(driver.dispatch)
    pointer = ctypes.c_void_p.in_dll(library, "dispatch")
    pointer.value = ctypes.cast(driver.callback, ctypes.c_void_p).value
    atexit.register(setattr, pointer, "value", None)

    # A cubin cannot be emulated, so remember the text of each, and let none come from the disk cache.
    def compile_and_remember(source, arch):
        binary = compile_cuda(source, arch)
        driver.sources[binary.cubin] = (source, binary)
        return binary

    store.compile_cuda = packaging.compile_cuda = compile_and_remember
    store.cached = lambda key, make: make()
    return driver
