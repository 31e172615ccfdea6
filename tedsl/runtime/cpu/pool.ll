; The thread pool behind `parallel_for` of tedsl.codegen.llvm.abi.
;
; A job's iterations are dealt out as one contiguous range for each worker, the same on every call,
; so that a worker meets the data that it left in its cache. A worker takes shrinking chunks from
; the front of its range, and then from the others' ranges. The caller is worker 0 and can finish
; the job alone, so it never waits for a thread that is asleep or has not been given a core.
;
; The public symbols are weak, so that the exported kernels of one C program share one pool.

; A range has two cache lines to itself, since the hardware fetches lines in pairs.
%range = type { i64, i64, [14 x i64] }            ; next, end
%job = type { ptr, ptr, ptr, i64, i32 }           ; task, closure, ranges, smallest chunk, workers
%mailbox = type { i32, i32, ptr, i32, [13 x i64], [8 x i64], [8 x i64] }
                                                  ; state, sleeping, job, number, padding, mutex, condition
; The states: 0, idle; 1, a job is posted; 2, the thread is working on it.

@tedsl_runtime = weak global [4 x ptr] [ptr @parallel_for, ptr @workers, ptr @acquire, ptr @release]
@tedsl_threads = weak global i32 1
; With these set, jobs run on an OpenMP runtime: GOMP_parallel, omp_get_thread_num, omp_get_max_threads.
@tedsl_openmp = weak global [3 x ptr] zeroinitializer
; With this set, no more workers are used than it returns.
@tedsl_thread_limit = weak global ptr null

@mailboxes = internal global [$max_threads x %mailbox] zeroinitializer, align 128
@busy = internal global i32 0, align 128
@started = internal global i32 1

declare i32 @pthread_attr_init(ptr)
declare i32 @pthread_attr_setstacksize(ptr, i64)
declare i32 @pthread_attr_destroy(ptr)
declare i32 @pthread_create(ptr, ptr, ptr, ptr)
declare i32 @pthread_mutex_init(ptr, ptr)
declare i32 @pthread_mutex_lock(ptr)
declare i32 @pthread_mutex_unlock(ptr)
declare i32 @pthread_cond_init(ptr, ptr)
declare i32 @pthread_cond_wait(ptr, ptr)
declare i32 @pthread_cond_signal(ptr)
declare i32 @sched_yield()
declare i32 @clock_gettime(i32, ptr)

; The child of a fork has none of the threads.
define weak void @tedsl_after_fork() nounwind {
  store i32 1, ptr @started
  store i32 0, ptr @busy
  ret void
}

define internal i32 @workers(ptr %runtime) nounwind {
  %threads = load atomic i32, ptr @tedsl_threads monotonic, align 4
  %ask = load atomic ptr, ptr @tedsl_thread_limit monotonic, align 8
  %unlimited = icmp eq ptr %ask, null
  br i1 %unlimited, label %all, label %limited
all:
  ret i32 %threads
limited:
  %limit = call i32 %ask()
  %fewer = call i32 @llvm.umin.i32(i32 %threads, i32 %limit)
  ret i32 %fewer
}

