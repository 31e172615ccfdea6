// Every load and store of a kernel comes here first. It is compiled with -fsanitize=thread,bounds,
// and these are the hooks that such code calls.

// Shared arrays are the kernel's thread-local variables, so there is one copy. It belongs to the
// block that is running; the cluster's other blocks keep theirs in `parked`, a span for each rank.
constexpr size_t SHARED_GAP = 4096;
static char *shared_begin, *parked;
static size_t shared_span;
static unsigned live_rank;

struct Shadow {
  Cell *cells;
  int shift;  // a cell covers 1 << shift bytes
};
static std::vector<Shadow> global_shadows, shared_shadows;

static void end_memory() {
  for (Shadow &shadow : global_shadows) free(shadow.cells);
  for (Shadow &shadow : shared_shadows) free(shadow.cells);
  global_shadows.clear();
  shared_shadows.clear();
  free(parked);
  parked = nullptr;
}

static void begin_memory() {
  for (int64_t k = 0; k < launch->buffer_count; k++)
    global_shadows.push_back({nullptr, __builtin_ctz(launch->buffers[k].item_bytes)});
  shared_shadows.assign(launch->shared_count * blocks.size(), {nullptr, 2});
  shared_begin = nullptr;
  shared_span = live_rank = 0;
  if (!launch->shared_count) return;
  const SharedArray &last = launch->shared[launch->shared_count - 1];
  shared_begin = launch->shared[0].address - SHARED_GAP;
  shared_span = (last.address + last.bytes - shared_begin + 2 * SHARED_GAP) / SHARED_GAP * SHARED_GAP;
  if (blocks.size() > 1) parked = static_cast<char *>(zeroed(blocks.size(), shared_span));
}

static char *parked_address(const char *live, unsigned rank) {
  return parked + rank * shared_span + (live - shared_begin);
}

static void make_live(unsigned rank) {
  for (int64_t k = 0; rank != live_rank && k < launch->shared_count; k++) {
    const SharedArray &array = launch->shared[k];
    memcpy(parked_address(array.address, live_rank), array.address, array.bytes);
    memcpy(array.address, parked_address(array.address, rank), array.bytes);
  }
  live_rank = rank;
}

static inline bool within(const char *address, const char *begin, size_t bytes) {
  return uintptr_t(address) - uintptr_t(begin) < bytes;
}

// "logits[17]" or "byte 68 of the shared array tile".
struct Place {
  char text[320];
  Place(const Buffer &buffer, const char *address) {
    int64_t offset = address - buffer.address;
    int64_t item = (offset - (offset < 0 ? buffer.item_bytes - 1 : 0)) / buffer.item_bytes;
    snprintf(text, sizeof text, "%s[%ld]", buffer.name, item);
  }
  Place(const SharedArray &array, const char *address) {
    snprintf(text, sizeof text, "byte %ld of the shared array %s", address - array.address, array.name);
  }
};

template <class Region> static Region *nearest(Region *regions, int64_t count, const char *address) {
  auto gap = [=](const Region &region) {
    return address < region.address ? region.address - address : address - region.address - region.bytes;
  };
  return std::min_element(regions, regions + count, [&](Region &a, Region &b) { return gap(a) < gap(b); });
}

template <class Region>
static inline void check_extent(const Region &region, const char *address, unsigned bytes, Access access,
                                int64_t unit, void *site) {
  if (address < region.address || address + bytes > region.address + region.bytes)
    fault("bounds", site, "%s %s %u bytes at %s, but its size is %ld", Who().text, VERBS[int(access)], bytes,
          Place(region, address).text, region.bytes / unit);
  if (uintptr_t(address) & (bytes - 1))
    fault("alignment", site, "%s %s %u bytes at %s, whose address is not a multiple of %u", Who().text,
          VERBS[int(access)], bytes, Place(region, address).text, bytes);
}

