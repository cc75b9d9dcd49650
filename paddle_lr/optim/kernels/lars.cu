// The fused LARS step: sum_squares, find_factors and update, launched in that order.
// cuda.py defines Real, Parameter, Gradient, HAS_MASTER, THREADS and CHUNK.
// Every sum has a fixed order and nothing is atomic, so results are the same from run to run.

struct float16 { unsigned short bits; };
struct bfloat16 { unsigned short bits; };
typedef float float32;
typedef double float64;

#ifdef __CUDACC__  // Inline PTX, so that compiling needs no CUDA headers.
__device__ inline float half_to_float(unsigned short bits) {
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
  return value;
}
__device__ inline unsigned short float_to_half(float value) {
  unsigned short bits;
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(value));
  return bits;
}
#endif

__device__ inline Real decode(float32 stored) { return stored; }
__device__ inline Real decode(float64 stored) { return stored; }
__device__ inline Real decode(float16 stored) { return half_to_float(stored.bits); }
__device__ inline Real decode(bfloat16 stored) { return __uint_as_float((unsigned)stored.bits << 16); }
__device__ inline void encode(Real value, float32& stored) { stored = value; }
__device__ inline void encode(Real value, float64& stored) { stored = value; }
__device__ inline void encode(Real value, float16& stored) { stored.bits = float_to_half(value); }
__device__ inline void encode(Real value, bfloat16& stored) {
  unsigned bits = __float_as_uint(value);
  stored.bits = value != value ? 0x7FC0 : (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16;
}

// These two mirror the columns in table.py.
struct Tensor { Parameter* parameter; const Gradient* gradient; Real* velocity; Real* master; long long size; };
struct Settings { double rate, momentum, decay, adapt; };
struct Factors { Real momentum, gradient, weight; };
// A block works on one chunk: up to CHUNK elements of one tensor.
struct Chunk { long long tensor, start; };
struct Squares { double weight, gradient; };

#if HAS_MASTER
typedef Real Weight;
__device__ inline Weight* weights_of(const Tensor& tensor) { return tensor.master; }
#else
typedef Parameter Weight;
__device__ inline Weight* weights_of(const Tensor& tensor) { return tensor.parameter; }
#endif

// N neighbouring elements, which move in one instruction.
template <typename T, int N> struct alignas(sizeof(T) * N) Pack { T at[N]; };
template <int N, typename T> __device__ inline Pack<T, N> load(const T* from) { return *(const Pack<T, N>*)from; }
template <int N, typename T> __device__ inline void store(T* to, const Pack<T, N>& pack) { *(Pack<T, N>*)to = pack; }
template <typename T> __device__ inline bool is_aligned(const T* address) {
  return (unsigned long long)address % (4 * sizeof(T)) == 0;
}

// This thread's share of a chunk: packs of four while they fit and are aligned, then single elements.
template <typename Work> __device__ inline void for_chunk(const Tensor& tensor, long long start, Work& work) {
  const int count = tensor.size - start < CHUNK ? tensor.size - start : CHUNK;
  const bool aligned = is_aligned(tensor.parameter) && is_aligned(tensor.gradient) && is_aligned(tensor.velocity) &&
                       is_aligned(tensor.master);
  const int packed = aligned ? count / 4 * 4 : 0;
#pragma unroll 4
  for (int i = 4 * threadIdx.x; i < packed; i += 4 * THREADS) work.template on<4>(tensor, start + i);
  for (int i = packed + threadIdx.x; i < count; i += THREADS) work.template on<1>(tensor, start + i);
}

// Thread 0 gets the block's sums.
template <typename T> __device__ inline Squares block_sum(T weight, T gradient) {
  __shared__ T weights[THREADS], gradients[THREADS];
  weights[threadIdx.x] = weight;
  gradients[threadIdx.x] = gradient;
  for (int half = THREADS / 2; half > 0; half /= 2) {
    __syncthreads();
    if (threadIdx.x < half) {
      weight = weights[threadIdx.x] += weights[threadIdx.x + half];
      gradient = gradients[threadIdx.x] += gradients[threadIdx.x + half];
    }
  }
  return Squares{weight, gradient};
}

struct Squaring {
  Real weight, gradient;
  template <int N> __device__ inline void on(const Tensor& tensor, long long index) {
    const Pack<Weight, N> weights = load<N>(weights_of(tensor) + index);
    const Pack<Gradient, N> gradients = load<N>(tensor.gradient + index);
    for (int k = 0; k < N; ++k) {
      weight += decode(weights.at[k]) * decode(weights.at[k]);
      gradient += decode(gradients.at[k]) * decode(gradients.at[k]);
    }
  }
};

struct Updating {
  Factors factors;
  template <int N> __device__ inline void on(const Tensor& tensor, long long index) {
    Pack<Weight, N> weights = load<N>(weights_of(tensor) + index);
    Pack<Real, N> velocities = load<N>(tensor.velocity + index);
    const Pack<Gradient, N> gradients = load<N>(tensor.gradient + index);
    Pack<Parameter, N> parameters;
    for (int k = 0; k < N; ++k) {
      const Real weight = decode(weights.at[k]);
      Real& velocity = velocities.at[k];
      velocity = factors.momentum * velocity + factors.gradient * decode(gradients.at[k]) + factors.weight * weight;
      encode(weight - velocity, weights.at[k]);
      encode(weight - velocity, parameters.at[k]);
    }
    store<N>(tensor.velocity + index, velocities);
    store<N>(weights_of(tensor) + index, weights);
    if (HAS_MASTER) store<N>(tensor.parameter + index, parameters);
  }
};

extern "C" __global__ void sum_squares(const Tensor* tensors, const Chunk* chunks, Squares* squares) {
  const Chunk chunk = chunks[blockIdx.x];
  const Tensor tensor = tensors[chunk.tensor];
  Squaring squaring = {0, 0};
  for_chunk(tensor, chunk.start, squaring);
  const Squares sums = block_sum(squaring.weight, squaring.gradient);
  if (threadIdx.x == 0) squares[blockIdx.x] = sums;
}

// One block a tensor. Its chunks are first_chunks[tensor] up to first_chunks[tensor + 1].
extern "C" __global__ void find_factors(const Settings* all_settings, const long long* first_chunks,
                                        const Squares* squares, Factors* factors, double eta, double epsilon,
                                        double rescale, int trust_clip) {
  Squares sums = {0, 0};
  for (long long i = first_chunks[blockIdx.x] + threadIdx.x; i < first_chunks[blockIdx.x + 1]; i += THREADS) {
    sums.weight += squares[i].weight;
    sums.gradient += squares[i].gradient;
  }
  sums = block_sum(sums.weight, sums.gradient);
  if (threadIdx.x != 0) return;
  const Settings settings = all_settings[blockIdx.x];
  double rate = settings.rate;
  if (settings.adapt != 0) {
    const double weight = sqrt(sums.weight), gradient = sqrt(sums.gradient);
    const double trust =
        weight == 0 || gradient == 0 ? 1 : eta * weight / (gradient * rescale + settings.decay * weight + epsilon);
    rate = !trust_clip ? rate * trust : rate < trust ? rate : trust;
  }
  factors[blockIdx.x] = Factors{(Real)settings.momentum, (Real)(rate * rescale), (Real)(rate * settings.decay)};
}

extern "C" __global__ void update(const Tensor* tensors, const Chunk* chunks, const Factors* factors) {
  // Backwards, to begin with what sum_squares read last and the cache may still hold.
  const Chunk chunk = chunks[gridDim.x - 1 - blockIdx.x];
  const Tensor tensor = tensors[chunk.tensor];
  Updating updating = {factors[chunk.tensor]};
  for_chunk(tensor, chunk.start, updating);
}