define internal void @parallel_for(ptr %runtime, ptr %task, ptr %closure, i64 %n, i32 %most) nounwind {
entry:
  %job = alloca %job, align 64
  %empty = icmp sle i64 %n, 0
  br i1 %empty, label %done, label %count
count:
  %most.wide = sext i32 %most to i64
  %width = call i64 @llvm.smin.i64(i64 %n, i64 %most.wide)
  %workers = trunc i64 %width to i32
  %alone = icmp sle i64 %width, 1
  br i1 %alone, label %serial, label %describe
describe:
  %ranges = alloca %range, i64 %width, align 128
  %share = udiv i64 %n, %width
  %extra = urem i64 %n, %width
  %sliver = lshr i64 %share, 5
  %smallest = call i64 @llvm.umax.i64(i64 %sliver, i64 1)
  %job.0 = insertvalue %job poison, ptr %task, 0
  %job.1 = insertvalue %job %job.0, ptr %closure, 1
  %job.2 = insertvalue %job %job.1, ptr %ranges, 2
  %job.3 = insertvalue %job %job.2, i64 %smallest, 3
  %job.4 = insertvalue %job %job.3, i32 %workers, 4
  store %job %job.4, ptr %job
  br label %deal
deal:
  %i = phi i64 [0, %describe], [%i.next, %deal]
  %begin = phi i64 [0, %describe], [%end, %deal]
  %longer = icmp ult i64 %i, %extra
  %one = zext i1 %longer to i64
  %length = add i64 %share, %one
  %end = add i64 %begin, %length
  %next.at = getelementptr %range, ptr %ranges, i64 %i, i32 0
  %end.at = getelementptr %range, ptr %ranges, i64 %i, i32 1
  store i64 %begin, ptr %next.at
  store i64 %end, ptr %end.at
  %i.next = add i64 %i, 1
  %dealt = icmp eq i64 %i.next, %width
  br i1 %dealt, label %choose, label %deal
choose:
  %launch = load atomic ptr, ptr @tedsl_openmp acquire, align 8
  %own = icmp eq ptr %launch, null
  br i1 %own, label %claim, label %openmp
openmp:
  ; libgomp ends the threads that a smaller team leaves out, so always ask for the whole team.
  %ask.at = getelementptr ptr, ptr @tedsl_openmp, i64 2
  %ask = load ptr, ptr %ask.at
  %usual = call i32 %ask()
  %team = call i32 @llvm.umax.i32(i32 %usual, i32 %workers)
  call void %launch(ptr @openmp_member, ptr %job, i32 %team, i32 0)
  br label %done
claim:
  ; When another caller has the pool, the cores are in use already.
  %taken = atomicrmw xchg ptr @busy, i32 1 acquire
  %free = icmp eq i32 %taken, 0
  br i1 %free, label %pooled, label %serial
pooled:
  call void @run_on_pool(ptr %job, i32 %workers)
  store atomic i32 0, ptr @busy release, align 4
  br label %done
serial:
  call void %task(ptr %closure, i64 0, i64 %n, i32 0)
  br label %done
done:
  ret void
}

define internal void @openmp_member(ptr %job) nounwind {
  %ask.at = getelementptr ptr, ptr @tedsl_openmp, i64 1
  %ask = load ptr, ptr %ask.at
  %number = call i32 %ask()
  %workers.at = getelementptr %job, ptr %job, i64 0, i32 4
  %workers = load i32, ptr %workers.at
  %needed = icmp ult i32 %number, %workers
  br i1 %needed, label %help, label %done
help:
  call void @work(ptr %job, i32 %number)
  br label %done
done:
  ret void
}

; Run chunks, from this worker's range first, until no range has any left.
define internal void @work(ptr %job, i32 %number) nounwind {
entry:
  %fields = load %job, ptr %job
  %task = extractvalue %job %fields, 0
  %closure = extractvalue %job %fields, 1
  %ranges = extractvalue %job %fields, 2
  %smallest = extractvalue %job %fields, 3
  %workers = extractvalue %job %fields, 4
  br label %visit
visit:
  %owner = phi i32 [%number, %entry], [%following, %move]
  %next.at = getelementptr %range, ptr %ranges, i32 %owner, i32 0
  %end.at = getelementptr %range, ptr %ranges, i32 %owner, i32 1
  %end = load i64, ptr %end.at
  br label %look
look:
  %begin = load atomic i64, ptr %next.at monotonic, align 8
  %left = sub i64 %end, %begin
  %drained = icmp eq i64 %left, 0
  br i1 %drained, label %move, label %take
take:
  %quarter = lshr i64 %left, 2
  %wanted = call i64 @llvm.umax.i64(i64 %quarter, i64 %smallest)
  %length = call i64 @llvm.umin.i64(i64 %wanted, i64 %left)
  %stop = add i64 %begin, %length
  %attempt = cmpxchg ptr %next.at, i64 %begin, i64 %stop monotonic monotonic
  %won = extractvalue { i64, i1 } %attempt, 1
  br i1 %won, label %run, label %look
run:
  call void %task(ptr %closure, i64 %begin, i64 %stop, i32 %number)
  br label %look
move:
  %after = add i32 %owner, 1
  %wraps = icmp eq i32 %after, %workers
  %following = select i1 %wraps, i32 0, i32 %after
  %around = icmp eq i32 %following, %number
  br i1 %around, label %done, label %visit
done:
  ret void
}

