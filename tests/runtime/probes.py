"""Hand-written kernels that test the runtime apart from the compiler."""

import functools

from tedsl.codegen.llvm.abi import HostProgram
from tedsl.driver.packaging import package
from tedsl.ir.signature import CheckSite, Parameter, Requirement, Signature
from tedsl.runtime.cpu.kernel import CpuKernel
from tedsl.target import parse_target

N, M = ("size", 0), ("size", 1)

_MODULE = """
define i32 @tedsl_kernel(ptr %slots, ptr %runtime, ptr %error) {{
  %closure = alloca [2 x ptr]
  %functions = load [4 x ptr], ptr %runtime
  %parallel_for = extractvalue [4 x ptr] %functions, 0
  %workers = extractvalue [4 x ptr] %functions, 1
  %acquire = extractvalue [4 x ptr] %functions, 2
  %release = extractvalue [4 x ptr] %functions, 3
  {slots}
  store ptr %slots, ptr %closure
  %error.at = getelementptr ptr, ptr %closure, i64 1
  store ptr %error, ptr %error.at
  {before}
  %count = call i32 %workers(ptr %runtime)
  call void %parallel_for(ptr %runtime, ptr @task, ptr %closure, i64 %s{extent}, i32 %count)
  ret i32 0
}}
define internal void @task(ptr %closure, i64 %begin, i64 %end, i32 %worker) {{
entry:
  %slots = load ptr, ptr %closure
  %error.at = getelementptr ptr, ptr %closure, i64 1
  %error = load ptr, ptr %error.at
  {slots}
  br label %test
test:
  %i = phi i64 [%begin, %entry], [%next, %continue]
  %more = icmp slt i64 %i, %end
  br i1 %more, label %body, label %done
body:
  {body}
  br label %continue
continue:
  %next = add i64 %i, 1
  br label %test
done:
  ret void
}}
"""


def probe(signature, body, before="", target="llvm"):
    """Run ``body`` in parallel for each %i below the first size. Slot k is %sk, and as a pointer %pk."""
    slots = "\n  ".join(
        f"%at{k} = getelementptr i64, ptr %slots, i64 {k}\n  %s{k} = load i64, ptr %at{k}\n"
        f"  %p{k} = load ptr, ptr %at{k}"
        for k in range(len(signature.parameters) + len(signature.sizes))
    )
    source = _MODULE.format(slots=slots, body=body, before=before, extent=len(signature.parameters))
    return CpuKernel(_package(HostProgram(signature, source), parse_target(target)))


_package = functools.cache(package)


def scaled_gather(target="llvm"):
    """``y[i] = scale * x[t[i]]``, and ``u[i] = t[i]``. ``x`` needs two elements or more."""
    signature = Signature(
        "gather",
        (
            Parameter("x", "input", "float32", (M,)),
            Parameter("t", "input", "int64", (N,)),
            Parameter("scale", "scalar", "float32"),
            Parameter("y", "output", "float32", (N,)),
            Parameter("u", "output", "int64", (N,)),
        ),
        ("n", "m"),
        (Requirement(("<=", 2, M), "bounds", "'x' is read at index 1"),),
        (CheckSite("x", 0, "t", 1, "model.py:3"),),
    )
    body = """
      %t.at = getelementptr i64, ptr %p1, i64 %i
      %t = load i64, ptr %t.at
      %inside = icmp ult i64 %t, %s6
      br i1 %inside, label %read, label %report
    report:
      %e0 = insertvalue [4 x i64] [i64 1, i64 0, i64 0, i64 0], i64 %t, 1
      %e1 = insertvalue [4 x i64] %e0, i64 %s6, 2
      %e2 = insertvalue [4 x i64] %e1, i64 %i, 3
      store [4 x i64] %e2, ptr %error
      br label %continue
    read:
      %x.at = getelementptr float, ptr %p0, i64 %t
      %x = load float, ptr %x.at
      %wide = bitcast i64 %s2 to double
      %scale = fptrunc double %wide to float
      %y = fmul float %x, %scale
      %y.at = getelementptr float, ptr %p3, i64 %i
      store float %y, ptr %y.at
      %u.at = getelementptr i64, ptr %p4, i64 %i
      store i64 %t, ptr %u.at"""
    return probe(signature, body, target=target)


def flip_signs(dtype="float32", bits=32, overwrites=None, target="llvm"):
    """``y = -x`` for an ``n`` by 3 matrix of any floating type."""
    parameters = (Parameter("x", "input", dtype, (N, 3)), Parameter("y", "output", dtype, (N, 3), overwrites))
    body = f"""
      %x.at = getelementptr [3 x i{bits}], ptr %p0, i64 %i
      %y.at = getelementptr [3 x i{bits}], ptr %p1, i64 %i
      %x = load <3 x i{bits}>, ptr %x.at, align {bits // 8}
      %y = xor <3 x i{bits}> %x, splat (i{bits} {-(2 ** (bits - 1))})
      store <3 x i{bits}> %y, ptr %y.at, align {bits // 8}"""
    return probe(Signature("flip", parameters, ("n",)), body, target=target)


def visit():
    """Add 1 to each of ``visits``, after ``delay`` turns of a loop, and note the worker that did."""
    parameters = (
        Parameter("delay", "scalar", "int32"),
        Parameter("visits", "output", "int32", (N,)),
        Parameter("worker", "output", "int32", (N,)),
    )
    body = """
      br label %wait
    wait:
      %turn = phi i64 [0, %body], [%turn.next, %wait]
      %unused = load volatile i64, ptr %slots
      %turn.next = add i64 %turn, 1
      %waiting = icmp slt i64 %turn, %s0
      br i1 %waiting, label %wait, label %note
    note:
      %visits.at = getelementptr i32, ptr %p1, i64 %i
      atomicrmw add ptr %visits.at, i32 1 monotonic
      %worker.at = getelementptr i32, ptr %p2, i64 %i
      store i32 %worker, ptr %worker.at"""
    return probe(Signature("visit", parameters, ("n",)), body)


def workspace_address():
    """Acquire ``bytes`` of workspace, fill it, release it, and return its address."""
    parameters = (Parameter("bytes", "scalar", "int64"), Parameter("address", "output", "int64", (N,)))
    before = """
      %memory = call ptr %acquire(ptr %runtime, i64 %s0)
      %failed = icmp eq ptr %memory, null
      br i1 %failed, label %fail, label %use
    fail:
      store i64 %s0, ptr %error.at.1
      ret i32 1
    use:
      call void @llvm.memset.p0.i64(ptr %memory, i8 1, i64 %s0, i1 true)
      store ptr %memory, ptr %p1
      call void %release(ptr %runtime, ptr %memory)"""
    before = "%error.at.1 = getelementptr i64, ptr %error, i64 1" + before
    return probe(Signature("workspace", parameters, ("n",)), "", before)
