// The sum of the squares of each chunk of the gradients.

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
