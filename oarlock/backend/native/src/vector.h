// One vector register of the instruction set that is being built, by GCC's vector extensions.
#pragma once

#include <stdint.h>
#include <string.h>
#ifdef __x86_64__
#include <immintrin.h>
#endif

#define INLINE inline __attribute__((always_inline))
#define INLINED __attribute__((always_inline))
#define UNROLL _Pragma("GCC unroll 36")

using Index = int64_t;

#if defined(__AVX512F__)
constexpr Index LANES = 16;
#define LOW_HALVES 0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23
#define HIGH_HALVES 8, 24, 9, 25, 10, 26, 11, 27, 12, 28, 13, 29, 14, 30, 15, 31
#define LANE_NUMBERS 0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15
#elif defined(__AVX2__)
constexpr Index LANES = 8;
#define LOW_HALVES 0, 8, 1, 9, 2, 10, 3, 11
#define HIGH_HALVES 4, 12, 5, 13, 6, 14, 7, 15
#define LANE_NUMBERS 0, 1, 2, 3, 4, 5, 6, 7
#else
constexpr Index LANES = 4;
#define LOW_HALVES 0, 4, 1, 5
#define HIGH_HALVES 2, 6, 3, 7
#define LANE_NUMBERS 0, 1, 2, 3
#endif

typedef float Vec __attribute__((vector_size(4 * LANES)));
typedef int32_t Ints __attribute__((vector_size(4 * LANES)));
typedef uint32_t Bits __attribute__((vector_size(4 * LANES)));
typedef float Unaligned __attribute__((vector_size(4 * LANES), aligned(4)));

#ifdef __clang__
#define SHUFFLE(a, b, lanes) __builtin_shufflevector(a, b, lanes)
#else
#define SHUFFLE(a, b, lanes) __builtin_shuffle(a, b, Ints{lanes})
#endif

constexpr float INFINITE = __builtin_inff();

constexpr Index min(Index a, Index b) { return a < b ? a : b; }
constexpr Index max(Index a, Index b) { return a < b ? b : a; }
constexpr Index clamp(Index a, Index low, Index high) { return max(low, min(a, high)); }
constexpr Index ceil_div(Index a, Index b) { return (a + b - 1) / b; }
constexpr Index round_up(Index a, Index b) { return ceil_div(a, b) * b; }

INLINE Vec splat(float x) { return x - Vec{}; }
INLINE Vec load(const float* from) { return *(const Unaligned*)from; }
INLINE void store(float* to, Vec v) { *(Unaligned*)to = v; }

// For a loop through arrays that computes too much for the processor to look far ahead by itself.
// An array may be null.
template <class... Arrays>
INLINE void fetch_ahead(Index at, Arrays... arrays) {
  ((arrays ? __builtin_prefetch(arrays + at + 768) : void()), ...);
}

// True in the first `count` lanes.
INLINE Ints first_lanes(Index count) { return Ints{LANE_NUMBERS} < int32_t(min(count, LANES)); }

// AddressSanitizer does not see masked accesses, so it is shown their first and last lanes.
template <class Number>
INLINE Number* shown(Number* at, [[maybe_unused]] Index count) {
#ifdef __SANITIZE_ADDRESS__
  if (count > 0) (void)+*(volatile Number*)at, (void)+*(volatile Number*)(at + min(count, LANES) - 1);
#endif
  return at;
}

// These touch the first `count` lanes alone, which is not negative. Loading zeroes the others.
#if defined(__AVX512F__)
struct Lanes {
  __mmask16 mask;

  Lanes() = default;
  INLINE Lanes(Index count) : mask((1u << min(count, LANES)) - 1) {}
};
INLINE Vec load(const float* from, Lanes count) {
  return _mm512_maskz_loadu_ps(count.mask, shown(from, __builtin_popcount(count.mask)));
}
INLINE void store(float* to, Vec v, Lanes count) {
  _mm512_mask_storeu_ps(shown(to, __builtin_popcount(count.mask)), count.mask, v);
}
#elif defined(__AVX2__)
using Lanes = Index;
INLINE Vec load(const float* from, Index count) {
  if (count >= LANES) return load(from);
  return _mm256_maskload_ps(shown(from, count), (__m256i)first_lanes(count));
}
INLINE void store(float* to, Vec v, Index count) {
  if (count >= LANES) return store(to, v);
  _mm256_maskstore_ps(shown(to, count), (__m256i)first_lanes(count), v);
}
#else
using Lanes = Index;
INLINE Vec load(const float* from, Index count) {
  if (count >= LANES) return load(from);
  return Vec{count > 0 ? from[0] : 0, count > 1 ? from[1] : 0, count > 2 ? from[2] : 0, 0};
}
INLINE void store(float* to, Vec v, Index count) {
  if (count >= LANES) return store(to, v);
  for (Index i = 0; i < count; i++) to[i] = v[i];
}
#endif

