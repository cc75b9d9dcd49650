// A rule's step: sum_squares and find_rates if it adapts its rate, and then update_all.
// cuda_source.py writes the functions update, measure, trust and towards from the formulas.

#if HAS_MASTER
typedef Real Weight;
__device__ inline Weight* weights_of(const Tensor& tensor) { return tensor.master; }
#else
typedef Parameter Weight;
__device__ inline Weight* weights_of(const Tensor& tensor) { return tensor.parameter; }
#endif

__device__ inline bool is_compact(int state) { return (COMPACT_STATES >> state) & 1; }

// The inputs of a formula for N elements: the coefficients, the weight, the gradient and the states.
struct Reading {
  Real coefficients[WIDTH], factor;
  __device__ inline Reading(const Tensor& tensor, const double* row, const double* clip_factors) {
    for (int i = 0; i < WIDTH; ++i) coefficients[i] = row[i];
    factor = tensor.clip_set && clip_factors ? clip_factors[tensor.clip_set - 1] : 1;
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
#pragma unroll
    for (int s = 0; s != STATES; ++s) {
      if (is_compact(s)) read_state<N>((const bfloat16*)tensor.states[s] + index, s, inputs);
      else read_state<N>(tensor.states[s] + index, s, inputs);
    }
  }
  template <int N, typename T>
  __device__ inline void read_state(const T* from, int s, Real (&inputs)[N][WIDTH + 2 + STATES]) {
    const Pack<T, N> states = load<N>(from);
    for (int k = 0; k < N; ++k) inputs[k][WIDTH + 2 + s] = decode(states.at[k]);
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
                                       const double* clip_factors, Squares* squares) {
  const Chunk chunk = chunks[blockIdx.x];
  const Tensor tensor = tensors[chunk.tensor];
  if (!tensor.adapts) return;
  Measuring measuring = {Reading(tensor, coefficients + chunk.tensor * WIDTH, clip_factors), {0, 0}};
  for_chunk(tensor, chunk.start, measuring);
  const Squares sums = block_sum(measuring.sums);
  if (threadIdx.x == 0) squares[blockIdx.x] = sums;
}

// One block a tensor, whose rate it replaces.
extern "C" __global__ void find_rates(const Tensor* tensors, const long long* first_chunks, const Squares* squares,
                                      double* coefficients) {
  if (!tensors[blockIdx.x].adapts) return;
  const Squares sums = sum_of_chunks(first_chunks, squares);
  if (threadIdx.x != 0) return;
  double inputs[WIDTH + 2], *row = coefficients + blockIdx.x * WIDTH;
  for (int i = 0; i < WIDTH; ++i) inputs[i] = row[i];
  inputs[WIDTH] = sqrt(sums.first);
  inputs[WIDTH + 1] = sqrt(sums.second);
  trust(inputs, row);
}
#endif

// 32 bits that look random. The shifts and factors are those of Chris Wellons's hash lowbias32.
__device__ inline unsigned mixed(unsigned bits) {
  bits = (bits ^ (bits >> 16)) * 0x7FEB352Du;
  bits = (bits ^ (bits >> 15)) * 0x846CA68Bu;
  return bits ^ (bits >> 16);
}

// The element's place in the whole tensor, as Rounding in arguments.py defines it.
__device__ inline long long place_of(const Tensor& tensor, long long index) {
  const long long j = tensor.start + index;
  return tensor.offset + j + (tensor.gap ? j / tensor.span * tensor.gap : 0);
}

// Only a compact layout uses the random bits, and only for bfloat16.
template <typename T> __device__ inline void round_to(Real value, unsigned, T& stored) { encode(value, stored); }
#if IS_COMPACT
__device__ inline void round_to(Real value, unsigned bits, bfloat16& stored) {
  stored.bits = cut_to_bfloat16(value, bits >> 16);
}
#endif

// The results of a formula for N elements, and the random bits of each element.
template <int N> struct Results {
  Real values[N][1 + STATES];
  unsigned bits[N];
  template <typename T> __device__ inline Pack<T, N> write(T* to, int result) const {
    const unsigned factors[] = {DRAW_FACTORS};
    Pack<T, N> pack;
    for (int k = 0; k < N; ++k) round_to(values[k][result], bits[k] * factors[result], pack.at[k]);
    store<N>(to, pack);
    return pack;
  }
  template <typename T> __device__ inline void write_nearest(T* to) const {
    Pack<T, N> pack;
    for (int k = 0; k < N; ++k) encode(values[k][0], pack.at[k]);
    store<N>(to, pack);
  }
};

struct Updating {
  Reading reading;
  Real share;
  unsigned seed;
  template <int N> __device__ inline void on(const Tensor& tensor, long long index) {
    Real inputs[N][WIDTH + 2 + STATES];
    reading.read<N>(tensor, index, inputs);
    Results<N> results;
    for (int k = 0; k < N; ++k) {
      update(inputs[k], results.values[k]);
      results.bits[k] = IS_COMPACT ? mixed(seed + (unsigned)place_of(tensor, index + k)) : 0;
    }
#pragma unroll
    for (int s = 0; s != STATES; ++s) {
      if (is_compact(s)) results.write((bfloat16*)tensor.states[s] + index, 1 + s);
      else results.write(tensor.states[s] + index, 1 + s);
    }
#if HAS_OUTPUT
    results.write_nearest(tensor.output + index);
#else
    move_average<N>(tensor, index, results.write(weights_of(tensor) + index, 0));
    if (HAS_MASTER) results.write_nearest(tensor.parameter + index);
#endif
  }
  template <int N>
  __device__ inline void move_average(const Tensor& tensor, long long index, const Pack<Weight, N>& weights) {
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
                                      const double* clip_factors, double share, long long update_number) {
  // Backwards, to begin with what the pass before read last and the cache may still hold.
  const Chunk chunk = chunks[gridDim.x - 1 - blockIdx.x];
  const Tensor tensor = tensors[chunk.tensor];
  const Reading reading(tensor, coefficients + chunk.tensor * WIDTH, clip_factors);
  Updating updating = {reading, (Real)share, mixed((unsigned)(tensor.key + update_number))};
  for_chunk(tensor, chunk.start, updating);
}
