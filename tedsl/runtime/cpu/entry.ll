; The function that CPython calls for a kernel or a jitted function, with no Python code between.
;
; It knows nothing of signatures. Python checks a call once and writes a plan (plans.py): guards
; that recognise the same kind of call again, and what to do then. A call that passes no plan's
; guards goes to a Python function. Records mirror the classes of plans.py, word for word.

%plan = type { i64, ptr, ptr, ptr, ptr, ptr, i64, ptr, ptr, i64, ptr, i64, ptr, ptr }
  ; 0 arguments, 1 keyword names, 2 guards, 3 kernel, 4 runtime, 5 slots, 6 their number, 7 raise_fault,
  ; 8 disjoint pairs, 9 their number, 10 fresh outputs, 11 their number, 12 result, 13 finish
%guard = type { i64, ptr, i64, i64, i64, i64, ptr }  ; kind, object, slot, second slot, flags, rank, shape
%pair = type { i64, i64, i64, i64 }                  ; slot, bytes, slot, bytes
%fresh = type { ptr, i64, i64, ptr, i64, ptr }       ; dtype, slot, rank, shape, bytes, lease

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
declare ptr @PyObject_CallNoArgs(ptr)
declare ptr @PyObject_CallOneArg(ptr, ptr)
declare void @Py_IncRef(ptr)
declare void @Py_DecRef(ptr)
declare ptr @PyEval_SaveThread()
declare void @PyEval_RestoreThread(ptr)

