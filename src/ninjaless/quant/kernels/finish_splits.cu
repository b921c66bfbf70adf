// Adds up the sums of tiled_matmul.cu's splits in a fixed order, which atomics would not keep. A thread takes a channel
// of ROWS rows.

#include "codes.cuh"

extern "C" __global__ void finish_splits(
    const float* sums, const Scale* scale, const Bias* bias, Input* y, int rows, int channels, int splits) {
  const int row_blocks = (rows + ROWS - 1) / ROWS, first_row = blockIdx.x % row_blocks * ROWS;
  const int channel = blockIdx.x / row_blocks * blockDim.x + threadIdx.x;
  if (channel >= channels) return;
  const Finish finish = Finish::of(scale, bias, channel);
  float totals[ROWS] = {};
#pragma unroll 4
  for (int split = 0; split < splits; ++split)
#pragma unroll
    for (int i = 0; i < ROWS; ++i) totals[i] += sums[size_t(split * rows + min(first_row + i, rows - 1)) * channels + channel];
#pragma unroll
  for (int i = 0; i < ROWS; ++i)
    if (first_row + i < rows) y[size_t(first_row + i) * channels + channel].bits = pair<Input>(finish(totals[i]), 0);
}
