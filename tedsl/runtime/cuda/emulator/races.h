// The race detector: for each cell of memory, its last store and two loads or atomics since.

enum class Access { Read, Write, Atomic };
static const char *const VERBS[] = {"reads", "writes", "atomically updates"};

struct Stamp {
  uint64_t time : 32, thread : 14, atomic : 1, site : 17;  // time 0 is no access; sites are in words
};
// No atomic is recorded as `write`, so there the `atomic` bit marks an asynchronous copy in flight.
struct Cell { Stamp write, shares[2]; };

static Stamp stamp_for(Access access, void *site) {
  uint64_t word = site_offset(site) / 4;
  return {now, current->number, access == Access::Atomic, word >> 17 ? 0 : word};
}

// Whether the hardware guarantees that the stamped access comes before the current thread's next.
static inline bool ordered(Stamp earlier) {
  if (earlier.time < cluster_start) return earlier.time == 0;
  if (earlier.thread == current->number) return true;
  const Thread &other = threads[earlier.thread];
  if (other.rank == current->rank && earlier.time < blocks[other.rank].synced) return true;
  const Warp *warp = current->warp;
  if (other.warp == warp && (earlier.time < warp->synced || earlier.time < warp->clocks[current->lane][other.lane]))
    return true;
  return current->waits && earlier.time < other.arrived[(current->waits - 1) % 4];
}

// How wide a barrier it takes to order two accesses: that of a warp, block, cluster or launch.
static int distance(Stamp a, Stamp b) {
  if (a.time < cluster_start || b.time < cluster_start) return 3;
  const Thread &first = threads[a.thread], &second = threads[b.thread];
  return first.rank != second.rank ? 2 : first.warp != second.warp;
}

// Two places stand for any number of sharers, if they hold the two that lie farthest apart: a
// barrier that orders both of those orders the rest too.
static inline void share(Cell &cell, Stamp stamp) {
  for (Stamp &held : cell.shares) {
    if (!held.time || (held.atomic == stamp.atomic && ordered(held))) {
      held = stamp;
      return;
    }
  }
  Stamp &first = cell.shares[0], &second = cell.shares[1];
  if (first.atomic != stamp.atomic && second.atomic != stamp.atomic) second = stamp;
  else if (first.atomic == second.atomic && distance(first, stamp) > distance(first, second)) second = stamp;
}

// Record the access, and return an earlier one that it races with, if there is one.
static inline const Stamp *race(Cell &cell, Access access, Stamp stamp) {
  if (!ordered(cell.write)) return &cell.write;
  const Stamp *farthest = nullptr;
  for (const Stamp &held : cell.shares)
    if ((access == Access::Write || held.atomic != stamp.atomic) && !ordered(held))
      if (!farthest || distance(held, stamp) > distance(*farthest, stamp)) farthest = &held;
  if (farthest) return farthest;
  if (access == Access::Write) cell = {stamp, {}};
  else share(cell, stamp);
  return nullptr;
}

[[noreturn]] static void report_race(const Cell &cell, const Stamp *earlier, Access access, Stamp stamp,
                                     const char *place, void *site) {
  static const char *const MISSING[] = {
      "no __syncwarp or __syncthreads lies between the two", "no __syncthreads lies between the two",
      "no cluster barrier lies between the two", "nothing orders those blocks within one launch"};
  const char *verb = earlier == &cell.write ? "wrote" : earlier->atomic ? "atomically updated" : "read";
  launch->other_site = earlier->site * 4;
  fault("race", site, "%s %s %s, which %s %s, and %s", Who().text, VERBS[int(access)], place,
        Who(earlier->thread, earlier->time).text, verb, MISSING[distance(*earlier, stamp)]);
}
