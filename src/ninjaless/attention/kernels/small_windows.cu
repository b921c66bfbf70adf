// Neighborhood attention on images, for windows so small that the time goes to moving keys.
//
// A block walks down a strip of one head and dilation group, and keeps the rows of keys and values that it is passing
// in a ring of shared memory, so it reads each once. A warp takes 16 queries at a step. All their scores fit in its
// registers, so the softmax needs one pass. The tensor cores take keys in octets: 8 rows of one column.
//
// Defined by the plan: the types Input and Bias; HAS_BIAS, DIM, HEADS and HEADS_PER_KEY; KERNEL and DILATION for Y and
// X; and the tiling's QUERIES_Y (of a warp), WARPS_Y, WARPS_X, RING_ROWS and RESIDENT_BLOCKS.

#include "halves.cuh"
#include "memory.cuh"

constexpr int kQueriesX = 16 / QUERIES_Y, kHalfX = kQueriesX / 2, kWarps = WARPS_Y * WARPS_X, kThreads = 32 * kWarps;
constexpr int kStepRows = WARPS_Y * QUERIES_Y, kStripColumns = WARPS_X * kQueriesX;
constexpr int kStacked = (QUERIES_Y + KERNEL_Y + 6) / 8;     // octets in a column of a warp's keys
constexpr int kColumns = (kQueriesX + KERNEL_X) / 2 * 2;     // of them; even, since a product takes two octets
constexpr int kRingColumns = kStripColumns - kQueriesX + kColumns;
constexpr int kParts = DIM / 8;                              // of 16 bytes, in a token
constexpr int kBiasColumns = 2 * KERNEL_X - 1, kBiasEntries = (2 * KERNEL_Y - 1) * kBiasColumns;
constexpr int kBiasMargin = kColumns;                        // for hidden columns to read
constexpr float kLog2E = 1.4426950408889634f, kLn2 = 0.6931471805599453f;
static_assert(RING_ROWS >= 2 * kStepRows + KERNEL_Y - 1);

// One dilation group along one axis, as in patterns.neighborhood.Axis.
template <int kKernel>
struct Axis {
  int group, dilation, size;

  __device__ int clamped(int position) const { return min(position, size - 1); }
  __device__ int first_seen(int position) const { return min(max(position - kKernel / 2, 0), size - kKernel); }
  __device__ int token(int position) const { return group + clamped(position) * dilation; }
};

struct Shared {  // each row has a spare part, so that 8 of them lie in different banks
  struct {
    uint4 keys[kRingColumns][kParts], values[kRingColumns][kParts], spare;
  } ring[RING_ROWS];
  uint4 queries[kWarps][16][kParts + 1], results[kWarps][16][kParts + 1];
  float bias[HAS_BIAS ? kBiasEntries + 2 * kBiasMargin : 1];
};

// A warp's columns are placed by the first query of its right half. Then each half never sees a quarter of them.
__device__ constexpr bool may_see(int half, int column) {
  return half == 0 ? column < kHalfX + KERNEL_X : column >= kHalfX && column < kQueriesX + KERNEL_X - 1;
}

__device__ float over_row_max(float value) {
  value = fmaxf(value, __shfl_xor_sync(~0u, value, 1));
  return fmaxf(value, __shfl_xor_sync(~0u, value, 2));
}
__device__ float over_row_sum(float value) {
  value += __shfl_xor_sync(~0u, value, 1);
  return value + __shfl_xor_sync(~0u, value, 2);
}

