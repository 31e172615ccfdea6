import ctypes
import sys

import pytest

from tedsl import TargetError
from tedsl.codegen.llvm.compile import object_code
from tedsl.runtime.cpu.loader import LoadedCode
from tedsl.target import parse_target
from tests.runtime.processes import resident_bytes, run_python

TARGET = parse_target("llvm -mcpu=generic")

# A table of pointers, a writeable global, a constant pool, a jump table and a library call.
SOURCE = """
@calls = internal global i32 0
@table = constant [2 x ptr] [ptr @half, ptr @floor]
declare double @floor(double)
define internal double @half(double %x) {
  %y = fmul double %x, 0.5
  ret double %y
}
define double @apply(i64 %k, double %x) {
  %earlier = atomicrmw add ptr @calls, i32 100 monotonic
  %offset = sitofp i32 %earlier to double
  switch i64 %k, label %indirect [i64 2, label %a  i64 3, label %b  i64 4, label %c  i64 5, label %d]
indirect:
  %at = getelementptr ptr, ptr @table, i64 %k
  %function = load ptr, ptr %at
  %y = call double %function(double %x)
  %sum = fadd double %y, %offset
  ret double %sum
a: ret double 2.5
b: ret double %x
c: ret double %offset
d: ret double 5.5
}
"""


def test_loaded_code_reaches_its_data_and_the_c_library():
    code = LoadedCode(object_code(SOURCE, TARGET), ["apply"])
    apply = ctypes.CFUNCTYPE(ctypes.c_double, ctypes.c_int64, ctypes.c_double)(code.addresses["apply"])
    assert [apply(k, 7.5) for k in range(6)] == [3.75, 107, 2.5, 7.5, 400, 5.5]


def test_a_missing_symbol_or_a_cut_object_is_an_error():
    code = object_code(SOURCE, TARGET)
    cut = [code[:length] for length in range(0, len(code), 100)]
    for bad in object_code(SOURCE.replace("floor", "no_such_function"), TARGET), *cut:
        with pytest.raises(TargetError, match="cannot load"):
            LoadedCode(bad, ["apply"])


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_code_that_is_dropped_is_freed():
    code = object_code(SOURCE, TARGET)
    LoadedCode(code, ["apply"])
    before = resident_bytes()
    for _ in range(100):  # They would take 17 MB.
        LoadedCode(code, ["apply"])
    assert resident_bytes() - before < 4e6


@pytest.mark.skipif(sys.platform != "linux", reason="relies on where Linux puts a mapping")
def test_code_loads_where_the_free_pages_are_gigabytes_apart():
    script = f"""
        import ctypes, mmap
        from tedsl.runtime.cpu.loader import LoadedCode

        def page():
            mapped = mmap.mmap(-1, mmap.PAGESIZE)
            return mapped, ctypes.addressof(ctypes.c_char.from_buffer(mapped))

        code = {object_code(SOURCE, TARGET)!r}
        first, (_, top), holes = LoadedCode(code, ["apply"]), page(), []
        taken = [mmap.mmap(-1, 3 << 30, prot=0)]
        while len(holes) < 8:
            mapped, address = page()
            if top - address < 2 << 30:  # It fills a gap above the first large mapping.
                taken.append(mapped)
            else:
                holes.append(mapped)
                taken.append(mmap.mmap(-1, 3 << 30, prot=0))
        for hole in holes:
            hole.close()
        second = LoadedCode(code, ["apply"])
        kind = ctypes.CFUNCTYPE(ctypes.c_double, ctypes.c_int64, ctypes.c_double)
        print(kind(second.addresses["apply"])(0, 7.5))
    """
    assert run_python(script) == "3.75"