; `self` is (list of plans, function for a miss). A plan is (bytes of its table, what it points at).
define ptr @tedsl_entry(ptr %self, ptr %args, i64 %positional, ptr %names) nounwind {
entry:
  %slots = alloca [$max_slots x i64]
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

; Test the guards, filling in the arguments' slots on the way. Runs no Python code.
define internal i1 @matches(ptr %plan, ptr %args, i64 %positional, ptr %names, ptr %slots) nounwind {
entry:
  %fields = load %plan, ptr %plan
  %count = extractvalue %plan %fields, 0
  %guards = extractvalue %plan %fields, 2
  %expected = extractvalue %plan %fields, 1
  %keywords = call i64 @count_keywords(ptr %names, ptr %expected)
  %given = add i64 %positional, %keywords
  %same = icmp eq i64 %given, %count
  br i1 %same, label %prepare, label %no
prepare:
  %constants = extractvalue %plan %fields, 5
  %words = extractvalue %plan %fields, 6
  %bytes = shl i64 %words, 3
  call void @llvm.memcpy.p0.p0.i64(ptr %slots, ptr %constants, i64 %bytes, i1 false)
  br label %test
test:
  %i = phi i64 [0, %prepare], [%i.next, %check]
  %more = icmp slt i64 %i, %count
  br i1 %more, label %check, label %overlap
check:
  %guard = getelementptr %guard, ptr %guards, i64 %i
  %value.at = getelementptr ptr, ptr %args, i64 %i
  %value = load ptr, ptr %value.at
  %passes = call i1 @admits(ptr %guard, ptr %value, ptr %slots)
  %i.next = add i64 %i, 1
  br i1 %passes, label %test, label %no
overlap:
  %pairs = extractvalue %plan %fields, 8
  %pair.count = extractvalue %plan %fields, 9
  %apart = call i1 @all_disjoint(ptr %pairs, i64 %pair.count, ptr %slots)
  ret i1 %apart
no:
  ret i1 false
}

; Return the number of keyword arguments, or a huge one if they are not the expected ones.
define internal i64 @count_keywords(ptr %names, ptr %expected) nounwind {
  %no.names = icmp eq ptr %names, null
  %none.expected = icmp eq ptr %expected, null
  %either = or i1 %no.names, %none.expected
  br i1 %either, label %absent, label %compare
absent:
  %both = and i1 %no.names, %none.expected
  %zero = select i1 %both, i64 0, i64 u0x100000000
  ret i64 %zero
compare:
  %equal = call i32 @PyObject_RichCompareBool(ptr %names, ptr %expected, i32 2)
  %same = icmp eq i32 %equal, 1
  %size = call i64 @PyTuple_Size(ptr %names)
  %count = select i1 %same, i64 %size, i64 u0x100000000
  ret i64 %count
}

define internal i1 @admits(ptr %guard, ptr %value, ptr %slots) nounwind {
entry:
  %fields = load %guard, ptr %guard
  %kind = extractvalue %guard %fields, 0
  %object = extractvalue %guard %fields, 1
  %slot = extractvalue %guard %fields, 2
  %slot.at = getelementptr i64, ptr %slots, i64 %slot
  %type.at = getelementptr %object, ptr %value, i64 0, i32 1
  %type = load ptr, ptr %type.at
  switch i64 %kind, label %identical [i64 0, label %array  i64 1, label %float  i64 2, label %equal]
array:
  %ndarray = load ptr, ptr @tedsl_numpy
  %is.array = icmp eq ptr %type, %ndarray
  br i1 %is.array, label %layout, label %no
layout:
  %array.fields = load %array, ptr %value
  %dtype = extractvalue %array %array.fields, 6
  %dtype.fields = load %dtype, ptr %dtype
  %scalar = extractvalue %dtype %dtype.fields, 1
  %order = extractvalue %dtype %dtype.fields, 4
  %right.type = icmp eq ptr %scalar, %object
  %right.order = icmp ne i8 %order, 62  ; '>'
  %flags.narrow = extractvalue %array %array.fields, 7
  %flags = zext i32 %flags.narrow to i64
  %needed = extractvalue %guard %fields, 4
  ; Bit 31 marks an array that NumPy made by broadcasting, and warns about writing to.
  %watched = or i64 %needed, u0x80000000
  %present = and i64 %flags, %watched
  %right.flags = icmp eq i64 %present, %needed
  %rank.narrow = extractvalue %array %array.fields, 2
  %rank = zext i32 %rank.narrow to i64
  %wanted.rank = extractvalue %guard %fields, 5
  %right.rank = icmp eq i64 %rank, %wanted.rank
  %right.0 = and i1 %right.type, %right.order
  %right.1 = and i1 %right.flags, %right.rank
  %right = and i1 %right.0, %right.1
  %shape = extractvalue %array %array.fields, 3
  %wanted.shape = extractvalue %guard %fields, 6
  br i1 %right, label %axis.test, label %no
axis.test:
  %axis = phi i64 [0, %layout], [%axis.next, %axis.check]
  %more = icmp slt i64 %axis, %rank
  br i1 %more, label %axis.check, label %address
axis.check:
  %extent.at = getelementptr i64, ptr %shape, i64 %axis
  %wanted.at = getelementptr i64, ptr %wanted.shape, i64 %axis
  %extent = load i64, ptr %extent.at
  %wanted = load i64, ptr %wanted.at
  %agree = icmp eq i64 %extent, %wanted
  %axis.next = add i64 %axis, 1
  br i1 %agree, label %axis.test, label %no
address:
  %data = extractvalue %array %array.fields, 1
  %second = extractvalue %guard %fields, 3
  %second.at = getelementptr i64, ptr %slots, i64 %second
  store ptr %data, ptr %slot.at
  store ptr %data, ptr %second.at
  ret i1 true
float:
  %is.float = icmp eq ptr %type, %object
  br i1 %is.float, label %number, label %no
number:
  %double = call double @PyFloat_AsDouble(ptr %value)
  store double %double, ptr %slot.at
  ret i1 true
equal:
  %wanted.type.at = getelementptr %object, ptr %object, i64 0, i32 1
  %wanted.type = load ptr, ptr %wanted.type.at
  %same.type = icmp eq ptr %type, %wanted.type
  br i1 %same.type, label %compare, label %no
compare:
  %answer = call i32 @PyObject_RichCompareBool(ptr %value, ptr %object, i32 2)
  %same.value = icmp eq i32 %answer, 1
  ret i1 %same.value
identical:
  %same = icmp eq ptr %value, %object
  ret i1 %same
no:
  ret i1 false
}

define internal i1 @all_disjoint(ptr %pairs, i64 %count, ptr %slots) nounwind {
entry:
  br label %test
test:
  %i = phi i64 [0, %entry], [%i.next, %check]
  %finished = icmp eq i64 %i, %count
  br i1 %finished, label %done, label %check
check:
  %pair.at = getelementptr %pair, ptr %pairs, i64 %i
  %pair = load %pair, ptr %pair.at
  %a.slot = extractvalue %pair %pair, 0
  %a.bytes = extractvalue %pair %pair, 1
  %b.slot = extractvalue %pair %pair, 2
  %b.bytes = extractvalue %pair %pair, 3
  %a.at = getelementptr i64, ptr %slots, i64 %a.slot
  %b.at = getelementptr i64, ptr %slots, i64 %b.slot
  %a = load i64, ptr %a.at
  %b = load i64, ptr %b.at
  %a.end = add i64 %a, %a.bytes
  %b.end = add i64 %b, %b.bytes
  %before = icmp ule i64 %a.end, %b
  %after = icmp ule i64 %b.end, %a
  %apart = or i1 %before, %after
  %i.next = add i64 %i, 1
  br i1 %apart, label %test, label %done
done:
  ret i1 %finished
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
  br label %allocate.test
allocate.test:
  %made = phi i64 [0, %entry], [%made.next, %allocate]
  %more = icmp slt i64 %made, %count
  br i1 %more, label %allocate, label %run
allocate:
  %record = getelementptr %fresh, ptr %records, i64 %made
  %output = call ptr @new_output(ptr %record, ptr %slots)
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
  %thread = call ptr @PyEval_SaveThread()
  %status.narrow = call i32 %kernel(ptr %slots, ptr %runtime, ptr %error)
  call void @PyEval_RestoreThread(ptr %thread)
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
define internal ptr @new_output(ptr %record, ptr %slots) nounwind {
entry:
  %fields = load %fresh, ptr %record
  %numpy = load [4 x ptr], ptr @tedsl_numpy
  %ndarray = extractvalue [4 x ptr] %numpy, 0
  %uint8 = extractvalue [4 x ptr] %numpy, 1
  %new = extractvalue [4 x ptr] %numpy, 2
  %set_base = extractvalue [4 x ptr] %numpy, 3
  %lease = extractvalue %fresh %fields, 5
  %small = icmp eq ptr %lease, null
  br i1 %small, label %create, label %borrow
create:
  %length = getelementptr %fresh, ptr %record, i64 0, i32 4
  call void @Py_IncRef(ptr %uint8)
  %created = call ptr %new(ptr %ndarray, ptr %uint8, i32 1, ptr %length, ptr null, ptr null, i32 0, ptr null)
  br label %have
borrow:
  %borrowed = call ptr @PyObject_CallNoArgs(ptr %lease)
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
  %rank.wide = extractvalue %fresh %fields, 2
  %rank = trunc i64 %rank.wide to i32
  %shape = extractvalue %fresh %fields, 3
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
