// What all kernels share: dtypes, loads, stores, chunks and sums. cuda_source.py defines the names in capitals, and
// Real, Parameter, Gradient and Output. Sums have a fixed order and nothing is atomic, so each run gives the same.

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
// Add a nudge below 2^16 to the bits, and cut off the lower half.
__device__ inline unsigned short cut_to_bfloat16(float value, unsigned nudge) {
  return value != value ? 0x7FC0 : (__float_as_uint(value) + nudge) >> 16;
}
__device__ inline void encode(Real value, bfloat16& stored) {
  stored.bits = cut_to_bfloat16(value, 0x7FFF + ((__float_as_uint(value) >> 16) & 1));
}

// A row of the table in arguments.py. A state is of Real or of bfloat16.
struct Tensor {
  long long size, clip_set, adapts;
  long long key, start, offset, span, gap;
  const Gradient* gradient;
  Output* output;
  Real* average;
  Parameter* parameter;
  Real* master;
  Real* states[MOST_STATES];
};
// A block works on one chunk: up to CHUNK elements of one tensor.
struct Chunk { long long tensor, start; };
struct Squares { double first, second; };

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
  bool aligned = is_aligned(tensor.parameter) && is_aligned(tensor.gradient) && is_aligned(tensor.master) &&
                 is_aligned(tensor.average) && is_aligned(tensor.output);
  for (int s = 0; s < MOST_STATES; ++s) aligned = aligned && is_aligned(tensor.states[s]);
  const int packed = aligned ? count / 4 * 4 : 0;
#pragma unroll 4
  for (int i = 4 * threadIdx.x; i < packed; i += 4 * THREADS) work.template on<4>(tensor, start + i);
  for (int i = packed + threadIdx.x; i < count; i += THREADS) work.template on<1>(tensor, start + i);
}

// Thread 0 gets the block's sums.
__device__ inline Squares block_sum(Squares sums) {
  __shared__ Squares all[THREADS];
  all[threadIdx.x] = sums;
  for (int half = THREADS / 2; half > 0; half /= 2) {
    __syncthreads();
    if (threadIdx.x < half) {
      sums.first += all[threadIdx.x + half].first;
      sums.second += all[threadIdx.x + half].second;
      all[threadIdx.x] = sums;
    }
  }
  return sums;
}

// Thread 0 gets the sums of the chunks from first_chunks[blockIdx.x] up to first_chunks[blockIdx.x + 1].
__device__ inline Squares sum_of_chunks(const long long* first_chunks, const Squares* squares) {
  Squares sums = {0, 0};
  const long long stop = first_chunks[blockIdx.x + 1];
#pragma unroll 8
  for (long long i = first_chunks[blockIdx.x] + threadIdx.x; i < stop; i += THREADS) {
    sums.first += squares[i].first;
    sums.second += squares[i].second;
  }
  return block_sum(sums);
}

// In double, as the square of a float overflows at 1e19.
__device__ inline double squared(double value) { return value * value; }