define internal void @run_on_pool(ptr %job, i32 %workers) nounwind {
entry:
  %present = call i32 @start_threads(i32 %workers)
  br label %post.test
post.test:
  %i = phi i32 [1, %entry], [%i.next, %post]
  %more = icmp ult i32 %i, %present
  br i1 %more, label %post, label %join
post:
  %box = getelementptr %mailbox, ptr @mailboxes, i32 %i
  call void @post(ptr %box, ptr %job)
  %i.next = add i32 %i, 1
  br label %post.test
join:
  call void @work(ptr %job, i32 0)
  br label %collect.test
collect.test:
  %j = phi i32 [1, %join], [%j.next, %collect]
  %remain = icmp ult i32 %j, %present
  br i1 %remain, label %collect, label %done
collect:
  %other = getelementptr %mailbox, ptr @mailboxes, i32 %j
  call void @collect(ptr %other)
  %j.next = add i32 %j, 1
  br label %collect.test
done:
  ret void
}

; Either this sees `sleeping`, or @sleep sees the posted state: both store first and load second.
define internal void @post(ptr %box, ptr %job) nounwind {
  %job.at = getelementptr %mailbox, ptr %box, i64 0, i32 2
  store ptr %job, ptr %job.at
  store atomic i32 1, ptr %box seq_cst, align 4
  %sleeping.at = getelementptr %mailbox, ptr %box, i64 0, i32 1
  %sleeping = load atomic i32, ptr %sleeping.at seq_cst, align 4
  %awake = icmp eq i32 %sleeping, 0
  br i1 %awake, label %done, label %wake
wake:
  %mutex = getelementptr %mailbox, ptr %box, i64 0, i32 5
  %condition = getelementptr %mailbox, ptr %box, i64 0, i32 6
  call i32 @pthread_mutex_lock(ptr %mutex)
  store atomic i32 0, ptr %sleeping.at monotonic, align 4
  call i32 @pthread_mutex_unlock(ptr %mutex)
  call i32 @pthread_cond_signal(ptr %condition)
  br label %done
done:
  ret void
}

; Take the job back if the thread has not begun it; otherwise wait until it has finished.
define internal void @collect(ptr %box) nounwind {
entry:
  br label %look
look:
  %state = load atomic i32, ptr %box acquire, align 4
  switch i32 %state, label %done [i32 1, label %retract  i32 2, label %wait]
retract:
  %attempt = cmpxchg ptr %box, i32 1, i32 0 acquire acquire
  br label %look
wait:
  %finished = call i1 @spin_until(ptr %box, i32 0)
  br label %look
done:
  ret void
}

define internal ptr @thread_main(ptr %box) nounwind {
entry:
  %job.at = getelementptr %mailbox, ptr %box, i64 0, i32 2
  %number.at = getelementptr %mailbox, ptr %box, i64 0, i32 3
  %number = load i32, ptr %number.at
  br label %wait
wait:
  %posted = call i1 @spin_until(ptr %box, i32 1)
  br i1 %posted, label %accept, label %rest
rest:
  call void @sleep(ptr %box)
  br label %wait
accept:
  %attempt = cmpxchg ptr %box, i32 1, i32 2 acquire monotonic
  %won = extractvalue { i32, i1 } %attempt, 1
  br i1 %won, label %run, label %wait
run:
  %job = load ptr, ptr %job.at
  call void @work(ptr %job, i32 %number)
  store atomic i32 0, ptr %box release, align 4
  br label %wait
}

