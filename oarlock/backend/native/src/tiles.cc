#include "tiles.h"

namespace {

// Enough sums to hide the latency of an addition, and no more rows than there are pointers for.
template <int VECTORS>
constexpr int TILE_ROWS = VECTORS == PANEL_VECTORS ? 6 : 8;

template <bool PAIRS>
INLINE Vec multiply_add(Vec sum, Vec a, Vec b) {
#ifdef __AVX512BF16__
  if (PAIRS) return _mm512_dpbf16_ps(sum, (__m512bh)a, (__m512bh)b);
#endif
  return sum + a * b;
}

struct Strided {
  Left left;
  Index length;

  INLINE const float* row(Index m) const { return left.data + m * left.row_step; }
  INLINE Index runs() const { return 1; }
  INLINE Index start(Index) const { return 0; }
  INLINE Index step() const { return left.step; }
};

struct Indirect {
  Gathered left;
  Index length;

  INLINE const float* row(Index m) const { return left.data + left.rows[m]; }
  INLINE Index runs() const { return left.runs; }
  INLINE Index start(Index run) const { return left.starts[run]; }
  INLINE Index step() const { return left.step; }
};

// The columns from `first` on, in `panels` tiles of VECTORS. The last vector has `last` lanes.
// A tile that hangs over the last row computes that row again, and does not store it.
template <int VECTORS, bool PAIRS, int ROWS = TILE_ROWS<VECTORS>, class Rows, class Place>
__attribute__((noinline)) void strips(Index rows, Index first, Index panels, Index last,
                                      const Rows a, const Right b, const Result c, Place place,
                                      Index top = 0) {
  for (; top < rows; top += ROWS) {
    // The last rows may waste less in lower tiles.
    if constexpr (ROWS == 6) {
      if (Index left = rows - top; left <= 4 || left == 7 || left == 8) {
        return strips<VECTORS, PAIRS, 4>(rows, first, panels, last, a, b, c, place, top);
      }
    }
    const float* row[ROWS];
    UNROLL for (int m = 0; m < ROWS; m++) row[m] = a.row(min(top + m, rows - 1));
    for (Index column = first; column < first + panels * PANEL; column += PANEL) {
      Vec sums[ROWS][VECTORS];
      UNROLL for (int m = 0; m < ROWS; m++) {
        UNROLL for (int v = 0; v < VECTORS; v++) sums[m][v] = Vec{};
      }
      // The result's lines come from far away, while the sums are made.
      if (VECTORS > 1 && a.length > 64) {
        UNROLL for (int m = 0; m < ROWS; m++) {
          const float* to = c.data + place(min(top + m, rows - 1)) + column;
          UNROLL for (int at = 0; at < VECTORS * LANES; at += 16) {
            __builtin_prefetch(to + at, 1);
            if (c.to_addend) __builtin_prefetch(to + at + c.to_addend);
          }
        }
      }
      const float* right = b.data + column / PANEL * b.panel_step;
      for (Index run = 0; run < a.runs(); run++) {
        Index at = a.start(run);
        const float* end = right + a.length * b.row_step;
        do {
          Vec factors[VECTORS];
          UNROLL for (int v = 0; v < VECTORS; v++) factors[v] = load(right + v * LANES);
          UNROLL for (int m = 0; m < ROWS; m++) {
            // As bits, since a pair of bfloat16s may look like a subnormal number.
            uint32_t bits;
            memcpy(&bits, row[m] + at, 4);
            Vec value = PAIRS ? (Vec)(bits + Bits{}) : splat(row[m][at]);
            UNROLL for (int v = 0; v < VECTORS; v++) {
              sums[m][v] = multiply_add<PAIRS>(sums[m][v], value, factors[v]);
            }
          }
          at += a.step();
        } while ((right += b.row_step) != end);
      }
      auto finish = [&](auto lanes, auto addend) INLINED {
        UNROLL for (int m = 0; m < ROWS; m++) {
          if (top + m >= rows) break;
          float* to = c.data + place(top + m) + column;
          UNROLL for (int v = 0; v < VECTORS; v++) {
            store(to + v * LANES, addend(sums[m][v], to, v * LANES, lanes(v)), lanes(v));
          }
        }
      };
      auto with = [&](auto lanes) INLINED {
        if (c.adds) {
          finish(lanes, [](Vec sum, const float* to, Index at, Index count) INLINED {
            return sum + load(to + at, count);
          });
        } else if (c.to_addend) {
          finish(lanes, [&](Vec sum, const float* to, Index at, Index count) INLINED {
            if (c.bias) sum += load(c.bias + column + at, count);
            return sum + load(to + at + c.to_addend, count);
          });
        } else if (c.bias) {
          finish(lanes, [&](Vec sum, const float*, Index at, Index count) INLINED {
            return sum + load(c.bias + column + at, count);
          });
        } else {
          finish(lanes, [](Vec sum, const float*, Index, Index) INLINED { return sum; });
        }
      };
      with([&](int v) INLINED { return v == VECTORS - 1 ? last : LANES; });
    }
  }
}

template <bool PAIRS, int VECTORS = PANEL_VECTORS, class Rows, class Place>
void last_strips(Index rows, Index first, Index width, const Rows& a, Right b, Result c,
                 Place place) {
  if (Index last = width - (VECTORS - 1) * LANES; last > 0) {
    strips<VECTORS, PAIRS>(rows, first, 1, last, a, b, c, place);
  } else if constexpr (VECTORS > 1) {
    last_strips<PAIRS, VECTORS - 1>(rows, first, width, a, b, c, place);
  }
}

template <bool PAIRS, class Rows, class Place>
void all_strips(Index rows, Index columns, const Rows& a, Right b, Result c, Place place) {
  Index panels = columns / PANEL;
  if (panels) strips<PANEL_VECTORS, PAIRS>(rows, 0, panels, LANES, a, b, c, place);
  last_strips<PAIRS>(rows, panels * PANEL, columns % PANEL, a, b, c, place);
}

struct EveryRow {
  Index step;

  INLINE Index operator()(Index m) const { return m * step; }
};

}  // namespace

void multiply(Index rows, Index columns, Index depth, Left a, Right b, Result c) {
  all_strips<false>(rows, columns, Strided{a, depth}, b, c, EveryRow{c.row_step});
}

void multiply(Index rows, Index columns, const Gathered& a, Right b, Result c) {
  all_strips<false>(rows, columns, Indirect{a, a.length}, b, c, EveryRow{c.row_step});
}

void multiply_pairs(Index rows, Index columns, Index depth, Left a, Right b, Result c) {
  all_strips<HAS_BFLOAT16>(rows, columns, Strided{a, depth}, b, c, EveryRow{c.row_step});
}

void multiply_scattered(Index rows, Index columns, Index depth, Left a, Right b, Result c,
                        const Index* places, bool is_in_pairs) {
  auto place = [places, step = c.row_step](Index m) { return places[m] * step; };
  if (is_in_pairs) return all_strips<HAS_BFLOAT16>(rows, columns, Strided{a, depth}, b, c, place);
  all_strips<false>(rows, columns, Strided{a, depth}, b, c, place);
}
