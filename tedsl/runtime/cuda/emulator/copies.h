// cp.async. A copy may land at any time from its issue to the wait for its group, so it must follow
// all earlier accesses, no access may fall in between, and it counts as a store made at the wait.

static void stamp_copy(const Copy &copy, bool in_flight) {
  SharedArray &array = *nearest(launch->shared, launch->shared_count, copy.to);
  Shadow &shadow = shared_shadows[current->rank * launch->shared_count + (&array - launch->shared)];
  Stamp stamp = stamp_for(Access::Write, copy.site);
  stamp.atomic = in_flight;
  int64_t offset = copy.to - array.address;
  for (int64_t item = offset >> shadow.shift; item << shadow.shift < offset + copy.bytes; item++)
    shadow.cells[item].write = stamp;
}

// The first `present` bytes come from `from`, and the others are 0.
EXPORT void tedsl_copy_async(char *to, const char *from, int bytes, int present) {
  if (!within(to, shared_begin, shared_span))
    fault("bounds", CALLER, "%s gives cp.async a destination outside shared memory", Who().text);
  if (present < 0 || present > bytes)
    fault("bounds", CALLER, "%s asks cp.async for %d bytes of %d", Who().text, present, bytes);
  if (uintptr_t(from) % bytes)
    fault("alignment", CALLER, "%s gives cp.async a source that is not a multiple of %d", Who().text, bytes);
  if (present == bytes) check_access(from, bytes, Access::Read, CALLER);
  else check_range(from, present, Access::Read, CALLER);
  check_access(to, bytes, Access::Write, CALLER);
  Copy copy = {to, unsigned(bytes), current->groups, CALLER, {}};
  if (present) memcpy(copy.data, from, present);
  stamp_copy(copy, true);
  current->copies.push_back(copy);
}

EXPORT void tedsl_commit_copies() { current->groups++; }

// Complete all committed groups but the latest `pending`.
EXPORT void tedsl_wait_copies(int pending) {
  std::vector<Copy> &copies = current->copies;
  auto rest = copies.begin();
  for (; rest != copies.end() && rest->group + pending < current->groups; ++rest) {
    memcpy(rest->to, rest->data, rest->bytes);
    stamp_copy(*rest, false);
  }
  copies.erase(copies.begin(), rest);
}
