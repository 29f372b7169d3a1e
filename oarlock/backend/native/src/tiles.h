// Matrix products on one thread, a tile of registers at a time. Every kernel's arithmetic ends here.
#pragma once

#include "vector.h"

// A tile is this many vectors wide at most, and the right factor is read in panels of that width.
constexpr Index PANEL_VECTORS = LANES == 8 ? 2 : 4;
constexpr Index PANEL = PANEL_VECTORS * LANES;

#ifdef __AVX512BF16__
constexpr bool HAS_BFLOAT16 = true;
#else
constexpr bool HAS_BFLOAT16 = false;
#endif

// The left factor: value k of row m is at `data[m * row_step + k * step]`.
struct Left {
  const float* data;
  Index row_step, step = 1;
};

// The right factor. Rows are read in whole vectors, so each is readable up to a multiple of LANES.
struct Right {
  const float* data;
  Index row_step, panel_step = PANEL;
};

// Where a product goes. It is added to `bias` and the addend, or with `adds` to what is there.
struct Result {
  float* data;
  Index row_step;
  bool adds = false;
  const float* bias = nullptr;
  // Unless 0, how far beyond each place of the result the addend's value lies.
  Index to_addend = 0;
};

// A left factor that lies scattered in an image. A row is `runs` runs of `length` values, and
// value k of run r of row m is at `data[rows[m] + starts[r] + k * step]`.
struct Gathered {
  const float* data;
  const Index *rows, *starts;
  Index runs, length, step;
};

// c[rows, columns] = a[rows, depth] @ b[depth, columns]. Each sum is taken in the order of depth.
void multiply(Index rows, Index columns, Index depth, Left a, Right b, Result c);
void multiply(Index rows, Index columns, const Gathered& a, Right b, Result c);
// The same where each float of the factors is a pair of bfloat16s. It needs HAS_BFLOAT16.
void multiply_pairs(Index rows, Index columns, Index depth, Left a, Right b, Result c);
// Row m of the product is row `places[m]` of `c`. Rows that are added to may overlap.
void multiply_scattered(Index rows, Index columns, Index depth, Left a, Right b, Result c,
                        const Index* places, bool is_in_pairs = false);

// A factor as it is stored. Its lines are the left factor's rows, or the right factor's columns.
struct Stored {
  const void* data;
  Index line_step, depth_step;  // One of them is 1.
  bool is_bfloat16 = false;
  // Its values count as the nearest bfloat16s. With HAS_BFLOAT16 they are packed in pairs.
  bool is_rounded = false;
  // If given, only these count. Its values adjoin along the other axis.
  const Index *lines = nullptr, *depths = nullptr;

  Stored from(Index line, Index depth) const {
    Stored moved = *this;
    if (lines) moved.lines += line, line = 0;
    if (depths) moved.depths += depth, depth = 0;
    moved.data = (const char*)data + (line * line_step + depth * depth_step) * (is_bfloat16 ? 2 : 4);
    return moved;
  }
  Index packed_depth(Index depth) const {
    return is_rounded && HAS_BFLOAT16 ? ceil_div(depth, 2) : depth;
  }
};

constexpr Index panel_width(Index columns) { return min(PANEL, round_up(columns, LANES)); }
constexpr Index packed_size(Index columns, Index depth) {
  return round_up(columns, panel_width(columns)) * depth;
}
// What `pack_right` leaves at `data`.
constexpr Right packed(const float* data, Index columns, Index depth) {
  return {data, panel_width(columns), PANEL * depth};
}

// Lays a right factor out panel by panel, in `packed_size` floats.
Right pack_right(float* to, Stored b, Index columns, Index depth);
// Lays a left factor out row by row. `row_step` is a multiple of LANES.
void pack_left(float* to, Index row_step, Stored a, Index rows, Index depth);
