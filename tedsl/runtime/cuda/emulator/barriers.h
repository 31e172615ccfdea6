// Where threads wait for each other: warp collectives, block barriers and cluster barriers.

static jmp_buf scheduler;
static unsigned cluster_arrivals[4];  // how many threads have arrived, for the last few barriers

static void block_until_ready(State state, void *site) {
  current->state = state;
  current->site = site;
  switch_to(current->fiber->resume, scheduler);
}

static void release(Thread *begin, Thread *end, State state) {
  for (Thread *thread = begin; thread < end; thread++)
    if (thread->state == state) thread->state = State::Ready;
}

#define EACH_LANE(lane, mask) \
  for (unsigned rest = (mask), lane; rest && (lane = __builtin_ctz(rest), true); rest &= rest - 1)

static void order_lanes(Warp &warp, unsigned mask) {
  now++;
  if (mask == warp.lanes) {
    warp.synced = now;
    return;
  }
  uint32_t known[32] = {};
  EACH_LANE(lane, mask) {
    for (int other = 0; other < 32; other++) known[other] = std::max(known[other], warp.clocks[lane][other]);
    known[lane] = now;
  }
  EACH_LANE(lane, mask) memcpy(warp.clocks[lane], known, sizeof known);
}

static bool meets(const Thread &a, const Thread &b) {
  return a.state == State::AtWarp && a.mask == b.mask && a.collective == b.collective;
}

// The last lane to arrive hands out the results. Every lane then yields, so that they go on in order.
static uint64_t meet(Collective collective, unsigned mask, uint64_t value, unsigned source, void *site) {
  Warp &warp = *current->warp;
  Thread *lanes = current - current->lane;
  if (mask & ~warp.lanes)
    fault("shuffle", site, "%s gives the mask 0x%08x, but its warp has only the lanes 0x%08x", Who().text, mask,
          warp.lanes);
  if (!(mask >> current->lane & 1))
    fault("shuffle", site, "%s gives the mask 0x%08x, which leaves out its own lane", Who().text, mask);
  if (!(mask >> source & 1))
    fault("shuffle", site, "%s reads lane %u, which is not in its mask 0x%08x", Who().text, source, mask);
  current->state = State::AtWarp;
  current->collective = collective;
  current->mask = mask;
  current->sent = value;
  current->source = source;
  warp.waiting |= 1u << current->lane;
  bool complete = (warp.waiting & mask) == mask;
  uint64_t votes = 0;
  EACH_LANE(lane, complete ? mask : 0) {
    complete &= meets(lanes[lane], *current);
    votes |= (lanes[lane].sent & 1) << lane;
  }
  if (complete) {
    EACH_LANE(lane, mask) {
      lanes[lane].received = collective == Collective::Ballot ? votes : lanes[lanes[lane].source].sent;
      lanes[lane].state = State::Ready;
    }
    warp.waiting &= ~mask;
    if (collective == Collective::Sync) order_lanes(warp, mask);
  }
  block_until_ready(current->state, site);
  return current->received;
}

EXPORT void __syncwarp(unsigned mask) {
  meet(Collective::Sync, mask & current->warp->lanes, 0, current->lane, CALLER);
}

EXPORT unsigned __ballot_sync(unsigned mask, int predicate) {
  return meet(Collective::Ballot, mask, predicate != 0, current->lane, CALLER);
}

EXPORT void tedsl_shuffle(unsigned mask, void *value, int bytes, int source, int width) {
  if (width < 1 || width > 32 || width & (width - 1))
    fault("shuffle", CALLER, "%s gives the width %d, which is not a power of two up to 32", Who().text, width);
  uint64_t bits = 0;
  memcpy(&bits, value, bytes);
  bits = meet(Collective::Shuffle, mask, bits, source, CALLER);
  memcpy(value, &bits, bytes);
}

EXPORT void __syncthreads() {
  Block &block = blocks[current->rank];
  if (block.waiting && block.site != CALLER) {
    launch->other_site = site_offset(block.site);
    fault("barrier", CALLER, "%s waits at one __syncthreads, and others of its block at another", Who().text);
  }
  block.site = CALLER;
  block.waiting++;
  block_until_ready(State::AtBlock, CALLER);
}

static void open_block_barrier(unsigned rank) {
  if (blocks[rank].waiting < block_threads) return;
  blocks[rank] = {0, ++now, nullptr};
  Thread *first = &threads[rank * block_threads];
  release(first, first + block_threads, State::AtBlock);
}

EXPORT void __cluster_barrier_arrive() {
  if (current->arrivals != current->waits)
    fault("cluster", CALLER, "%s arrives at a cluster barrier twice without waiting", Who().text);
  unsigned phase = current->arrivals++;
  current->arrived[phase % 4] = ++now;
  current->remote_site = nullptr;
  if (++cluster_arrivals[phase % 4] < threads.size()) return;
  cluster_arrivals[(phase + 2) % 4] = 0;
  release(threads.data(), threads.data() + threads.size(), State::AtCluster);
}

EXPORT void __cluster_barrier_wait() {
  if (current->arrivals == current->waits)
    fault("cluster", CALLER, "%s waits at a cluster barrier without arriving first", Who().text);
  bool complete = cluster_arrivals[current->waits % 4] == threads.size();
  block_until_ready(complete ? State::Ready : State::AtCluster, CALLER);
  current->waits++;
}

EXPORT unsigned __clusterRelativeBlockRank() { return current->rank; }
EXPORT unsigned __clusterSizeInBlocks() { return blocks.size(); }

static void check_exit() {
  if (current->remote_site)
    fault("cluster", current->remote_site, "%s uses another block's shared memory, and that block may have "
          "exited: no cluster barrier follows", Who().text);
  if (current->arrivals != current->waits)
    fault("cluster", nullptr, "%s exits without waiting at the cluster barrier where it arrived", Who().text);
}

static bool holds_up(const Thread &other, const Thread &waiter) {
  switch (waiter.state) {
    case State::AtWarp: return other.warp == waiter.warp && waiter.mask >> other.lane & 1 && !meets(other, waiter);
    case State::AtBlock: return other.rank == waiter.rank && other.state != State::AtBlock;
    case State::AtCluster: return other.arrivals < waiter.arrivals;
    default: return false;
  }
}

// Called when no thread can run. The narrowest barrier that is stuck is the likeliest cause.
static void check_all_exited() {
  static const char *const DOING[] = {"", "waits at a shuffle, vote, matrix instruction or __syncwarp",
                                      "waits at __syncthreads", "waits at a cluster barrier", "has exited"};
  const Thread &waiter = *std::min_element(threads.begin(), threads.end(),
                                           [](Thread &a, Thread &b) { return a.state < b.state; });
  if (waiter.state == State::Exited) return;
  const Thread &absent = *std::find_if(threads.begin(), threads.end(),
                                       [&](Thread &other) { return holds_up(other, waiter); });
  if (absent.state != State::Exited) launch->other_site = site_offset(absent.site);
  fault(waiter.state == State::AtWarp ? "shuffle" : "barrier", waiter.site, "%s %s for %s, which %s%s",
        Who(&waiter).text, DOING[int(waiter.state)], Who(&absent).text, DOING[int(absent.state)],
        absent.state == waiter.state ? " of another kind or mask" : "");
}
