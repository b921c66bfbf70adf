// y = x W' + bias on Hopper, for tens to thousands of rows of x.
//
// A block owns BLOCK_M rows and 64 channels for each warpgroup. TMA brings x and the codes. A warpgroup decodes the next
// 64 weights of its channels into registers while the tensor cores multiply the last. The SPLITS blocks of a cluster
// share out in_features, and add up their sums through each other's shared memory.
//
// Defined by the plan, beside what codes.cuh needs: BLOCK_M, WARPGROUPS, SPLITS, INPUT_STAGES and CODE_STAGES.

#include "codes.cuh"
#include "memory.cuh"
#include "hopper.cuh"

constexpr int kConsumers = 128 * WARPGROUPS;  // threads; one more warpgroup asks for the copies
constexpr int kChannels = 64 * WARPGROUPS;
constexpr int kByteRows = kChannels / kPlanes;
constexpr int kStep = 128;  // of in_features: a box of codes, and two of x
constexpr int kSteps = (IN_FEATURES + kStep - 1) / kStep;
constexpr int kBand = 1024 / BLOCK_M;  // blocks of rows that go through all channels together, and so stay in L2

// Whose turn it is at each of some tiles, which a producer fills and the consumers' warps drain.
template <int kStages>
struct Ring {
  Barrier filled[kStages], drained[kStages];

  __device__ void init() {
    for (int stage = 0; stage < kStages; ++stage) filled[stage].init(1), drained[stage].init(kConsumers / 32);
  }
  template <class Tile>
  __device__ void fill(unsigned turn, Tile (&tiles)[kStages], const TensorMap& source, int row, int column) {
    drained[turn % kStages].wait(turn / kStages % 2 ^ 1);
    filled[turn % kStages].copy(tiles[turn % kStages], sizeof(Tile), source, row, column);
  }
  __device__ int acquire(unsigned turn) {
    filled[turn % kStages].wait(turn / kStages % 2);
    return turn % kStages;
  }
  __device__ void release(unsigned turn) {
    __syncwarp();
    if (threadIdx.x % 32 == 0) drained[turn % kStages].arrive();
  }
};

struct alignas(1024) Shared {
  union {
    struct {
      Input x[INPUT_STAGES][BLOCK_M][kStep / 2];
      unsigned char codes[CODE_STAGES][kByteRows][kStep];
    } tiles;
    float sums[BLOCK_M][kChannels + 4];  // plane after plane, padded against bank conflicts
  };
  Ring<INPUT_STAGES> x;
  Ring<CODE_STAGES> codes;
};