// Numbers of 8 or 16 bits, each in the low bits of a lane. GCC would widen them one by one.
template <class Number>
INLINE Bits load_widened(const Number* from, Index count) {
#if defined(__AVX512F__)
  __mmask16 mask = Lanes(count).mask;
  shown(from, count);
  if (sizeof(Number) == 1) return (Bits)_mm512_cvtepu8_epi32(_mm_maskz_loadu_epi8(mask, from));
  return (Bits)_mm512_cvtepu16_epi32(_mm256_maskz_loadu_epi16(mask, from));
#else
#ifdef __AVX2__
  if (count >= LANES) {
    if (sizeof(Number) == 1) return (Bits)_mm256_cvtepu8_epi32(_mm_loadl_epi64((__m128i*)from));
    return (Bits)_mm256_cvtepu16_epi32(_mm_loadu_si128((__m128i*)from));
  }
#endif
  Bits wide = {};
  UNROLL for (Index i = 0; i < LANES; i++) wide[i] = i < count ? from[i] : 0;
  return wide;
#endif
}

INLINE void copy(float* to, const float* from, Index count) {
  for (Index i = 0; i < count; i += LANES) store(to + i, load(from + i, count - i), count - i);
}

INLINE void add(float* to, const float* from, Index count) {
  Index i = 0;
  for (; i + LANES <= count; i += LANES) store(to + i, load(to + i) + load(from + i));
  if (Index rest = count - i) store(to + i, load(to + i, rest) + load(from + i, rest), rest);
}

INLINE void fill(float* to, float value, Index count) {
  for (Index i = 0; i < count; i += LANES) store(to + i, splat(value), count - i);
}

INLINE bool is_zero(const float* from, Index count) {
  for (Index i = 0; i < count; i += LANES) {
    Ints others = load(from + i, count - i) != 0;
#if defined(__AVX512F__)
    if (_mm512_test_epi32_mask((__m512i)others, (__m512i)others)) return false;
#elif defined(__AVX2__)
    if (_mm256_movemask_ps((__m256)others)) return false;
#else
    if (others[0] | others[1] | others[2] | others[3]) return false;
#endif
  }
  return true;
}

// A NaN in either gives a NaN.
INLINE Vec maximum(Vec a, Vec b) { return ((a > b) | (a != a)) ? a : b; }

INLINE Vec sqrt(Vec x) {
#if defined(__AVX512F__)
  return _mm512_sqrt_ps(x);
#elif defined(__AVX2__)
  return _mm256_sqrt_ps(x);
#else
  UNROLL for (int i = 0; i < LANES; i++) x[i] = __builtin_sqrtf(x[i]);
  return x;
#endif
}

INLINE Vec relu(Vec x) { return x < 0 ? Vec{} : x; }

template <class Combine>
INLINE float across_lanes(Vec v, Combine combine) {
  UNROLL for (int n = LANES; n > 1; n /= 2) {
    v = combine(SHUFFLE(v, v, LOW_HALVES), SHUFFLE(v, v, HIGH_HALVES));
  }
  return v[0];
}

INLINE float sum(Vec v) {
  return across_lanes(v, [](Vec a, Vec b) { return a + b; });
}

INLINE void transpose(Vec (&rows)[LANES]) {
  UNROLL for (int n = LANES; n > 1; n /= 2) {
    Vec zipped[LANES];
    UNROLL for (int i = 0; i < LANES / 2; i++) {
      zipped[2 * i] = SHUFFLE(rows[i], rows[i + LANES / 2], LOW_HALVES);
      zipped[2 * i + 1] = SHUFFLE(rows[i], rows[i + LANES / 2], HIGH_HALVES);
    }
    UNROLL for (int i = 0; i < LANES; i++) rows[i] = zipped[i];
  }
}

// Within 2 units of the last place. It is 0 below -87.3, and stops growing at 88.3.
INLINE Vec exp(Vec x) {
  Ints vanishes = x < -87.3f;
  x = x > 88.3f ? splat(88.3f) : x;
  // Adding 1.5 * 2^23 rounds to a whole number, and leaves that in the low bits.
  Vec shifted = x * 1.44269504f + 12582912.0f, whole = shifted - 12582912.0f;
  Vec r = x - whole * 0.693359375f + whole * 2.12194440e-4f;
  Vec series = r * (1.0f / 5040) + 1.0f / 720;
  series = (((series * r + 1.0f / 120) * r + 1.0f / 24) * r + 1.0f / 6) * r + 0.5f;
  series = (series * r + 1) * r + 1;
  return vanishes ? Vec{} : series * (Vec)(((Bits)shifted + 127) << 23);
}

INLINE Vec sigmoid(Vec x) { return 1 / (1 + exp(-x)); }
