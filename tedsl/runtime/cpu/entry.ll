; The function that CPython calls for a kernel or a jitted function, with no Python code between.
;
; It knows nothing of signatures. Python checks a call once and writes a plan (plans.py): guards
; that recognise the same kind of call again, and what to do then. A call that passes no plan's
; guards goes to a Python function. Records mirror the classes of plans.py, word for word. In a
; shape, a negative extent ~k stands for the value of slot k, which is -1 until an array gives it.

%plan = type { i64, ptr, ptr, ptr, ptr, ptr, i64, ptr, ptr, i64, ptr, i64, ptr, ptr, ptr, i64 }
  ; 0 arguments, 1 keyword names, 2 guards, 3 kernel, 4 runtime, 5 slots, 6 their number, 7 raise_fault,
  ; 8 pairs of disjoint slots, 9 their number, 10 fresh outputs, 11 their number, 12 result, 13 finish,
  ; 14 lease, 15 whether to keep the GIL
%guard = type { i64, ptr, i64, i64, i64, i64, ptr, i64 }
  ; kind, object, slot, second slot, flags, rank, shape, element bytes
%fresh = type { ptr, i64, i64, ptr, i64 }  ; dtype, slot, rank, shape, element bytes

; The public layouts of CPython's and NumPy's objects.
%object = type { [$type_offset x i8], ptr }
%array = type { %object, ptr, i32, ptr, ptr, ptr, ptr, i32 }  ; data, rank, shape, strides, base, dtype, flags
%dtype = type { %object, ptr, i8, i8, i8 }                    ; scalar type, kind, letter, byte order

; ndarray, the dtype uint8, PyArray_NewFromDescr and PyArray_SetBaseObject.
@tedsl_numpy = global [4 x ptr] zeroinitializer

declare ptr @PyTuple_GetItem(ptr, i64)
declare i32 @PyTuple_SetItem(ptr, i64, ptr)
declare ptr @PyTuple_New(i64)
declare i64 @PyList_Size(ptr)
declare ptr @PyList_GetItem(ptr, i64)
declare ptr @PyBytes_AsString(ptr)
declare ptr @PyBytes_FromStringAndSize(ptr, i64)
declare double @PyFloat_AsDouble(ptr)
declare i64 @PyTuple_Size(ptr)
declare i32 @PyObject_RichCompareBool(ptr, ptr, i32)
declare ptr @PyObject_Vectorcall(ptr, ptr, i64, ptr)
declare ptr @PyLong_FromSize_t(i64)
declare ptr @PyObject_CallOneArg(ptr, ptr)
declare void @Py_IncRef(ptr)
declare void @Py_DecRef(ptr)
declare ptr @PyEval_SaveThread()
declare void @PyEval_RestoreThread(ptr)

; `self` is (list of plans, function for a miss). A plan is (bytes of its table, what it points at).
define ptr @tedsl_entry(ptr %self, ptr %args, i64 %positional, ptr %names) nounwind {
entry:
  %slots = alloca [2 x [$max_slots x i64]]  ; the kernel's slots, then where each array ends
  %plans = call ptr @PyTuple_GetItem(ptr %self, i64 0)
  %count = call i64 @PyList_Size(ptr %plans)
  br label %test
test:
  %i = phi i64 [0, %entry], [%i.next, %try]
  %more = icmp slt i64 %i, %count
  br i1 %more, label %try, label %miss
try:
  %holder = call ptr @PyList_GetItem(ptr %plans, i64 %i)
  %table = call ptr @PyTuple_GetItem(ptr %holder, i64 0)
  %plan = call ptr @PyBytes_AsString(ptr %table)
  %fits = call i1 @matches(ptr %plan, ptr %args, i64 %positional, ptr %names, ptr %slots)
  %i.next = add i64 %i, 1
  br i1 %fits, label %hit, label %test
hit:
  ; Another thread may drop the plan from the list while the kernel runs.
  call void @Py_IncRef(ptr %holder)
  %result = call ptr @follow(ptr %plan, ptr %args, ptr %slots)
  call void @Py_DecRef(ptr %holder)
  ret ptr %result
miss:
  %fallback = call ptr @PyTuple_GetItem(ptr %self, i64 1)
  %answer = call ptr @PyObject_Vectorcall(ptr %fallback, ptr %args, i64 %positional, ptr %names)
  ret ptr %answer
}

