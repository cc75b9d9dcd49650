// A rule's step: sum_squares and find_rates if it adapts its rate, and then update_all.
// cuda_source.py writes the functions update, measure, trust and towards from the formulas.

#if HAS_MASTER
typedef Real Weight;
__device__ inline Weight* weights_of(const Tensor& tensor) { return tensor.master; }
#else
typedef Parameter Weight;
__device__ inline Weight* weights_of(const Tensor& tensor) { return tensor.parameter; }
#endif

// The inputs of a formula for N elements: the coefficients, the weight, the gradient and the states.
struct Reading {
  Real coefficients[WIDTH], factor;
  __device__ inline Reading(const Tensor& tensor, const double* row, const double* clip_factor) {
    for (int i = 0; i < WIDTH; ++i) coefficients[i] = row[i];
    factor = tensor.clips ? *clip_factor : 1;
  }
  template <int N>
  __device__ inline void read(const Tensor& tensor, long long index, Real (&inputs)[N][WIDTH + 2 + STATES]) {
    const Pack<Weight, N> weights = load<N>(weights_of(tensor) + index);
    const Pack<Gradient, N> gradients = load<N>(tensor.gradient + index);
    for (int k = 0; k < N; ++k) {
      for (int i = 0; i < WIDTH; ++i) inputs[k][i] = coefficients[i];
      inputs[k][WIDTH] = decode(weights.at[k]);
      inputs[k][WIDTH + 1] = decode(gradients.at[k]) * factor;
    }
    for (int s = 0; s < STATES; ++s) {
      const Pack<Real, N> states = load<N>(tensor.states[s] + index);
      for (int k = 0; k < N; ++k) inputs[k][WIDTH + 2 + s] = states.at[k];
    }
  }
};

#if ADAPTS
struct Measuring {
  Reading reading;
  Squares sums;
  template <int N> __device__ inline void on(const Tensor& tensor, long long index) {
    Real inputs[N][WIDTH + 2 + STATES], measured;
    reading.read<N>(tensor, index, inputs);
    for (int k = 0; k < N; ++k) {
      measure(inputs[k], &measured);
      sums.first += squared(inputs[k][WIDTH]);
      sums.second += squared(measured);
    }
  }
};

extern "C" __global__ void sum_squares(const Tensor* tensors, const Chunk* chunks, const double* coefficients,
                                       const double* clip_factor, Squares* squares) {
  const Chunk chunk = chunks[blockIdx.x];
  const Tensor tensor = tensors[chunk.tensor];
  if (!tensor.adapts) return;
  Measuring measuring = {Reading(tensor, coefficients + chunk.tensor * WIDTH, clip_factor), {0, 0}};
  for_chunk(tensor, chunk.start, measuring);
  const Squares sums = block_sum(measuring.sums);
  if (threadIdx.x == 0) squares[blockIdx.x] = sums;
}

// One block a tensor, whose rate it replaces. Its chunks are first_chunks[tensor] up to first_chunks[tensor + 1].
extern "C" __global__ void find_rates(const Tensor* tensors, const long long* first_chunks, const Squares* squares,
                                      double* coefficients) {
  if (!tensors[blockIdx.x].adapts) return;
  Squares sums = {0, 0};
  for (long long i = first_chunks[blockIdx.x] + threadIdx.x; i < first_chunks[blockIdx.x + 1]; i += THREADS) {
    sums.first += squares[i].first;
    sums.second += squares[i].second;
  }
  sums = block_sum(sums);
  if (threadIdx.x != 0) return;
  double inputs[WIDTH + 2], *row = coefficients + blockIdx.x * WIDTH;
  for (int i = 0; i < WIDTH; ++i) inputs[i] = row[i];
  inputs[WIDTH] = sqrt(sums.first);
  inputs[WIDTH + 1] = sqrt(sums.second);
  trust(inputs, row);
}
#endif

struct Updating {
  Reading reading;
  Real share;
  template <int N> __device__ inline void on(const Tensor& tensor, long long index) {
    Real inputs[N][WIDTH + 2 + STATES], outputs[N][1 + STATES];
    reading.read<N>(tensor, index, inputs);
    Pack<Weight, N> weights;
    for (int k = 0; k < N; ++k) {
      update(inputs[k], outputs[k]);
      encode(outputs[k][0], weights.at[k]);
    }
    store<N>(weights_of(tensor) + index, weights);
    for (int s = 0; s < STATES; ++s) {
      Pack<Real, N> states;
      for (int k = 0; k < N; ++k) states.at[k] = outputs[k][1 + s];
      store<N>(tensor.states[s] + index, states);
    }
#if HAS_MASTER
    Pack<Parameter, N> parameters;
    for (int k = 0; k < N; ++k) encode(outputs[k][0], parameters.at[k]);
    store<N>(tensor.parameter + index, parameters);
#endif
#if HAS_AVERAGE
    Pack<Real, N> averages = load<N>(tensor.average + index);
    for (int k = 0; k < N; ++k) {
      const Real given[] = {share, averages.at[k], decode(weights.at[k])};
      towards(given, &averages.at[k]);
    }
    store<N>(tensor.average + index, averages);
#endif
  }
};

extern "C" __global__ void update_all(const Tensor* tensors, const Chunk* chunks, const double* coefficients,
                                      const double* clip_factor, double share) {
  // Backwards, to begin with what the pass before read last and the cache may still hold.
  const Chunk chunk = chunks[gridDim.x - 1 - blockIdx.x];
  const Tensor tensor = tensors[chunk.tensor];
  Updating updating = {Reading(tensor, coefficients + chunk.tensor * WIDTH, clip_factor), (Real)share};
  for_chunk(tensor, chunk.start, updating);
}
