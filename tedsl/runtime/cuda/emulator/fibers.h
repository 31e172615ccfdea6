// Fibers. ucontext only starts each one: it makes a system call at every switch, and _longjmp does not.

#include <sys/mman.h>
#include <ucontext.h>

// A GPU thread has at most 512 KiB of local memory. The odd part keeps stacks off the same cache sets.
constexpr size_t STACK_BYTES = 640 * 1024, STAGGER_BYTES = 320;

struct Fiber {
  jmp_buf start, resume;
  char *stack;
};

static void (*fiber_body)();
static Fiber *newborn;
static jmp_buf creator;

static void fiber_main() {
  if (!_setjmp(newborn->start)) _longjmp(creator, 1);
  fiber_body();
}

// Jumping to the fiber's `start` runs `fiber_body` afresh, whatever it was doing before. Null if
// there is no memory.
static Fiber *create_fiber(size_t number) {
  void *stack = mmap(nullptr, STACK_BYTES, PROT_READ | PROT_WRITE,
                     MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE | MAP_STACK, -1, 0);
  if (stack == MAP_FAILED) return nullptr;
  madvise(stack, STACK_BYTES, MADV_NOHUGEPAGE);
  newborn = new Fiber;
  newborn->stack = static_cast<char *>(stack);
  ucontext_t context;
  getcontext(&context);
  context.uc_stack.ss_sp = stack;
  context.uc_stack.ss_size = STACK_BYTES - number % 64 * STAGGER_BYTES;
  context.uc_link = nullptr;
  makecontext(&context, fiber_main, 0);
  if (!_setjmp(creator)) setcontext(&context);
  return newborn;
}

__attribute__((noinline)) static void switch_to(jmp_buf from, jmp_buf to) {
  if (!_setjmp(from)) _longjmp(to, 1);
}