static void access_global(Buffer &buffer, const char *address, unsigned bytes, Access access, void *site) {
  check_extent(buffer, address, bytes, access, buffer.item_bytes, site);
  Counts &counts = access == Access::Read ? buffer.reads : access == Access::Write ? buffer.writes : buffer.atomics;
  count_access(counts, address, bytes, access != Access::Read, site);
  if (!buffer.writable) {
    if (access == Access::Read) return;
    fault("read-only", site, "%s %s %s, which is an input", Who().text, VERBS[int(access)],
          Place(buffer, address).text);
  }
  Shadow &shadow = global_shadows[&buffer - launch->buffers];
  if (!shadow.cells) shadow.cells = static_cast<Cell *>(zeroed(buffer.bytes >> shadow.shift, sizeof(Cell)));
  Stamp stamp = stamp_for(access, site);
  int64_t offset = address - buffer.address;
  for (int64_t item = offset >> shadow.shift; item << shadow.shift < offset + bytes; item++) {
    const char *at = buffer.address + (item << shadow.shift);
    if (const Stamp *earlier = race(shadow.cells[item], access, stamp))
      report_race(shadow.cells[item], earlier, access, stamp, Place(buffer, at).text, site);
    if (!buffer.written) continue;
    if (access == Access::Write) buffer.written[item] = 1;
    else if (!buffer.written[item])
      fault("unwritten", site, "%s %s %s, which no thread has written yet", Who().text, VERBS[int(access)],
            Place(buffer, at).text);
  }
}

// A shared array has no type here, so its cells cover a word until an access is narrower than that.
static void refine(Shadow &shadow, int64_t array_bytes, int shift) {
  Cell *cells = static_cast<Cell *>(zeroed(array_bytes >> shift, sizeof(Cell)));
  for (int64_t k = 0; shadow.cells && k < array_bytes >> shift; k++)
    cells[k] = shadow.cells[k >> (shadow.shift - shift)];
  free(shadow.cells);
  shadow = {cells, shift};
}

static void access_shared(const char *address, unsigned rank, unsigned bytes, Access access, void *site) {
  SharedArray &array = *nearest(launch->shared, launch->shared_count, address);
  check_extent(array, address, bytes, access, 1, site);
  if (rank != current->rank) {
    if (!current->waits)
      fault("cluster", site, "%s %s %s in the block of rank %u, which may not have started: no cluster barrier "
            "came first", Who().text, VERBS[int(access)], Place(array, address).text, rank);
    current->remote_site = site;
  }
  Shadow &shadow = shared_shadows[rank * launch->shared_count + (&array - launch->shared)];
  int shift = std::min(shadow.shift, __builtin_ctz(bytes));
  if (!shadow.cells || shift < shadow.shift) refine(shadow, array.bytes, shift);
  Stamp stamp = stamp_for(access, site);
  int64_t offset = address - array.address;
  for (int64_t item = offset >> shift; item << shift < offset + bytes; item++) {
    Cell &cell = shadow.cells[item];
    const char *at = array.address + (item << shift);
    if (cell.write.time < cluster_start) {
      if (access != Access::Write)
        fault("unwritten", site, "%s %s %s, which no thread has written yet; a store or a barrier is missing",
              Who().text, VERBS[int(access)], Place(array, at).text);
      cell = {};
    }
    if (cell.write.atomic) {
      launch->other_site = cell.write.site * 4;
      fault("race", site, "%s %s %s, to which %s has started a copy, and has not waited for its group", Who().text,
            VERBS[int(access)], Place(array, at).text, Who(cell.write.thread, cell.write.time).text);
    }
    if (const Stamp *earlier = race(cell, access, stamp))
      report_race(cell, earlier, access, stamp, Place(array, at).text, site);
  }
}

