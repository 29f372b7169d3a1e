// Moving the tiles of images to Winograd's 36 points, and back.
#pragma once

#include "narrow_tiles.h"
#include "winograd_transforms.h"

namespace {

using namespace winograd;

constexpr Index POINTS = 36;

// Images, and where the first tile starts in them.
struct Images {
  float* data;
  Index height, width, channels, top = 0, left = 0;
};

// 36 matrices. An odd number of cache lines lies between two, so that they share no set.
struct Points {
  float* data;
  Index row_step, step;

  Points(float* data, Index rows, Index columns)
      : data(data),
        row_step(round_up(columns, LANES)),
        step(round_up(rows, NARROW_ROWS) * row_step + 16) {}
  Index size() const { return POINTS * step; }
  float* at(Index point) const { return data + point * step; }
};

struct Tiling {
  Index side, down, across, count;

  Tiling(Index side, Index samples, const Images& results)
      : side(side),
        down(ceil_div(results.height, side)),
        across(ceil_div(results.width, side)),
        count(samples * down * across) {}

  // The start of a row of pixels, counted from a tile's top.
  const float* line(Index tile, Index below, const Images& images) const {
    Index y = clamp(tile / across % down * side + images.top + below, 0, images.height);
    return images.data + (tile / (down * across) * images.height + y) * images.width * images.channels;
  }

  // `visit(tile, its corner, which of its rows and which of its columns exist, as bits)`.
  template <int SIZE, class Visit>
  INLINE void each(Index first, Index tiles, const Images& images, Visit visit) const {
    auto inside = [](Index start, Index length) INLINED {
      return unsigned(1 << clamp(length - start, 0, SIZE)) - (1 << clamp(-start, 0, SIZE));
    };
    Index sample = first / (down * across), row = first / across % down, column = first % across;
    for (Index tile = 0; tile < tiles; tile++) {
      Index y = side * row + images.top, x = side * column + images.left;
      visit(tile, images.data + ((sample * images.height + y) * images.width + x) * images.channels,
            inside(y, images.height), inside(x, images.width));
      if (++column == across) column = 0, row++;
      if (row == down) row = 0, sample++;
    }
  }
};

// Steps through memory. Left to itself, the compiler works out all 36 places ahead, and spills them.
struct Walk {
  float* place;
  Index step;

  INLINE float* next() {
    float* now = place;
    place += step;
    asm("" : "+r"(place));
    return now;
  }
};

// A tile's pixels row by row, with no branch. A row that does not exist is the `spare` vector.
template <int SIZE>
struct Square {
  float *line, *spare;
  Index line_step, pixel_step;
  unsigned rows;
  Lanes lanes[SIZE];
  Walk row;

  INLINE Square(const Images& images, float* corner, float* spare, unsigned rows, unsigned columns,
                Index count)
      : line(corner), spare(spare), line_step(images.width * images.channels),
        pixel_step(images.channels), rows(rows) {
    UNROLL for (int j = 0; j < SIZE; j++) lanes[j] = count * (columns >> j & 1);
  }

