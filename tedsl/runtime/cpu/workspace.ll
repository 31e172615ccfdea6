; `acquire` and `release` of tedsl.codegen.llvm.abi.
;
; A released block waits on a shelf for the next call, which then takes no page faults. Shelf k
; holds one block of at most 128 MiB >> k, so less than 256 MiB is ever kept. Blocks change hands by
; single atomic exchanges: there is no lock for a fork to inherit. The 64 bytes before the memory
; that is handed out hold the block's capacity.

@shelves = internal global [8 x ptr] zeroinitializer, align 64

declare i32 @posix_memalign(ptr, i64, i64)
declare i32 @madvise(ptr, i64, i32)
declare void @free(ptr)

define internal ptr @acquire(ptr %runtime, i64 %bytes) nounwind {
entry:
  %result = alloca ptr
  %absurd = icmp ugt i64 %bytes, u0x1000000000000
  br i1 %absurd, label %fail, label %search
search:
  %k = phi i64 [0, %entry], [%k.next, %further]
  %shelf = getelementptr ptr, ptr @shelves, i64 %k
  %kept = atomicrmw xchg ptr %shelf, ptr null acquire
  %bare = icmp eq ptr %kept, null
  br i1 %bare, label %further, label %measure
further:
  %k.next = add i64 %k, 1
  %last = icmp eq i64 %k.next, 8
  br i1 %last, label %allocate, label %search
measure:
  %capacity = load i64, ptr %kept
  %fits = icmp ule i64 %bytes, %capacity
  br i1 %fits, label %done, label %discard
discard:
  call void @free(ptr %kept)
  br label %allocate
allocate:
  %total = add i64 %bytes, 64
  %large = icmp uge i64 %bytes, 4194304
  %huge = and i1 %large, $has_huge_pages
  %alignment = select i1 %huge, i64 2097152, i64 64
  %status = call i32 @posix_memalign(ptr %result, i64 %alignment, i64 %total)
  %failed = icmp ne i32 %status, 0
  br i1 %failed, label %fail, label %fresh
fresh:
  %new = load ptr, ptr %result
  br i1 %huge, label %advise, label %record
advise:
  call i32 @madvise(ptr %new, i64 %total, i32 14)  ; MADV_HUGEPAGE
  br label %record
record:
  store i64 %bytes, ptr %new
  br label %done
done:
  %block = phi ptr [%kept, %measure], [%new, %record]
  %memory = getelementptr i8, ptr %block, i64 64
  ret ptr %memory
fail:
  ret ptr null
}

define internal void @release(ptr %runtime, ptr %memory) nounwind {
entry:
  %nothing = icmp eq ptr %memory, null
  br i1 %nothing, label %done, label %measure
measure:
  %block = getelementptr i8, ptr %memory, i64 -64
  %capacity = load i64, ptr %block
  br label %search
search:
  %k = phi i64 [0, %measure], [%k.next, %further]
  %limit = lshr i64 134217728, %k
  %fits = icmp ule i64 %capacity, %limit
  br i1 %fits, label %offer, label %discard
offer:
  %shelf = getelementptr ptr, ptr @shelves, i64 %k
  %attempt = cmpxchg ptr %shelf, ptr null, ptr %block release monotonic
  %shelved = extractvalue { ptr, i1 } %attempt, 1
  br i1 %shelved, label %done, label %further
further:
  %k.next = add i64 %k, 1
  %last = icmp eq i64 %k.next, 8
  br i1 %last, label %discard, label %search
discard:
  call void @free(ptr %block)
  br label %done
done:
  ret void
}