static void access_outside_stack(const char *address, unsigned bytes, Access access, void *site) {
  for (Buffer *buffer = launch->buffers; buffer < launch->buffers + launch->buffer_count; buffer++)
    if (within(address, buffer->address, buffer->bytes)) return access_global(*buffer, address, bytes, access, site);
  // Parked memory goes first: the allocator may have put it in the margin around the live arrays.
  if (parked && within(address, parked, blocks.size() * shared_span)) {
    size_t offset = address - parked;
    return access_shared(shared_begin + offset % shared_span, offset / shared_span, bytes, access, site);
  }
  if (within(address, shared_begin, shared_span)) return access_shared(address, live_rank, bytes, access, site);
  if (access == Access::Read && within(address, launch->image, launch->image_bytes)) return;  // a constant
  if (launch->buffer_count) {
    Buffer &buffer = *nearest(launch->buffers, launch->buffer_count, address);
    check_extent(buffer, address, bytes, access, buffer.item_bytes, site);
  }
  fault("bounds", site, "%s %s the address %p, which is in no array", Who().text, VERBS[int(access)], address);
}

static inline void check_access(const void *pointer, unsigned bytes, Access access, void *site) {
  const char *address = static_cast<const char *>(pointer);
  if (!within(address, current->fiber->stack, STACK_BYTES)) access_outside_stack(address, bytes, access, site);
  else if (uintptr_t(address) & (bytes - 1))
    fault("alignment", site, "%s %s %u bytes of a local array, at an address that is not a multiple of %u",
          Who().text, VERBS[int(access)], bytes, bytes);
}

// A structure is moved in words, as far as its size and address allow.
static void check_range(const char *address, size_t bytes, Access access, void *site) {
  unsigned piece = 1 << __builtin_ctzl(bytes | uintptr_t(address) | 4);
  for (size_t done = 0; done < bytes; done += piece) check_access(address + done, piece, access, site);
}

#define HOOKS(bytes)                                                                               \
  EXPORT void __tsan_read##bytes(void *at) { check_access(at, bytes, Access::Read, CALLER); }      \
  EXPORT void __tsan_write##bytes(void *at) { check_access(at, bytes, Access::Write, CALLER); }
HOOKS(1) HOOKS(2) HOOKS(4) HOOKS(8) HOOKS(16)
EXPORT void __tsan_read_range(char *at, size_t bytes) { check_range(at, bytes, Access::Read, CALLER); }
EXPORT void __tsan_write_range(char *at, size_t bytes) { check_range(at, bytes, Access::Write, CALLER); }
EXPORT void __tsan_init() {}
EXPORT void tedsl_atomic(void *at, int bytes) { check_access(at, bytes, Access::Atomic, CALLER); }

EXPORT void tedsl_copy(void *to, const void *from, int bytes, void *site) {
  check_access(from, bytes, Access::Read, site);
  check_access(to, bytes, Access::Write, site);
  memmove(to, from, bytes);
}

// The layouts that -fsanitize=bounds passes.
struct TypeDescriptor { uint16_t kind, is_signed : 1, log2_bits : 15; char name[1]; };
struct BoundsCheck { const char *file; uint32_t line, column; TypeDescriptor *array, *index; };

EXPORT void __ubsan_handle_out_of_bounds(BoundsCheck *check, uint64_t value) {
  int unused = check->index->is_signed ? 64 - (1 << check->index->log2_bits) : 0;
  fault("bounds", CALLER, "%s uses the index %ld in a shared or local array of type %s", Who().text,
        int64_t(value << unused) >> unused, check->array->name);
}

EXPORT void *__cluster_map_shared_rank(char *address, unsigned rank) {
  if (!within(address, shared_begin, shared_span))
    fault("cluster", CALLER, "%s maps an address that is not in its own shared memory", Who().text);
  if (rank >= blocks.size())
    fault("cluster", CALLER, "%s asks for rank %u in a cluster of %zu blocks", Who().text, rank, blocks.size());
  return rank == current->rank ? address : parked_address(address, rank);
}
