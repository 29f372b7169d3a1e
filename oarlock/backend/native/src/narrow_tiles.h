// Products with one vector of columns. A tile of those would wait for its loads, so here each takes
// two values: those of two depths or, if the left factor is transposed, those of two rows.
#pragma once

#include "tiles.h"

// The left factor and the result have room for a multiple of so many rows.
constexpr Index NARROW_ROWS = 16;

// As `multiply`, for whole vectors of columns and no bias. Its rounding depends on `columns`.
INLINE void multiply_whole(Index rows, Index columns, Index depth, Left a, Right b, Result c) {
#ifdef __AVX512F__
  auto narrow = [=](auto is_transposed) INLINED {
    for (Index top = 0; top < rows; top += is_transposed() ? 16 : 8) {
      Vec sums[8][2] = {};
      const float *left = a.data + top * a.row_step, *right = b.data;
      for (Index k = 0, step = is_transposed() ? 1 : 2; k < depth; k += step) {
        Vec one = load(right), other = is_transposed() ? one : load(right + b.row_step);
        Vec low = _mm512_unpacklo_ps(one, other), high = _mm512_unpackhi_ps(one, other);
        UNROLL for (int m = 0; m < 8; m++) {
          double both;
          memcpy(&both, left + (is_transposed() ? 2 * m : m * a.row_step), 8);
          Vec pair = (Vec)_mm512_set1_pd(both);
          sums[m][0] += pair * low, sums[m][1] += pair * high;
        }
        left += step * a.step, right += step * b.row_step;
      }
      float* to = c.data + top * c.row_step;
      auto put = [&](Vec sum) INLINED { store(to, c.adds ? sum + load(to) : sum), to += c.row_step; };
      UNROLL for (int m = 0; m < 8; m++) {
        Vec first = _mm512_shuffle_ps(sums[m][0], sums[m][1], 0x88);
        Vec second = _mm512_shuffle_ps(sums[m][0], sums[m][1], 0xDD);
        is_transposed() ? (put(first), put(second)) : put(first + second);
      }
    }
  };
  if (columns == LANES && a.step != 1) return narrow([] { return true; });
  if (columns == LANES && depth % 2 == 0) return narrow([] { return false; });
#endif
  multiply(rows, columns, depth, a, b, c);
}
