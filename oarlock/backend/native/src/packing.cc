// Copying the factors of a product into the layouts that the tiles read.
#include "tiles.h"

namespace {

INLINE Vec to_bfloat16(Vec x) {
  Bits bits = (Bits)x, nearest_even = (bits + 0x7FFF + (bits >> 16 & 1)) & 0xFFFF0000;
  return x == x ? (Vec)nearest_even : x;
}

// It reads a factor as packed floats, each of which is one value or a pair.
template <bool IS_BFLOAT16, bool IS_ROUNDED>
struct Reader {
  static constexpr bool PAIRS = IS_ROUNDED && HAS_BFLOAT16;
  Stored stored;
  Index lines, depth;

  INLINE Vec values(Index at, Index count) const {
    if (IS_BFLOAT16) return (Vec)(load_widened((const uint16_t*)stored.data + at, count) << 16);
    Vec found = load((const float*)stored.data + at, count);
    return IS_ROUNDED && !PAIRS ? to_bfloat16(found) : found;
  }

  INLINE Index line_start(Index line) const {
    return (stored.lines ? stored.lines[min(line, lines - 1)] : line) * stored.line_step;
  }
  INLINE Index depth_start(Index d) const {
    return (stored.depths ? stored.depths[min(d, depth - 1)] : d) * stored.depth_step;
  }

  // Rows that lie pages apart are beyond the processor's own prefetcher.
  INLINE void prefetch(Index line, Index k) const {
    UNROLL for (int half = 0; half <= PAIRS; half++) {
      Index d = (PAIRS + 1) * k + half * (stored.depth_step == 1 ? LANES : 1);
      Index at = depth_start(d) + line_start(line);
      __builtin_prefetch((const char*)stored.data + at * (IS_BFLOAT16 ? 2 : 4));
    }
  }

  // One line, from packed depth k on.
  INLINE Vec along(Index line, Index k) const {
    if (line >= lines) return Vec{};
    Index at = line_start(line);
#ifdef __AVX512BF16__
    if (PAIRS) {
      Vec high = values(at + 2 * k + LANES, max(0, depth - 2 * k - LANES));
      return (Vec)_mm512_cvtne2ps_pbh(high, values(at + 2 * k, depth - 2 * k));
    }
#endif
    return values(at + k, depth - k);
  }

  // Packed depth k, from one line on.
  INLINE Vec across(Index line, Index k) const {
    auto at_depth = [&](Index d) INLINED {
      return d < depth ? values(depth_start(d) + line, lines - line) : Vec{};
    };
#ifdef __AVX512BF16__
    if (PAIRS) {
      Bits order = (Bits)Ints{LANE_NUMBERS} * 0x10001 + uint32_t(LANES << 16);
      __m512bh halves = _mm512_cvtne2ps_pbh(at_depth(2 * k + 1), at_depth(2 * k));
      return (Vec)_mm512_permutexvar_epi16((__m512i)order, (__m512i)halves);
    }
#endif
    return at_depth(k);
  }
};

template <class Use>
void with_reader(Stored stored, Index lines, Index depth, Use use) {
  if (stored.is_bfloat16 && stored.is_rounded) return use(Reader<true, true>{stored, lines, depth});
  if (stored.is_bfloat16) return use(Reader<true, false>{stored, lines, depth});
  if (stored.is_rounded) return use(Reader<false, true>{stored, lines, depth});
  use(Reader<false, false>{stored, lines, depth});
}

}  // namespace

Right pack_right(float* to, Stored b, Index columns, Index depth) {
  Index height = b.packed_depth(depth), width = panel_width(columns);
  with_reader(b, columns, depth, [=](const auto reader) {
    auto place = [=](Index column, Index k) INLINED {
      return to + column / PANEL * PANEL * height + k * width + column % PANEL;
    };
    if (b.line_step == 1) {
      for (Index k = 0; k < height; k++) {
        for (Index column = 0; column < columns; column += LANES) {
          reader.prefetch(column, k + 8);
          store(place(column, k), reader.across(column, k));
        }
      }
      return;
    }
    for (Index column = 0; column < columns; column += LANES) {
      for (Index k = 0; k < height; k += LANES) {
        Vec block[LANES];
        UNROLL for (int i = 0; i < LANES; i++) block[i] = reader.along(column + i, k);
        transpose(block);
        UNROLL for (int i = 0; i < LANES; i++) {
          if (k + i < height) store(place(column, k + i), block[i]);
        }
      }
    }
  });
  return packed(to, columns, height);
}

void pack_left(float* to, Index row_step, Stored a, Index rows, Index depth) {
  Index width = a.packed_depth(depth);
  with_reader(a, rows, depth, [=](const auto reader) {
    if (a.depth_step == 1) {
      for (Index row = 0; row < rows; row++) {
        for (Index k = 0; k < width; k += LANES) {
          reader.prefetch(row + 2, k);
          store(to + row * row_step + k, reader.along(row, k));
        }
      }
      return;
    }
    for (Index k = 0; k < width; k += LANES) {
      for (Index row = 0; row < rows; row += LANES) {
        Vec block[LANES];
        UNROLL for (int i = 0; i < LANES; i++) {
          reader.prefetch(row + 4 * LANES, k + i);
          block[i] = reader.across(row, k + i);
        }
        transpose(block);
        UNROLL for (int i = 0; i < LANES; i++) {
          if (row + i < rows) store(to + (row + i) * row_step + k, block[i]);
        }
      }
    }
  });
}