extern "C" __global__ __launch_bounds__(kThreads, RESIDENT_BLOCKS) void small_windows(
    const Input* query_data, const Input* key_data, const Input* value_data, const Bias* bias, Input* out, float* lse,
    long long query_batch, int query_y, int query_x, long long query_head,
    long long key_batch, int key_y, int key_x, long long key_head,
    long long value_batch, int value_y, int value_x, long long value_head,
    int height, int width, int strips, int segments, int segment_rows, float scale) {
  extern __shared__ Shared memory[];
  Shared& shared = memory[0];
  const int warp = threadIdx.x / 32, lane = threadIdx.x % 32, line = lane / 4, quarter = lane % 4;

  unsigned block = blockIdx.x;
  auto next_index = [&](unsigned count) { const int index = block % count; return block /= count, index; };
  const int head = next_index(HEADS), group_x = next_index(DILATION_X), left = next_index(strips) * kStripColumns;
  const int group_y = next_index(DILATION_Y), top = next_index(segments) * segment_rows, batch = block;
  const Axis<KERNEL_Y> ys{group_y, DILATION_Y, (height - group_y + DILATION_Y - 1) / DILATION_Y};
  const Axis<KERNEL_X> xs{group_x, DILATION_X, (width - group_x + DILATION_X - 1) / DILATION_X};
  const int bottom = min(top + segment_rows, ys.size);
  if (top >= bottom || left >= xs.size) return;

  const Input* const query = query_data + batch * query_batch + head * query_head;
  const Input* const key = key_data + batch * key_batch + head / HEADS_PER_KEY * key_head;
  const Input* const value = value_data + batch * value_batch + head / HEADS_PER_KEY * value_head;
  const size_t first_result = size_t(batch) * height * width * HEADS + head;
  out += first_result * DIM, lse += first_result;
  auto result_row = [&](int y, int x) { return ys.token(y) * (width * HEADS) + xs.token(x) * HEADS; };

  // A warp's query q is q % QUERIES_Y down from its corner, and q / QUERIES_Y across.
  const int down = warp / WARPS_X * QUERIES_Y, corner_x = left + warp % WARPS_X * kQueriesX;
  const int ring_left = xs.first_seen(left + kHalfX) - kHalfX, keys_left = xs.first_seen(corner_x + kHalfX) - kHalfX;

  int fetched = ys.first_seen(top);  // rows before this one are on their way
  auto fetch = [&](int step_top) {
#pragma unroll
    for (int round = 0; round < kParts / 2; ++round) {
      const int i = 32 * round + lane, q = i / kParts, y = step_top + down + q % QUERIES_Y, x = corner_x + q / QUERIES_Y;
      start_copy(&shared.queries[warp][q][i % kParts], query + (ys.token(y) * query_y + xs.token(x) * query_x + 8 * (i % kParts)));
    }
#pragma unroll 1
    for (; fetched < ys.first_seen(step_top + kStepRows - 1) + KERNEL_Y; ++fetched) {
      auto& row = shared.ring[unsigned(fetched) % RING_ROWS];
#pragma unroll
      for (int round = 0; round < kRingColumns * kParts; round += kThreads) {
        const int i = round + threadIdx.x, column = i / kParts, part = i % kParts, x = xs.token(max(ring_left + column, 0));
        if (column >= kRingColumns) break;
        start_copy(&row.keys[column][part], key + (ys.token(fetched) * key_y + x * key_x + 8 * part));
        start_copy(&row.values[column][part], value + (ys.token(fetched) * value_y + x * value_x + 8 * part));
      }
    }
  };
  fetch(top);
  const float hidden = __uint_as_float(0xff800000);
  for (int i = threadIdx.x - kBiasMargin; HAS_BIAS && i < kBiasEntries + kBiasMargin; i += kThreads)
    shared.bias[kBiasMargin + i] = unsigned(i) < kBiasEntries ? widen(bias[head * kBiasEntries + i]) * kLog2E : 0;

  // A thread holds scores of queries `line` and `line + 8`, which share a y, for rows 2 * quarter and the next.
  const int own_x[2] = {corner_x + line / QUERIES_Y, corner_x + (line + 8) / QUERIES_Y};
  float column_mask[2][kColumns];
#pragma unroll
  for (int n = 0; n < 2 * kColumns; ++n) {
    if (!may_see(n % 2, n / 2)) continue;
    column_mask[n % 2][n / 2] = unsigned(keys_left + n / 2 - xs.first_seen(own_x[n % 2])) < KERNEL_X ? 0 : hidden;
    keep_in_register(column_mask[n % 2][n / 2]);
  }

#pragma unroll 1
  for (int step_top = top; step_top < bottom; step_top += kStepRows) {
    finish_copies();
    __syncthreads();
    Pair q[DIM / 16][4];
#pragma unroll
    for (int d = 0; d < DIM / 16; ++d) load_matrices(q[d], &shared.queries[warp][lane % 16][2 * d + lane / 16]);
    __syncwarp();
    if (step_top + kStepRows < bottom) fetch(step_top + kStepRows);

    const int corner_y = step_top + down, own_y = corner_y + line % QUERIES_Y;
    if (corner_y >= bottom || corner_x >= xs.size) continue;
    const int keys_top = ys.first_seen(corner_y), last_key_row = ys.first_seen(corner_y + QUERIES_Y - 1) + KERNEL_Y - 1;
    auto ring_row = [&](int octet) -> auto& {  // rows that no query sees repeat the last that one does
      return shared.ring[unsigned(min(keys_top + 8 * octet + lane % 8, last_key_row)) % RING_ROWS];
    };

    float scores[kStacked][kColumns][4] = {}, maximum[2] = {hidden, hidden}, total[2] = {};
#pragma unroll
    for (int o = 0; o < kStacked; ++o)
#pragma unroll
      for (int c = 0; c < kColumns; c += 2)
#pragma unroll
        for (int d = 0; d < DIM / 16; ++d) {
          Pair k[4];
          load_matrices(k, &ring_row(o).keys[keys_left - ring_left + c + lane / 16][2 * d + lane / 8 % 2]);
          mma<Input>(scores[o][c], q[d], {k[0], k[1]});
          mma<Input>(scores[o][c + 1], q[d], {k[2], k[3]});
        }

    // A hidden column costs nothing, since it is the addend of the scaling. A hidden row is dealt with once.
    bool sees_row[kStacked][2];
#pragma unroll
    for (int n = 0; n < 4 * kStacked; ++n) {
      const int o = n / 4, half = n % 4 / 2, y = keys_top + 8 * o + 2 * quarter + n % 2;
      const int bias_row = min(max(y - ys.clamped(own_y) + KERNEL_Y - 1, 0), 2 * KERNEL_Y - 2);
      const float* biases = shared.bias + kBiasMargin + bias_row * kBiasColumns + keys_left - xs.clamped(own_x[half]) + KERNEL_X - 1;
      float row_maximum = hidden;
#pragma unroll
      for (int c = 0; c < kColumns; ++c) {
        if (!may_see(half, c)) continue;
        float& score = scores[o][c][n % 4];
        score = fmaf(score, scale * kLog2E, HAS_BIAS ? column_mask[half][c] + biases[c] : column_mask[half][c]);
        row_maximum = fmaxf(row_maximum, score);
      }
      sees_row[o][n % 2] = unsigned(y - ys.first_seen(own_y)) < KERNEL_Y;
      keep_in_register(row_maximum);  // or the row would be skipped by a branch
      maximum[half] = fmaxf(maximum[half], sees_row[o][n % 2] ? row_maximum : hidden);
    }
    maximum[0] = over_row_max(maximum[0]), maximum[1] = over_row_max(maximum[1]);
    auto weight = [&](int o, int c, int half, int row) {
      if (!may_see(half, c)) return 0.f;
      const float power = fast_exp2(scores[o][c][2 * half + row] - (sees_row[o][row] ? maximum[half] : -hidden));
      return total[half] += power, power;
    };

    float weighted[DIM / 8][4] = {};
#pragma unroll
    for (int o = 0; o < kStacked; ++o)
#pragma unroll
      for (int c = 0; c < kColumns; c += 2) {
        Pair weights[4];
#pragma unroll
        for (int i = 0; i < 4; ++i) weights[i] = pair<Input>(weight(o, c + i / 2, i % 2, 0), weight(o, c + i / 2, i % 2, 1));
#pragma unroll
        for (int d = 0; d < DIM / 16; ++d) {
          Pair v[4];
          load_matrices<true>(v, &ring_row(o).values[keys_left - ring_left + c + lane / 8 % 2][2 * d + lane / 16]);
          mma<Input>(weighted[2 * d], weights, {v[0], v[1]});
          mma<Input>(weighted[2 * d + 1], weights, {v[2], v[3]});
        }
      }

    // Through shared memory, so that a thread writes 16 bytes at a time.
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float sum = over_row_sum(total[half]), share = __fdividef(1, sum);
#pragma unroll
      for (int part = 0; part < kParts; ++part)
        reinterpret_cast<Pair*>(&shared.results[warp][line + 8 * half][part])[quarter] =
            pair<Input>(weighted[part][2 * half] * share, weighted[part][2 * half + 1] * share);
      if (quarter == 0 && own_y < bottom && own_x[half] < xs.size)
        lse[result_row(own_y, own_x[half])] = (maximum[half] + __log2f(sum)) * kLn2;
    }
    __syncwarp();
#pragma unroll
    for (int round = 0; round < kParts / 2; ++round) {
      const int i = 32 * round + lane, q = i / kParts, y = corner_y + q % QUERIES_Y, x = corner_x + q / QUERIES_Y;
      if (y < bottom && x < xs.size)
        reinterpret_cast<uint4*>(out)[result_row(y, x) * kParts + i % kParts] = shared.results[warp][q][i % kParts];
    }
  }
}