  INLINE float* next(int i, int j) {
    if (j == 0) {
      Index exists = rows >> i & 1;
      row = {exists ? line : spare, exists * pixel_step}, line += line_step;
    }
    return row.next();
  }
};

alignas(64) const float ZEROS[LANES] = {};

// A function of its own has all the registers.
template <class Transform, bool IS_WHOLE>
__attribute__((noinline)) void gather_vector(const Images& images, float* corner, unsigned rows,
                                             unsigned columns, Index count, Walk points) {
  constexpr int SIZE = Transform::FROM;
  if (IS_WHOLE) rows = columns = ~0;
  Square<SIZE> from(images, corner, (float*)ZEROS, rows, columns, min(count, LANES));
  transform<Transform>([&](int i, int j) INLINED { return load(from.next(i, j), from.lanes[j]); },
                       [&](int, int, Vec value) INLINED { store(points.next(), value); });
}

// Transforms some channels of some tiles. What lies outside the image is 0.
template <class Transform>
void gather(const Tiling& tiling, Index first, Index tiles, const Images images, Index channel,
            Index channels, const Points to) {
  constexpr int SIZE = Transform::FROM;
  tiling.each<SIZE>(first, tiles, images, [&](Index tile, float* corner, unsigned rows,
                                              unsigned columns) INLINED {
    for (Index k = 0; k < channels; k += LANES) {
      bool is_whole = (rows & columns) == (1 << SIZE) - 1;
      (is_whole ? gather_vector<Transform, true> : gather_vector<Transform, false>)(
          images, corner + channel + k, rows, columns, channels - k,
          {to.data + tile * to.row_step + k, to.step});
    }
  });
}

// `transform` writes its results column by column, so that is the order of the points.
constexpr Index point(int i, int j) { return 6 * j + i; }

template <int SIDE, bool IS_WHOLE>
__attribute__((noinline)) void scatter_vector(const Images& images, float* corner, unsigned rows,
                                              unsigned columns, Index count, Walk points, Vec bias) {
  float unused[LANES];
  if (IS_WHOLE) rows = columns = ~0;
  Square<SIDE> to(images, corner, unused, rows, columns, min(count, LANES));
  // Read in the order of memory, the square is transposed, and so is the result.
  transform<Results<SIDE>>(
      [&](int, int) INLINED { return load(points.next()); },
      [&](int j, int i, Vec value) INLINED { store(to.next(i, j), value + bias, to.lanes[j]); });
}

template <int SIDE>
void scatter(const Tiling& tiling, Index first, Index tiles, const Points from, const float* bias,
             Index channel, Index channels, const Images images) {
  tiling.each<SIDE>(first, tiles, images, [&](Index tile, float* corner, unsigned rows,
                                              unsigned columns) INLINED {
    for (Index k = 0; k < channels; k += LANES) {
      bool is_whole = (rows & columns) == (1 << SIDE) - 1;
      (is_whole ? scatter_vector<SIDE, true> : scatter_vector<SIDE, false>)(
          images, corner + channel + k, rows, columns, channels - k,
          {from.data + tile * from.row_step + k, from.step},
          bias ? load(bias + channel + k, channels - k) : Vec{});
    }
  });
}

// A window of zeros gives exactly the bias. Rounding noise there would decide a ReLU's gradient.
template <int TAPS>
void clear_blanks(const Tiling& tiling, Index first, Index tiles, const Images& x, const float* bias,
                  const Images& y) {
  constexpr int SIDE = 7 - TAPS;
  tiling.each<6>(first, tiles, x, [&](Index tile, float* corner, unsigned rows,
                                      unsigned columns) INLINED {
    auto is_used = [&](int i, int j) INLINED {
      bool exists = rows >> i & columns >> j & 1;
      return exists && !is_zero(corner + (i * x.width + j) * x.channels, x.channels);
    };
    // Every window has one of these pixels.
    if (is_used(2, 2) && (TAPS == 5 || (is_used(2, 3) && is_used(3, 2) && is_used(3, 3)))) return;
    uint64_t used = 0, window = 0;
    for (int at = 0; at < POINTS; at++) {
      used |= uint64_t(is_used(at / 6, at % 6)) << at;
      window |= uint64_t(at / 6 < TAPS && at % 6 < TAPS) << at;
    }
    tiling.each<SIDE>(first + tile, 1, y, [&](Index, float* to, unsigned down, unsigned across) {
      for (int i = 0; i < SIDE; i++) {
        for (int j = 0; j < SIDE; j++) {
          if (!(down >> i & across >> j & 1) || used & window << (6 * i + j)) continue;
          float* pixel = to + (i * y.width + j) * y.channels;
          for (Index k = 0; k < y.channels; k += LANES) {
            // A weight that is not finite still shows.
            Vec shift = bias ? load(bias + k, y.channels - k) : Vec{};
            store(pixel + k, shift + 0 * load(pixel + k, y.channels - k), y.channels - k);
          }
        }
      }
    });
  });
}

// `to_addend` is how far beyond each place of `y` its addend lies.
template <int SIDE>
void add_to_tiles(const Tiling& tiling, Index first, Index tiles, const Images& y, Index to_addend) {
  tiling.each<SIDE>(first, tiles, y, [&](Index, float* line, unsigned rows, unsigned columns) INLINED {
    for (; rows; rows >>= 1, line += y.width * y.channels) {
      add(line, line + to_addend, __builtin_popcount(columns) * y.channels);
    }
  });
}

}  // namespace
