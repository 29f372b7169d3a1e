// Leaving the rows of zeros out of a product with a gradient. Padding tokens have such rows, and so
// does whatever else a cost does not depend on.
#pragma once

#include <stdlib.h>

#include "call.h"

class NonzeroRows {
 public:
  ~NonzeroRows() { free(places_); }

  // Whether enough rows of `gradient` can be left out. Zero times infinity is NaN, so what they
  // would be multiplied with must be finite: all of `other`, or if `is_paired` its same rows.
  bool find(Call& call, const Buffer& gradient, const Buffer& other, bool is_paired) {
    rows_ = gradient.shape[0];
    Index width = gradient.shape[1], zeros = 0;
    if (gradient.type != XLA_FFI_DataType_F32) return false;
    const float* values = gradient;
    for (Index row = 0; row < rows_; row++) zeros += values[row * width] == 0;
    if (zeros < rows_ / 8) return false;
    places_ = (Index*)malloc(2 * rows_ * sizeof(Index));
    if (!call.require(places_, "Out of memory for the rows of a product.")) return false;
    is_kept_ = places_ + rows_;
    in_bands(call, rows_, width, [&](Index row) {
      is_kept_[row] = row == 0 || !is_zero(values + row * width, width) ||
                      (is_paired && !is_finite(other, row));
    });
    for (Index row = 0; row < rows_; row++) {
      if (is_kept_[row]) places_[count_++] = row;
    }
    bool skips = rows_ - count_ >= max(1, rows_ / 8);
    if (skips && !is_paired) {
      in_bands(call, other.shape[0], other.shape[1], [&](Index row) {
        if (!is_finite(other, row)) __atomic_store_n(&skips, false, __ATOMIC_RELAXED);
      });
    }
    return skips;
  }

  const Index* places() const { return places_; }
  // The first row is always among them.
  Index count() const { return count_; }

  // They get zeros, or the rows of any addend.
  void clear_others(Call& call, float* matrix, const float* addend, Index width) const {
    in_bands(call, rows_, width, [&](Index row) {
      if (is_kept_[row]) return;
      Index at = row * width;
      addend ? copy(matrix + at, addend + at, width) : fill(matrix + at, 0, width);
    });
  }

 private:
  template <class Body>
  static void in_bands(Call& call, Index rows, Index width, Body body) {
    constexpr Index BAND = 64;
    call.parallel(ceil_div(rows, BAND), rows * width / 4, [&](Index task, Index) {
      for (Index row = task * BAND; row < min(rows, (task + 1) * BAND); row++) body(row);
    });
  }

  static bool is_finite(const Buffer& matrix, Index row) {
    Vec found = {};
    for (Index width = matrix.shape[1], at = row * width, end = at + width; at < end; at += LANES) {
      Vec some = matrix.type == XLA_FFI_DataType_F32
                     ? load((const float*)matrix.data + at, end - at)
                     : (Vec)(load_widened((const uint16_t*)matrix.data + at, end - at) << 16);
      found = some - some == 0 ? found : splat(1);
    }
    return sum(found) == 0;
  }

  Index rows_ = 0, count_ = 0, *places_ = nullptr, *is_kept_ = nullptr;
};