; Allocate the outputs, run the kernel, and return the result, or null with an exception set.
define internal ptr @follow(ptr %plan, ptr %args, ptr %slots) nounwind {
entry:
  %outputs = alloca [$max_slots x ptr]
  %report = alloca [$report_words x i64]  ; the kernel's status, then its error slot
  %cursor = alloca ptr
  %fields = load %plan, ptr %plan
  %records = extractvalue %plan %fields, 10
  %count = extractvalue %plan %fields, 11
  %lease = extractvalue %plan %fields, 14
  br label %allocate.test
allocate.test:
  %made = phi i64 [0, %entry], [%made.next, %allocate]
  %more = icmp slt i64 %made, %count
  br i1 %more, label %allocate, label %run
allocate:
  %record = getelementptr %fresh, ptr %records, i64 %made
  %output = call ptr @new_output(ptr %record, ptr %slots, ptr %lease)
  %output.at = getelementptr ptr, ptr %outputs, i64 %made
  store ptr %output, ptr %output.at
  %made.next = add i64 %made, 1
  %refused = icmp eq ptr %output, null
  br i1 %refused, label %clean, label %allocate.test
run:
  store [$report_words x i64] zeroinitializer, ptr %report
  %error = getelementptr i64, ptr %report, i64 1
  %kernel = extractvalue %plan %fields, 3
  %runtime = extractvalue %plan %fields, 4
  %brief = extractvalue %plan %fields, 15
  %status.narrow = call i32 @run_kernel(ptr %kernel, ptr %slots, ptr %runtime, ptr %error, i64 %brief)
  %status = zext i32 %status.narrow to i64
  %site = load i64, ptr %error
  %trouble = or i64 %status, %site
  %fine = icmp eq i64 %trouble, 0
  br i1 %fine, label %answer, label %fault
fault:
  store i64 %status, ptr %report
  %report.bytes = mul i64 $report_words, 8
  %message = call ptr @PyBytes_FromStringAndSize(ptr %report, i64 %report.bytes)
  %raise = extractvalue %plan %fields, 7
  %raised = call ptr @apply(ptr %raise, ptr %message)
  br label %clean
answer:
  %recipe = extractvalue %plan %fields, 12
  store ptr %recipe, ptr %cursor
  %built = call ptr @assemble(ptr %cursor, ptr %args, ptr %outputs)
  %finish = extractvalue %plan %fields, 13
  %plain = icmp eq ptr %finish, null
  br i1 %plain, label %clean, label %convert
convert:
  %converted = call ptr @apply(ptr %finish, ptr %built)
  br label %clean
clean:
  %result = phi ptr [null, %allocate], [%raised, %fault], [%built, %answer], [%converted, %convert]
  br label %drop.test
drop.test:
  %i = phi i64 [0, %clean], [%i.next, %drop]
  %held = icmp slt i64 %i, %made
  br i1 %held, label %drop, label %done
drop:
  %own.at = getelementptr ptr, ptr %outputs, i64 %i
  %own = load ptr, ptr %own.at
  call void @Py_DecRef(ptr %own)
  %i.next = add i64 %i, 1
  br label %drop.test
done:
  ret ptr %result
}

define internal i32 @run_kernel(ptr %kernel, ptr %slots, ptr %runtime, ptr %error, i64 %brief) nounwind {
  %long = icmp eq i64 %brief, 0
  br i1 %long, label %release, label %keep
keep:
  %status = call i32 %kernel(ptr %slots, ptr %runtime, ptr %error)
  ret i32 %status
release:
  %thread = call ptr @PyEval_SaveThread()
  %later = call i32 %kernel(ptr %slots, ptr %runtime, ptr %error)
  call void @PyEval_RestoreThread(ptr %thread)
  ret i32 %later
}

; Call `function` on `value`, and give up the reference to `value`. Null passes through.
define internal ptr @apply(ptr %function, ptr %value) nounwind {
  %failed = icmp eq ptr %value, null
  br i1 %failed, label %fail, label %call
call:
  %result = call ptr @PyObject_CallOneArg(ptr %function, ptr %value)
  call void @Py_DecRef(ptr %value)
  ret ptr %result
fail:
  ret ptr null
}