define internal void @sleep(ptr %box) nounwind {
entry:
  %sleeping.at = getelementptr %mailbox, ptr %box, i64 0, i32 1
  %mutex = getelementptr %mailbox, ptr %box, i64 0, i32 5
  %condition = getelementptr %mailbox, ptr %box, i64 0, i32 6
  call i32 @pthread_mutex_lock(ptr %mutex)
  store atomic i32 1, ptr %sleeping.at seq_cst, align 4
  %state = load atomic i32, ptr %box seq_cst, align 4
  %posted = icmp eq i32 %state, 1
  br i1 %posted, label %done, label %wait
wait:
  call i32 @pthread_cond_wait(ptr %condition, ptr %mutex)
  %sleeping = load atomic i32, ptr %sleeping.at monotonic, align 4
  %woken = icmp eq i32 %sleeping, 0
  br i1 %woken, label %done, label %wait
done:
  store atomic i32 0, ptr %sleeping.at monotonic, align 4
  call i32 @pthread_mutex_unlock(ptr %mutex)
  ret void
}

; Wait up to 250 microseconds for a state. After the first 20, offer the core to other threads.
define internal i1 @spin_until(ptr %box, i32 %wanted) nounwind {
entry:
  %start = call i64 @nanoseconds()
  br label %look
look:
  %turn = phi i32 [1, %entry], [%turn.next, %pause], [1, %clock], [1, %yield]
  %state = load atomic i32, ptr %box acquire, align 4
  %reached = icmp eq i32 %state, %wanted
  br i1 %reached, label %done, label %pause
pause:
  $pause
  %turn.next = add i32 %turn, 1
  %due = icmp eq i32 %turn, 128
  br i1 %due, label %clock, label %look
clock:
  %now = call i64 @nanoseconds()
  %waited = sub i64 %now, %start
  %brief = icmp ult i64 %waited, 20000
  br i1 %brief, label %look, label %yield
yield:
  call i32 @sched_yield()
  %patient = icmp ult i64 %waited, 250000
  br i1 %patient, label %look, label %done
done:
  ret i1 %reached
}

; Clock 0 is the real-time clock on every system. If it is set back, a spin only ends early.
define internal i64 @nanoseconds() nounwind {
  %time = alloca [2 x i64]
  call i32 @clock_gettime(i32 0, ptr %time)
  %parts = load [2 x i64], ptr %time
  %seconds = extractvalue [2 x i64] %parts, 0
  %fraction = extractvalue [2 x i64] %parts, 1
  %whole = mul i64 %seconds, 1000000000
  %total = add i64 %whole, %fraction
  ret i64 %total
}

; Return how many workers there are, the caller included: fewer than wanted if the system refuses.
define internal i32 @start_threads(i32 %wanted) nounwind {
entry:
  %attributes = alloca [16 x i64]
  %thread = alloca i64
  br label %test
test:
  %number = load i32, ptr @started
  %enough = icmp uge i32 %number, %wanted
  br i1 %enough, label %done, label %start
start:
  %box = getelementptr %mailbox, ptr @mailboxes, i32 %number
  store i64 0, ptr %box
  %number.at = getelementptr %mailbox, ptr %box, i64 0, i32 3
  %mutex = getelementptr %mailbox, ptr %box, i64 0, i32 5
  %condition = getelementptr %mailbox, ptr %box, i64 0, i32 6
  store i32 %number, ptr %number.at
  call i32 @pthread_mutex_init(ptr %mutex, ptr null)
  call i32 @pthread_cond_init(ptr %condition, ptr null)
  call i32 @pthread_attr_init(ptr %attributes)
  call i32 @pthread_attr_setstacksize(ptr %attributes, i64 8388608)
  %status = call i32 @pthread_create(ptr %thread, ptr %attributes, ptr @thread_main, ptr %box)
  call i32 @pthread_attr_destroy(ptr %attributes)
  %created = icmp eq i32 %status, 0
  br i1 %created, label %count, label %done
count:
  %more = add i32 %number, 1
  store i32 %more, ptr @started
  br label %test
done:
  %present = call i32 @llvm.umin.i32(i32 %number, i32 %wanted)
  ret i32 %present
}
