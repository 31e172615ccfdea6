// ldmatrix and mma, with the fragment layouts of the PTX manual. Each lane leaves its operands in its
// Thread, and the last to arrive computes the results of them all.

EXPORT float __nv_half2float(unsigned short half);

// Return the warp's lanes to the last one that arrives, and null to the others.
static Thread *all_lanes_at(void *site) {
  Warp &warp = *current->warp;
  if (warp.lanes != ~0u)
    fault("shuffle", site, "%s issues a matrix instruction, but its warp has only the lanes 0x%08x", Who().text,
          warp.lanes);
  if ((warp.waiting | 1u << current->lane) != warp.lanes) return nullptr;
  Thread *lanes = current - current->lane;
  EACH_LANE(lane, warp.waiting) {
    if (lanes[lane].site == site) continue;
    launch->other_site = site_offset(lanes[lane].site);
    fault("shuffle", site, "%s issues a matrix instruction, while %s waits at another instruction", Who().text,
          Who(&lanes[lane]).text);
  }
  return lanes;
}

// The `index`-th 16-bit element of some registers, counted from the low half of the first.
static uint32_t half_at(const uint32_t *registers, unsigned index) {
  return registers[index / 2] >> index % 2 * 16 & 0xffff;
}

// Lanes 8m to 8m + 7 give the rows of matrix m. Of each matrix, lane 4r + c gets the elements 2c and
// 2c + 1 of row r, or, transposed, of column r.
EXPORT void tedsl_load_matrices(unsigned *registers, const char *row, int count, bool transposed) {
  if (current->lane < 8u * count) {
    if (!within(row, shared_begin, shared_span))
      fault("bounds", CALLER, "%s gives ldmatrix an address outside shared memory", Who().text);
    check_access(row, 16, Access::Read, CALLER);
    memcpy(current->operands, row, 16);
  }
  current->results[0] = registers;
  if (Thread *lanes = all_lanes_at(CALLER))
    for (unsigned lane = 0; lane < 32; lane++)
      for (int matrix = 0; matrix < count; matrix++) {
        const Thread *rows = lanes + 8 * matrix;
        auto element = [=](unsigned along) {
          return transposed ? half_at(rows[along].operands, lane / 4) : half_at(rows[lane / 4].operands, along);
        };
        static_cast<unsigned *>(lanes[lane].results[0])[matrix] = element(lane % 4 * 2) | element(lane % 4 * 2 + 1) << 16;
      }
  meet(Collective::Matrix, ~0u, 0, current->lane, CALLER);
}

static float widened(uint32_t bits, bool bfloat16) {
  if (!bfloat16) return __nv_half2float(bits);
  float value;
  bits <<= 16;
  memcpy(&value, &bits, sizeof value);
  return value;
}

// The instruction sees only ten bits of the fraction.
static float to_tfloat32(uint32_t bits) {
  bits &= ~0x1fffu;
  float value;
  memcpy(&value, &bits, sizeof value);
  return value;
}

// By the numbers that the shim gives them.
enum class Factors { Float16, Bfloat16, Tfloat32 };

// mma.m16n8k16.row.col, or m16n8k8 for TF32, with float32 accumulators. The manual leaves the order and the
// rounding of the additions open; here each result is rounded once.
static void multiply_fragments(Thread *lanes, Factors factors) {
  float a[16][16], b[16][8];
  const bool bfloat16 = factors == Factors::Bfloat16;
  const unsigned depth = factors == Factors::Tfloat32 ? 8 : 16;
  for (unsigned lane = 0; lane < 32; lane++) {
    unsigned group = lane >> 2, in_group = lane % 4;
    if (factors == Factors::Tfloat32) {
      for (unsigned i = 0; i < 4; i++)
        a[i == 0 || i == 2 ? group : group + 8][i < 2 ? in_group : in_group + 4] = to_tfloat32(lanes[lane].operands[i]);
      for (unsigned i = 0; i < 2; i++)
        b[i == 0 ? in_group : in_group + 4][group] = to_tfloat32(lanes[lane].operands[4 + i]);
      continue;
    }
    for (unsigned i = 0; i < 8; i++) {
      unsigned row = i < 2 || (4 <= i && i < 6) ? group : group + 8;
      a[row][in_group * 2 + (i & 1) + (i < 4 ? 0 : 8)] = widened(half_at(lanes[lane].operands, i), bfloat16);
    }
    for (unsigned i = 0; i < 4; i++)
      b[in_group * 2 + (i & 1) + (i < 2 ? 0 : 8)][group] = widened(half_at(lanes[lane].operands + 4, i), bfloat16);
  }
  for (unsigned lane = 0; lane < 32; lane++)
    for (unsigned i = 0; i < 4; i++) {
      unsigned row = (lane >> 2) + (i < 2 ? 0 : 8), column = lane % 4 * 2 + (i & 1);
      float &result = *static_cast<float *>(lanes[lane].results[i]);
      double sum = result;
      for (unsigned k = 0; k < depth; k++) sum += double(a[row][k]) * b[k][column];
      result = sum;
    }
}

EXPORT void tedsl_mma(float *d0, float *d1, float *d2, float *d3, const unsigned *a, const unsigned *b, int factors) {
  memcpy(current->operands, a, 4 * sizeof *a);
  memcpy(current->operands + 4, b, 2 * sizeof *b);
  void *results[] = {d0, d1, d2, d3};
  memcpy(current->results, results, sizeof results);
  if (Thread *lanes = all_lanes_at(CALLER)) multiply_fragments(lanes, Factors(factors));
  meet(Collective::Matrix, ~0u, 0, current->lane, CALLER);
}
