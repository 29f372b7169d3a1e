// The least and the greatest of some finite values.
#pragma once

#include "vector.h"

struct Range {
  float low, high;

  // It is false for a NaN too.
  bool is_finite() const { return low > -INFINITE && high < INFINITE && low <= high; }
  bool has_zero() const { return low <= 0 && high >= 0; }
};

// Lane by lane. The order in which values come changes nothing.
struct Extremes {
  Vec low = splat(INFINITE), high = splat(-INFINITE);

  INLINE void add(Vec lows, Vec highs) {
    low = lows < low ? lows : low, high = highs > high ? highs : high;
  }
  Range range() const {
    return {across_lanes(low, [](Vec a, Vec b) { return a < b ? a : b; }),
            across_lanes(high, [](Vec a, Vec b) { return a > b ? a : b; })};
  }
};
