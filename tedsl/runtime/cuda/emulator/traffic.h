// Counts global traffic. A warp's lanes run one after another here, so the k-th time that each of
// them reaches one instruction, since they last met, is taken to be one request.

constexpr uintptr_t SECTOR_BYTES = 32;
constexpr size_t MAX_PENDING_SECTORS = 1 << 22;

struct Instruction {
  uint32_t visits[32];  // by lane
  std::vector<uint32_t> requests;  // for each, 1 + the position of its latest sector
};
struct Sector { uintptr_t number; uint32_t previous; };

static std::vector<Instruction> instructions;
static std::vector<uint32_t> instruction_at;  // by word of the image: 1 + a position in `instructions`
static std::vector<uint32_t> visited;
static std::vector<Sector> sectors;

static void begin_traffic() {
  instructions.clear();
  instruction_at.assign(launch->image_bytes / 4 + 1, 0);
  visited.clear();
  sectors.clear();
}

static void close_requests() {
  for (uint32_t position : visited) {
    memset(instructions[position].visits, 0, sizeof instructions[position].visits);
    instructions[position].requests.clear();
  }
  visited.clear();
  sectors.clear();
}

static inline void count_access(Counts &counts, const char *address, unsigned bytes, bool stores, void *site) {
  counts.accesses[__builtin_ctz(bytes)]++;
  if (sectors.size() == MAX_PENDING_SECTORS) close_requests();
  // One call copies a vector from global memory to global memory, so its store takes the next word.
  uint32_t &known = instruction_at[site_offset(site) / 4 + stores];
  if (!known) {
    instructions.emplace_back();
    known = instructions.size();
  }
  Instruction &instruction = instructions[known - 1];
  if (instruction.requests.empty()) visited.push_back(known - 1);
  uint32_t visit = instruction.visits[current->lane]++;
  if (visit == instruction.requests.size()) {
    instruction.requests.push_back(0);
    counts.requests++;
  }
  uint32_t &latest = instruction.requests[visit];
  uintptr_t number = reinterpret_cast<uintptr_t>(address) / SECTOR_BYTES;
  for (uint32_t at = latest; at; at = sectors[at - 1].previous)
    if (sectors[at - 1].number == number) return;
  sectors.push_back({number, latest});
  latest = sectors.size();
  counts.sectors++;
}
