// A 3 x 3 or 5 x 5 convolution of stride 1, in tiles of 4 x 4 or 2 x 2 results. Transformed, a tile
// has 36 points, and each point is one matrix product: [tiles, channels] @ [channels, filters].
#include "narrow_tiles.h"
#include "partial_sums.h"
#include "prefetch.h"
#include "windows.h"
#include "winograd_transforms.h"

namespace {

using namespace winograd;

constexpr Index POINTS = 36;

bool suits(Call& call, const Convolution& c) {
  Index taps = c.down.size == 5 ? 5 : 3;
  auto fits = [=](const Windows& w) { return w.size == taps && w.stride == 1 && w.dilation == 1; };
  return call.require(call.ok() && fits(c.down) && fits(c.across) && c.groups() == 1,
                      "Winograd's method needs one group of 3 x 3 or 5 x 5 filters, with stride 1.");
}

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

// With `is_turned`, `w` is rotated by half a turn, and its channels and filters change places.
template <int TAPS>
void convolve(Call& call, Index samples, const Images& x, const float* w, bool is_turned,
              const float* bias, const float* addend, const Images& y, Index work) {
  constexpr Index SIDE = 7 - TAPS, AREA = TAPS * TAPS;
  Tiling tiling(SIDE, samples, y);
  Index channels = x.channels, filters = y.channels, panels = ceil_div(filters, PANEL);
  // Each thread starts on a band of the same size, in equal blocks of at most 48 tiles.
  Index band = ceil_div(tiling.count, call.threads()), blocks = ceil_div(band, 48);
  Index block = round_up(ceil_div(band, blocks), filters < PANEL ? 8 : 2);
  Points u(nullptr, channels, panel_width(filters)), v(nullptr, block, channels);
  Points m(nullptr, block, panel_width(filters));
  if (!call.reserve(panels * u.size(), max(v.size() + m.size(), AREA * LANES * PANEL))) return;
  Index strips = ceil_div(channels, LANES);
  call.parallel(panels * strips, 20 * channels * filters, [&](Index task, Index thread) {
    Index filter = task / strips * PANEL, width = min(PANEL, filters - filter);
    Index channel = task % strips * LANES, height = min(LANES, channels - channel);
    const float* taps[AREA];
    for (Index tap = 0; tap < AREA; tap++) {
      Stored stored = {w + tap * channels * filters, 1, filters};
      if (is_turned) stored = {w + (AREA - 1 - tap) * channels * filters, channels, 1};
      float* to = call.own(thread) + tap * LANES * PANEL;
      taps[tap] = pack_right(to, stored.from(filter, channel), width, height).data;
    }
    for (Index row = 0; row < height; row++) {
      for (Index k = 0; k < width; k += LANES) {
        float* to = call.shared() + task / strips * u.size() + (channel + row) * u.row_step + k;
        transform<Filter<TAPS>>(
            [&](int i, int j) INLINED { return load(taps[TAPS * i + j] + row * panel_width(width) + k); },
            [&](int i, int j, Vec value) INLINED { store(to + point(i, j) * u.step, value); });
      }
    }
  });
  Index length = block * ceil_div(blocks, 8), parts = ceil_div(band, length);
  call.parallel(parts * call.threads(), work, [&](Index task, Index thread) {
    Points pixels = v, products = m;
    pixels.data = call.own(thread), products.data = pixels.data + v.size();
    // Where a row of the result is one tile of the product, it can replace the row that made it.
    if (panels == 1 && v.row_step == m.row_step) products.data = pixels.data;
    Index start = task / parts * band + task % parts * length;
    Index end = min(min(start + length, (task / parts + 1) * band), tiling.count);
    if (start >= end) return;
    Prefetcher reading(tiling.line(start, 0, x)), writing(tiling.line(start, 0, y));
    const Index to_addend = addend ? addend - y.data : 0;
    Prefetcher adding(tiling.line(start, 0, y) + to_addend);
    reading.fetch(tiling.line(min(start + block, end) - 1, 6, x));
    for (Index first = start; first < end; first += block) {
      Index tiles = min(block, end - first);
      reading.aim(tiling.line(min(first + 2 * block, tiling.count) - 1, 6, x), POINTS * panels);
      writing.aim(tiling.line(first + tiles - 1, SIDE, y), POINTS);
      if (addend) adding.aim(tiling.line(first + tiles - 1, SIDE, y) + to_addend, POINTS);
      gather<Pixels>(tiling, first, tiles, x, 0, channels, pixels);
      for (Index panel = 0; panel < panels; panel++) {
        Index width = min(PANEL, filters - panel * PANEL);
        for (Index at = 0; at < POINTS; at++) {
          reading.step(), writing.step(), adding.step();
          multiply_whole(tiles, round_up(width, LANES), channels, {pixels.at(at), v.row_step},
                         {call.shared() + panel * u.size() + at * u.step, u.row_step},
                         {products.at(at), m.row_step});
        }
        scatter<SIDE>(tiling, first, tiles, products, bias, panel * PANEL, width, y);
      }
      clear_blanks<TAPS>(tiling, first, tiles, x, bias, y);
      if (addend) add_to_tiles<SIDE>(tiling, first, tiles, y, to_addend);
    }
  });
}

Images inputs(const Convolution& c, const float* data) {
  return {(float*)data, c.down.length, c.across.length, c.channels, -c.down.before, -c.across.before};
}

Images results(const Convolution& c, const float* data) {
  return {(float*)data, c.down.count, c.across.count, c.filters};
}

void forward(Call& call, const Convolution& c, const float* x, const float* w, const float* bias,
             float* y) {
  auto* by_taps = c.down.size == 3 ? convolve<3> : convolve<5>;
  by_taps(call, c.samples, inputs(c, x), w, false, bias, nullptr, results(c, y), c.work());
}

void input_gradient(Call& call, const Convolution& c, const float* d_y, const float* w,
                    const float* addend, float* d_x) {
  Images from = results(c, d_y), to = inputs(c, d_x);
  Index reach = c.down.size - 1;
  from.top = c.down.before - reach, from.left = c.across.before - reach, to.top = to.left = 0;
  auto* by_taps = c.down.size == 3 ? convolve<3> : convolve<5>;
  by_taps(call, c.samples, from, w, true, nullptr, addend, to, c.work());
}

// At each point, [channels, tiles] @ [tiles, filters]. A task has a block of that, for some tiles.
template <int TAPS>
void correlate(Call& call, const Convolution& c, const float* x, const float* d_y, float* d_w) {
  constexpr Index SIDE = 64, BLOCK = 64, TILE = 7 - TAPS;
  Images images = inputs(c, x), gradients = results(c, d_y);
  Tiling tiling(TILE, c.samples, gradients);
  Index across = ceil_div(c.filters, SIDE), blocks = ceil_div(c.channels, SIDE) * across;
  PartialSums sums(c.taps() * c.channels * c.filters, ceil_div(tiling.count, BLOCK), blocks);
  Index most_channels = min(SIDE, c.channels), most_filters = min(SIDE, c.filters);
  Points v(nullptr, BLOCK, most_channels), m(nullptr, BLOCK, most_filters);
  Points u(nullptr, most_channels, most_filters);
  if (!call.reserve(sums.scratch_size(), v.size() + m.size() + u.size())) return;
  call.parallel(sums.parts() * blocks, c.work(), [&](Index task, Index thread) {
    Index part = task / blocks, channel = task % blocks / across * SIDE, filter = task % across * SIDE;
    Index height = min(SIDE, c.channels - channel), width = min(SIDE, c.filters - filter);
    Points pixels = v, products = m, total = u;
    pixels.data = call.own(thread), products.data = pixels.at(POINTS), total.data = products.at(POINTS);
    Index start = BLOCK * sums.first_item(part);
    Index end = min(BLOCK * sums.first_item(part + 1), tiling.count);
    Prefetcher of_x(tiling.line(start, 0, images)), of_y(tiling.line(start, 0, gradients));
    for (Index first = start; first < end; first += BLOCK) {
      Index tiles = min(BLOCK, end - first);
      // With several blocks, a task reads little of each pixel, and computes much.
      if (blocks <= 4) {
        of_x.fetch(tiling.line(first + tiles - 1, 6, images));
        of_y.fetch(tiling.line(first + tiles - 1, TILE, gradients));
        of_x.aim(tiling.line(min(first + 2 * BLOCK, tiling.count) - 1, 6, images), POINTS);
        of_y.aim(tiling.line(min(first + 2 * BLOCK, tiling.count) - 1, TILE, gradients), POINTS);
      }
      gather<Pixels>(tiling, first, tiles, images, channel, height, pixels);
      gather<Values<TILE>>(tiling, first, tiles, gradients, filter, width, products);
      for (Index at = 0; at < POINTS; at++) {
        of_x.step(), of_y.step();
        multiply_whole(height, round_up(width, LANES), tiles, {pixels.at(at), 1, v.row_step},
                       {products.at(at), m.row_step}, {total.at(at), u.row_step, first > start});
      }
    }
    float* corner = sums.place(part, d_w, call.shared()) + channel * c.filters + filter;
    for (Index row = 0; row < height; row++) {
      for (Index k = 0; k < width; k += LANES) {
        transform<FilterTransposed<TAPS>>(
            [&](int i, int j) INLINED { return load(total.at(point(i, j)) + row * u.row_step + k); },
            [&](int i, int j, Vec value) INLINED {
              store(corner + ((TAPS * i + j) * c.channels + row) * c.filters + k, value, width - k);
            });
      }
    }
  });
  sums.add_up(call, d_w, call.shared());
}

void filter_gradient(Call& call, const Convolution& c, const float* x, const float* d_y, float* d_w) {
  (c.down.size == 3 ? correlate<3> : correlate<5>)(call, c, x, d_y, d_w);
}

}  // namespace

CONVOLUTION_KERNELS(winograd)
