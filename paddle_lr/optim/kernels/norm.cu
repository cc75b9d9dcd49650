// The sum of the squared gradients of each chunk, and then of each clip set.

struct Squaring {
  Squares sums;
  template <int N> __device__ inline void on(const Tensor& tensor, long long index) {
    const Pack<Gradient, N> gradients = load<N>(tensor.gradient + index);
    for (int k = 0; k < N; ++k) sums.first += squared(decode(gradients.at[k]));
  }
};

extern "C" __global__ void gradient_squares(const Tensor* tensors, const Chunk* chunks, Squares* squares) {
  const Chunk chunk = chunks[blockIdx.x];
  const Tensor tensor = tensors[chunk.tensor];
  Squaring squaring = {{0, 0}};
  for_chunk(tensor, chunk.start, squaring);
  const Squares sums = block_sum(squaring.sums);
  if (threadIdx.x == 0) squares[blockIdx.x] = sums;
}

// One block a clip set.
extern "C" __global__ void add_up_sets(const long long* first_chunks, const Squares* squares, double* totals) {
  const Squares sums = sum_of_chunks(first_chunks, squares);
  if (threadIdx.x == 0) totals[blockIdx.x] += sums.first;
}