extern "C" __global__ __launch_bounds__(kConsumers + 128, 1) __cluster_dims__(SPLITS, 1, 1) void hopper_matmul(
    const __grid_constant__ TensorMap x, const __grid_constant__ TensorMap codes, const Scale* scale, const Shift* shift,
    const Bias* bias, Input* y, int rows, int channels) {
  extern __shared__ Shared memory[];
  Shared& shared = memory[0];
  const int split = blockIdx.x % SPLITS, row_blocks = (rows + BLOCK_M - 1) / BLOCK_M, plane_channels = channels / kPlanes;
  const int per_band = gridDim.x / SPLITS / row_blocks * kBand, in_band = blockIdx.x / SPLITS % per_band;
  const int band = blockIdx.x / SPLITS / per_band * kBand, band_height = min(row_blocks - band, kBand);
  const int first_row = (band + in_band % band_height) * BLOCK_M, first_byte_row = in_band / band_height * kByteRows;
  const int first = split * kSteps / SPLITS * kStep, steps = (split + 1) * kSteps / SPLITS - first / kStep;

  let_next_kernel_start();
  if (threadIdx.x == 0) shared.x.init();
  if (threadIdx.x == 32) shared.codes.init();
  __syncthreads();
  wait_for_previous_kernel();

  if (threadIdx.x >= kConsumers) {
    if constexpr (WARPGROUPS > 1) give_up_registers<24>();
    // A warp for each ring, so that the codes, which come from further away, can run further ahead.
    if (threadIdx.x == kConsumers)
      for (int turn = 0; turn < steps; ++turn)
        shared.codes.fill(turn, shared.tiles.codes, codes, first_byte_row, first + turn * kStep);
    if (threadIdx.x == kConsumers + 32)
      for (int turn = 0; turn < 2 * steps; ++turn)
        shared.x.fill(turn, shared.tiles.x, x, first_row, first + turn * kStep / 2);
  } else {
    if constexpr (WARPGROUPS > 1) take_registers<WARPGROUPS == 2 ? 240 : WARPGROUPS == 3 ? 160 : 112>();
    // A warp has two octets of channels. Consecutive octets are the planes of the same 8 rows of bytes.
    const int warp = threadIdx.x / 32, line = threadIdx.x % 32 / 4, quarter = threadIdx.x % 4;
    auto byte_row = [&](int o) { return (kPlanes == 1 ? 2 * warp + o : 2 * warp / kPlanes) * 8 + line; };
    auto plane = [&](int o) { return (2 * warp + o) % kPlanes; };
    auto channel_at = [&](int plane, int byte_row) { return plane * plane_channels + min(first_byte_row + byte_row, plane_channels - 1); };

    Affines<2> affines{scale, shift, {channel_at(plane(0), byte_row(0)), channel_at(plane(1), byte_row(1))}};
    if (kAffine) affines.fetch(first);
    Affine affine[2] = {};
    float sums[BLOCK_M / 64][32] = {};
    keep_in_register(sums);

#pragma unroll 1
    for (unsigned step = 0; step < steps; ++step) {
      const auto& stored = shared.tiles.codes[shared.codes.acquire(step)];
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        Pair a[4][4];
#pragma unroll
        for (int slice = 0; slice < 4; ++slice) {
          const int k = 64 * half + 16 * slice;
          if (kAffine && k % affines.kRun == 0) affines.advance(affine, first, step * kStep + k);
#pragma unroll
          for (int o = 0; o < 2; ++o) {
            auto codes = reinterpret_cast<const unsigned short*>(&stored[byte_row(o)][k ^ 16 * line]) + quarter;
            const unsigned word = __byte_perm(codes[0], codes[4], 0x5140);
            a[slice][o] = weights(word, plane(o), affine[o]), a[slice][o + 2] = weights(word >> 8, plane(o), affine[o]);
          }
        }
        keep_in_register(a);
        if (half == 1) shared.codes.release(step);

        const unsigned turn = 2 * step + half;
        const auto& inputs = shared.tiles.x[shared.x.acquire(turn)];
        begin_products();
#pragma unroll
        for (int slice = 0; slice < 4; ++slice) start_product<Input>(sums, a[slice], inputs, sizeof(Input) * 16 * slice);
        end_products();
        wait_for_products<1>();
        if (turn > 0) shared.x.release(turn - 1);
      }
    }
    wait_for_products<0>();
    keep_in_register(sums);

    // From here a thread has 4 adjacent channels, of every eighth row of this block's share.
    const int column = threadIdx.x % (kChannels / 4) * 4;
    Finish finish[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) finish[i] = Finish::of(scale, bias, channel_at(column / kByteRows, column % kByteRows + i));

    sync_first_threads<kConsumers>();  // the sums take the tiles' place
#pragma unroll
    for (int i = 0; i < BLOCK_M / 2; ++i) {
      const int o = i / 2 % 2;
      shared.sums[i / 4 * 8 + 2 * quarter + i % 2][plane(o) * kByteRows + byte_row(o)] = sums[i / 32][i % 32];
    }
    SPLITS > 1 ? sync_cluster() : sync_first_threads<kConsumers>();

    const bool exists = first_byte_row + column % kByteRows < plane_channels;
    Input* out = y + size_t(first_row) * channels + channel_at(column / kByteRows, column % kByteRows);
#pragma unroll 4
    for (int i = 0; i < (BLOCK_M / 8 + SPLITS - 1) / SPLITS; ++i) {
      const int row = 8 * (i * SPLITS + split) + threadIdx.x / (kChannels / 4);
      const float* own = &shared.sums[min(row, BLOCK_M - 1)][column];
      float4 sum = {};
#pragma unroll
      for (int rank = 0; rank < SPLITS; ++rank) {
        const float4 part = SPLITS > 1 ? load_from_block(rank, own) : *reinterpret_cast<const float4*>(own);
        sum = {sum.x + part.x, sum.y + part.y, sum.z + part.z, sum.w + part.w};
      }
      if (exists && row < min(BLOCK_M, rows - first_row))
        *reinterpret_cast<uint2*>(out + size_t(row) * channels) = {
            pair<Input>(finish[0](sum.x), finish[1](sum.y)), pair<Input>(finish[2](sum.z), finish[3](sum.w))};
    }
    if (SPLITS > 1) sync_cluster();  // a block's memory must outlive the others' reads
  }
}
