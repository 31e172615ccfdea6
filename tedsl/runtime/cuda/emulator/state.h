// What the emulator's core knows of the launch in progress, and how it reports a fault.
//
// One cluster runs at a time, each of its threads on a fiber. A logical clock ticks at every
// synchronisation; an access is stamped with it, and a barrier orders all that has an earlier stamp.

#include <algorithm>
#include <csetjmp>
#include <cstdarg>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <vector>

#define EXPORT extern "C" __attribute__((visibility("default")))
#define CALLER __builtin_return_address(0)

struct Triple { unsigned x, y, z; };

// These four are laid out as in core.py.
struct Counts { int64_t accesses[5], requests, sectors; };  // accesses of 1, 2, 4, 8 and 16 bytes
struct Buffer {
  const char *name;
  char *address;
  int64_t bytes, item_bytes, writable;
  uint8_t *written;  // a flag for each item, or null if all are defined
  Counts reads, writes, atomics;
};
struct SharedArray { const char *name; char *address; int64_t bytes; };
struct Launch {
  int (*entry)(const int64_t *);
  const int64_t *slots;
  Triple grid, block, cluster;
  Buffer *buffers;
  int64_t buffer_count;
  SharedArray *shared;  // in order of address
  int64_t shared_count;
  char *image;  // where the kernel's library is loaded
  int64_t image_bytes;
  // The core writes the rest.
  int64_t cluster_steps;  // basic blocks that the current cluster has run
  int64_t site, other_site;  // offsets into the image, or 0
  const char *fault;
  char message[1024];
};

extern "C" {
__attribute__((visibility("default"))) Triple threadIdx, blockIdx, blockDim, gridDim;
}

enum class State { Ready, AtWarp, AtBlock, AtCluster, Exited };
enum class Collective { Sync, Shuffle, Ballot, Matrix };

struct Fiber;
struct Warp {
  unsigned lanes, waiting;
  uint32_t synced;
  // For barriers among some lanes: lane a follows what lane b did before clocks[a][b].
  uint32_t clocks[32][32];
};
struct Block { unsigned waiting; uint32_t synced; void *site; };
// An asynchronous copy that has been issued, and not yet waited for.
struct Copy { char *to; unsigned bytes, group; void *site; char data[16]; };
struct Thread {
  Fiber *fiber;
  Warp *warp;
  Triple index;
  unsigned number, rank, lane;  // the number counts through the whole cluster
  State state;
  void *site;
  Collective collective;
  unsigned mask, source;
  uint64_t sent, received;
  unsigned arrivals, waits;  // at the cluster's barrier
  uint32_t arrived[4];  // when, for the last few
  void *remote_site;  // an access to another block that no cluster barrier has followed yet
  uint32_t operands[6];  // what it gives to a matrix instruction
  void *results[4];  // and where that puts its results
  std::vector<Copy> copies;
  unsigned groups;  // of copies, committed so far
};

static Launch *launch;
static std::vector<Thread> threads;
static std::vector<Warp> warps;
static std::vector<Block> blocks;
static std::vector<uint32_t> cluster_starts;
static Thread *current;
static uint32_t now, cluster_start;
static unsigned block_threads;

enum Outcome { FINISHED = 1, PAUSED, FAULTED };
static jmp_buf host;

static int64_t site_offset(void *site) { return site ? static_cast<char *>(site) - launch->image - 1 : 0; }

[[noreturn]] __attribute__((format(printf, 3, 4)))
static void fault(const char *kind, void *site, const char *format, ...) {
  va_list arguments;
  va_start(arguments, format);
  vsnprintf(launch->message, sizeof launch->message, format, arguments);
  va_end(arguments);
  launch->fault = kind;
  launch->site = site_offset(site);
  _longjmp(host, FAULTED);
}

static Triple unravel(uint64_t position, Triple extents) {
  return {unsigned(position % extents.x), unsigned(position / extents.x % extents.y),
          unsigned(position / extents.x / extents.y)};
}

static Triple block_index(uint64_t cluster, unsigned rank) {
  Triple grid = launch->grid, shape = launch->cluster;
  Triple outer = unravel(cluster, {grid.x / shape.x, grid.y / shape.y, grid.z / shape.z});
  Triple inner = unravel(rank, shape);
  return {outer.x * shape.x + inner.x, outer.y * shape.y + inner.y, outer.z * shape.z + inner.z};
}

// "thread 3 of block (1, 2, 0)", for the thread that had this number at that time.
struct Who {
  char text[128];
  Who(unsigned number, uint32_t time) {
    auto after = std::upper_bound(cluster_starts.begin(), cluster_starts.end(), time);
    char *end = append(text, "thread", threads[number].index, launch->block);
    append(end, " of block", block_index(after - cluster_starts.begin() - 1, threads[number].rank), launch->grid);
  }
  explicit Who(const Thread *thread = current) : Who(thread->number, now) {}

  static char *append(char *at, const char *word, Triple index, Triple extents) {
    if (extents.y == 1 && extents.z == 1) return at + sprintf(at, "%s %u", word, index.x);
    return at + sprintf(at, "%s (%u, %u, %u)", word, index.x, index.y, index.z);
  }
};

static void *zeroed(size_t count, size_t bytes) {
  void *memory = calloc(count + 1, bytes);
  if (!memory) fault("resources", nullptr, "the emulator could not allocate %zu bytes", count * bytes);
  return memory;
}
