// The emulator's core: runs one launch, cluster by cluster, and checks all that it does.

// Fortified longjmp refuses to change stacks.
#undef _FORTIFY_SOURCE

#include "state.h"
#include "fibers.h"
#include "races.h"
#include "traffic.h"
#include "memory.h"
#include "barriers.h"
#include "matrices.h"
#include "copies.h"

#include <cmath>
#include <csignal>

// The core returns to its caller this often, so that it can be interrupted or given up on.
constexpr int64_t STEPS_PER_PAUSE = 1 << 22;

static std::vector<Fiber *> fibers;  // the first runs the scheduler
static jmp_buf paused;
static int64_t steps_left, steps_at_cluster_start;

// A local variable that is read before it is written should be NaN or -1, not a plausible leftover.
__attribute__((noinline)) static void poison_stack() {
  char frame[4096];
  memset(frame, 0xff, sizeof frame);
  asm volatile("" : : "r"(frame) : "memory");
}

static void run_thread() {
  poison_stack();
  launch->entry(launch->slots);
  check_exit();
  current->state = State::Exited;
  _longjmp(scheduler, 1);
}

// Run the lanes in turn until none is ready, and return whether any was.
static bool run_warp(Thread *begin, Thread *end) {
  for (bool ran = false;; ran = true) {
    bool ready = false;
    for (Thread *thread = begin; thread < end; thread++) {
      if (thread->state != State::Ready) continue;
      ready = true;
      current = thread;
      threadIdx = thread->index;
      switch_to(scheduler, thread->site ? thread->fiber->resume : thread->fiber->start);
    }
    if (!ready) return ran;
    close_requests();
  }
}

static bool run_block(uint64_t cluster, unsigned rank) {
  make_live(rank);
  blockIdx = block_index(cluster, rank);
  Thread *first = &threads[rank * block_threads];
  for (bool ran = false;; ran = true) {
    bool ready = false;
    for (unsigned lane0 = 0; lane0 < block_threads; lane0 += 32)
      ready |= run_warp(first + lane0, first + std::min(lane0 + 32, block_threads));
    if (!ready) return ran;
    open_block_barrier(rank);
  }
}

static void run_cluster(uint64_t cluster) {
  cluster_starts.push_back(cluster_start = ++now);
  launch->cluster_steps = 0;
  steps_at_cluster_start = steps_left;
  memset(cluster_arrivals, 0, sizeof cluster_arrivals);
  for (Thread &thread : threads) {
    thread.state = State::Ready;
    thread.site = nullptr;
    thread.arrivals = thread.waits = thread.groups = 0;
    thread.copies.clear();
  }
  for (bool ran = true; ran;) {
    ran = false;
    for (unsigned rank = 0; rank < blocks.size(); rank++) ran |= run_block(cluster, rank);
  }
  check_all_exited();
}

static uint64_t volume(Triple extents) { return uint64_t(extents.x) * extents.y * extents.z; }

static void create_threads() {
  block_threads = volume(launch->block);
  unsigned block_warps = (block_threads + 31) / 32;
  blocks.assign(volume(launch->cluster), {});
  warps.assign(blocks.size() * block_warps, {});
  threads.assign(blocks.size() * block_threads, {});
  for (unsigned number = 0; number < threads.size(); number++) {
    Thread &thread = threads[number];
    unsigned position = number % block_threads;
    thread.fiber = fibers[1 + number];
    thread.number = number;
    thread.rank = number / block_threads;
    thread.lane = position % 32;
    thread.index = unravel(position, launch->block);
    thread.warp = &warps[thread.rank * block_warps + position / 32];
    thread.warp->lanes |= 1u << thread.lane;
  }
}

static void run_launch() {
  fiber_body = run_thread;
  create_threads();
  begin_memory();
  begin_traffic();
  cluster_starts.clear();
  now = 0;
  steps_left = STEPS_PER_PAUSE;
  gridDim = launch->grid;
  blockDim = launch->block;
  for (uint64_t cluster = 0; cluster < volume(launch->grid) / blocks.size(); cluster++) run_cluster(cluster);
  _longjmp(host, FINISHED);
}

// Called at every basic block of the kernel.
EXPORT void __sanitizer_cov_trace_pc() {
  if (!current || --steps_left) return;
  launch->cluster_steps += steps_at_cluster_start;
  launch->site = site_offset(CALLER);
  steps_left = steps_at_cluster_start = STEPS_PER_PAUSE;
  if (!_setjmp(paused)) _longjmp(host, PAUSED);
}

static void on_arithmetic_trap(int) {
  fault("division", nullptr, "%s divides an integer by zero, or the most negative integer by -1", Who().text);
}

static int enter(jmp_buf target) {
  struct sigaction trap = {}, before;
  trap.sa_handler = on_arithmetic_trap;
  trap.sa_flags = SA_NODEFER;
  sigaction(SIGFPE, &trap, &before);
  int outcome = _setjmp(host);
  if (!outcome) _longjmp(target, 1);
  sigaction(SIGFPE, &before, nullptr);
  return outcome;
}

// Each returns an Outcome. Whatever that is, tedsl_finish must follow in the end.
EXPORT int tedsl_start(Launch *request) {
  launch = request;
  while (fibers.size() < 1 + volume(launch->block) * volume(launch->cluster)) {
    Fiber *fiber = create_fiber(fibers.size());
    if (!fiber) {
      launch->fault = "resources";
      strcpy(launch->message, "the emulator could not allocate a stack for each thread");
      return FAULTED;
    }
    fibers.push_back(fiber);
  }
  fiber_body = run_launch;
  return enter(fibers[0]->start);
}

EXPORT int tedsl_resume() { return enter(paused); }

EXPORT void tedsl_finish() {
  end_memory();
  current = nullptr;
}

// Device functions that the host's C library lacks.

EXPORT int __popc(unsigned bits) { return __builtin_popcount(bits); }
EXPORT int __ffs(int bits) { return __builtin_ffs(bits); }
EXPORT int __clz(int bits) { return bits ? __builtin_clz(bits) : 32; }

EXPORT unsigned __byte_perm(unsigned low, unsigned high, unsigned selector) {
  uint64_t bytes = uint64_t(high) << 32 | low;
  unsigned result = 0;
  for (int k = 0; k < 4; k++) result |= (bytes >> (selector >> 4 * k & 7) * 8 & 0xff) << 8 * k;
  return result;
}

EXPORT float __nv_half2float(unsigned short half) {
  int exponent = half >> 10 & 31, fraction = half & 1023;
  float magnitude = exponent == 31 ? (fraction ? NAN : INFINITY)
                    : exponent     ? ldexpf(1024 + fraction, exponent - 25)
                                   : ldexpf(fraction, -24);
  return half >> 15 ? -magnitude : magnitude;
}

EXPORT unsigned short __nv_float2half_rn(float value) {
  if (std::isnan(value)) return 0x7fff;
  int sign = std::signbit(value) << 15;
  float magnitude = fabsf(value);
  if (magnitude >= 65520) return sign | 0x7c00;
  int exponent = std::max(ilogbf(magnitude), -14);
  // The leading 1 of the significand, and a carry out of it, add to the exponent field.
  return sign | (((exponent + 14) << 10) + int(nearbyintf(ldexpf(magnitude, 10 - exponent))));
}