; An output is a 64-byte aligned view of a byte array: a new one, or one from the lease function.
define internal ptr @new_output(ptr %record, ptr %slots, ptr %lease) nounwind {
entry:
  %shape = alloca [$max_rank x i64]
  %length = alloca i64
  %fields = load %fresh, ptr %record
  %numpy = load [4 x ptr], ptr @tedsl_numpy
  %ndarray = extractvalue [4 x ptr] %numpy, 0
  %uint8 = extractvalue [4 x ptr] %numpy, 1
  %new = extractvalue [4 x ptr] %numpy, 2
  %set_base = extractvalue [4 x ptr] %numpy, 3
  %rank.wide = extractvalue %fresh %fields, 2
  %extents = extractvalue %fresh %fields, 3
  %element = extractvalue %fresh %fields, 4
  br label %axis.test
axis.test:
  %axis = phi i64 [0, %entry], [%axis.next, %axis.fill]
  %bytes = phi i64 [%element, %entry], [%bytes.next, %axis.fill]
  %more = icmp slt i64 %axis, %rank.wide
  br i1 %more, label %axis.fill, label %choose
axis.fill:
  %word.at = getelementptr i64, ptr %extents, i64 %axis
  %word = load i64, ptr %word.at
  %varies = icmp slt i64 %word, 0
  %variable = xor i64 %word, -1
  %variable.at = getelementptr i64, ptr %slots, i64 %variable
  %source = select i1 %varies, ptr %variable.at, ptr %word.at
  %extent = load i64, ptr %source
  %extent.at = getelementptr i64, ptr %shape, i64 %axis
  store i64 %extent, ptr %extent.at
  %bytes.next = call i64 @llvm.umul.fix.sat.i64(i64 %bytes, i64 %extent, i32 0)
  %axis.next = add i64 %axis, 1
  br label %axis.test
choose:
  %small = icmp ult i64 %bytes, $large_bytes
  br i1 %small, label %create, label %borrow
create:
  %padded = add i64 %bytes, 64
  store i64 %padded, ptr %length
  call void @Py_IncRef(ptr %uint8)
  %created = call ptr %new(ptr %ndarray, ptr %uint8, i32 1, ptr %length, ptr null, ptr null, i32 0, ptr null)
  br label %have
borrow:
  %size = call ptr @PyLong_FromSize_t(i64 %bytes)
  %borrowed = call ptr @apply(ptr %lease, ptr %size)
  br label %have
have:
  %block = phi ptr [%created, %create], [%borrowed, %borrow]
  %no.block = icmp eq ptr %block, null
  br i1 %no.block, label %fail, label %view
view:
  %start.at = getelementptr %array, ptr %block, i64 0, i32 1
  %start = load ptr, ptr %start.at
  %past = getelementptr i8, ptr %start, i64 63
  %data = call ptr @llvm.ptrmask.p0.i64(ptr %past, i64 -64)
  %slot = extractvalue %fresh %fields, 1
  %slot.at = getelementptr i64, ptr %slots, i64 %slot
  store ptr %data, ptr %slot.at
  %dtype = extractvalue %fresh %fields, 0
  %rank = trunc i64 %rank.wide to i32
  call void @Py_IncRef(ptr %dtype)
  ; 1281 is NPY_ARRAY_CARRAY: contiguous, aligned and writeable.
  %array = call ptr %new(ptr %ndarray, ptr %dtype, i32 %rank, ptr %shape, ptr null, ptr %data, i32 1281, ptr null)
  %no.array = icmp eq ptr %array, null
  br i1 %no.array, label %abandon, label %attach
attach:
  call i32 %set_base(ptr %array, ptr %block)
  ret ptr %array
abandon:
  call void @Py_DecRef(ptr %block)
  br label %fail
fail:
  ret ptr null
}

; Build the result from pairs of words: (0, k) is argument k, (1, k) is fresh output k, and (2, n)
; is a tuple of the n results that follow.
define internal ptr @assemble(ptr %cursor, ptr %args, ptr %outputs) nounwind {
entry:
  %step = load ptr, ptr %cursor
  %words = load [2 x i64], ptr %step
  %kind = extractvalue [2 x i64] %words, 0
  %number = extractvalue [2 x i64] %words, 1
  %following = getelementptr i64, ptr %step, i64 2
  store ptr %following, ptr %cursor
  %is.tuple = icmp eq i64 %kind, 2
  br i1 %is.tuple, label %group, label %leaf
leaf:
  %is.argument = icmp eq i64 %kind, 0
  %values = select i1 %is.argument, ptr %args, ptr %outputs
  %value.at = getelementptr ptr, ptr %values, i64 %number
  %value = load ptr, ptr %value.at
  call void @Py_IncRef(ptr %value)
  ret ptr %value
group:
  %tuple = call ptr @PyTuple_New(i64 %number)
  %no.tuple = icmp eq ptr %tuple, null
  br i1 %no.tuple, label %done, label %test
test:
  %i = phi i64 [0, %group], [%i.next, %put]
  %more = icmp slt i64 %i, %number
  br i1 %more, label %member, label %done
member:
  %item = call ptr @assemble(ptr %cursor, ptr %args, ptr %outputs)
  %no.item = icmp eq ptr %item, null
  br i1 %no.item, label %abandon, label %put
put:
  call i32 @PyTuple_SetItem(ptr %tuple, i64 %i, ptr %item)
  %i.next = add i64 %i, 1
  br label %test
abandon:
  call void @Py_DecRef(ptr %tuple)
  ret ptr null
done:
  ret ptr %tuple
}
