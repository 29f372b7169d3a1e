// A 3 x 3 or 5 x 5 convolution of stride 1, in tiles of 4 x 4 or 2 x 2 results. Transformed, a tile
// has 36 points, and each point is one matrix product: [tiles, channels] @ [channels, filters].
#include "partial_sums.h"
#include "prefetch.h"
#include "windows.h"
#include "winograd_tiles.h"

namespace {

bool suits(Call& call, const Convolution& c) {
  Index taps = c.down.size == 5 ? 5 : 3;
  auto fits = [=](const Windows& w) { return w.size == taps && w.stride == 1 && w.dilation == 1; };
  return call.require(call.ok() && fits(c.down) && fits(c.across) && c.groups() == 1,
                      "Winograd's method needs one group of 3 x 3 or 5 x 5 filters, with stride 1.");
}

// Into the shared scratch memory, as `u` for each panel of filters. With `is_turned`, `w` is rotated
// by half a turn, and its channels and filters change places.
template <int TAPS>
void transform_filters(Call& call, const float* w, bool is_turned, Index channels, Index filters,
                       const Points u) {
  constexpr Index AREA = TAPS * TAPS;
  Index panels = ceil_div(filters, PANEL), strips = ceil_div(channels, LANES);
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
}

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
  transform_filters<TAPS>(call, w, is_turned, channels, filters, u);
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

// The gradient of the results, for tiles that start at the corner of the inputs.
Images around_inputs(const Convolution& c, const float* d_y) {
  Images found = results(c, d_y);
  found.top = c.down.before - (c.down.size - 1), found.left = c.across.before - (c.down.size - 1);
  return found;
}

Images unpadded_inputs(const Convolution& c, const float* data) {
  return {(float*)data, c.down.length, c.across.length, c.channels};
}

void input_gradient(Call& call, const Convolution& c, const float* d_y, const float* w,
                    const float* addend, float* d_x) {
  auto* by_taps = c.down.size == 3 ? convolve<3> : convolve<5>;
  by_taps(call, c.samples, around_inputs(c, d_y), w, true, nullptr, addend, unpadded_inputs(c, d_x),
          c.work());
}

// From the sums at each point to taps of [height, width], which lie `tap_step` floats apart.
template <int TAPS>
void store_taps(const Points total, Index height, Index width, float* first, Index tap_step,
                Index row_step) {
  for (Index row = 0; row < height; row++) {
    for (Index k = 0; k < width; k += LANES) {
      transform<FilterTransposed<TAPS>>(
          [&](int i, int j) INLINED { return load(total.at(point(i, j)) + row * total.row_step + k); },
          [&](int i, int j, Vec value) INLINED {
            store(first + (TAPS * i + j) * tap_step + row * row_step + k, value, width - k);
          });
    }
  }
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
    store_taps<TAPS>(total, height, width, corner, c.channels * c.filters, c.filters);
  });
  sums.add_up(call, d_w, call.shared());
}

void filter_gradient(Call& call, const Convolution& c, const float* x, const float* d_y, float* d_w) {
  (c.down.size == 3 ? correlate<3> : correlate<5>)(call, c, x, d_y, d_w);
}

// Both gradients from one transform of `d_y`, which in a narrow layer costs more than the products.
// Correlated with tiles of `x`, it gives the filters' gradient rotated by half a turn.
template <int TAPS>
void both_gradients(Call& call, const Convolution& c, const float* x, const float* w, const float* d_y,
                    const float* addend, float* d_x, float* d_w) {
  constexpr Index SIDE = 7 - TAPS, AREA = TAPS * TAPS, BLOCK = 48;
  const Images from = around_inputs(c, d_y), images = unpadded_inputs(c, x), to = unpadded_inputs(c, d_x);
  const Index channels = c.channels, filters = c.filters, tap_size = channels * filters;
  Tiling tiling(SIDE, c.samples, to);
  PartialSums sums(AREA * tap_size, ceil_div(tiling.count, BLOCK));
  Points u(nullptr, filters, channels), v(nullptr, BLOCK, filters), m(nullptr, BLOCK, channels);
  Points g(nullptr, channels, filters);
  Index own = max(v.size() + m.size() + g.size(), AREA * LANES * PANEL);
  if (!call.reserve(u.size() + sums.scratch_size(), own)) return;
  transform_filters<TAPS>(call, w, true, filters, channels, u);
  call.parallel(sums.parts(), 2 * c.work(), [&](Index part, Index thread) {
    Points pixels = v, values = m, total = g;
    pixels.data = call.own(thread), values.data = pixels.at(POINTS), total.data = values.at(POINTS);
    Index start = part * tiling.count / sums.parts(), end = (part + 1) * tiling.count / sums.parts();
    Index block = round_up(ceil_div(end - start, ceil_div(end - start, BLOCK)), 8);
    const Index to_addend = addend ? addend - d_x : 0;
    Prefetcher of_y(tiling.line(start, 0, from)), of_x(tiling.line(start, 0, images));
    Prefetcher writing(tiling.line(start, 0, to)), adding(tiling.line(start, 0, to) + to_addend);
    for (Index first = start; first < end; first += block) {
      Index tiles = min(block, end - first), last = first + tiles - 1;
      Index next = min(last + block, tiling.count - 1);
      of_y.aim(tiling.line(next, 6, from), 2 * POINTS);
      of_x.aim(tiling.line(next, SIDE, images), 2 * POINTS);
      writing.aim(tiling.line(last, SIDE, to), 2 * POINTS);
      if (addend) adding.aim(tiling.line(last, SIDE, to) + to_addend, 2 * POINTS);
      gather<Pixels>(tiling, first, tiles, from, 0, filters, pixels);
      gather<Values<SIDE>>(tiling, first, tiles, images, 0, channels, values);
      for (Index at = 0; at < POINTS; at++) {
        of_y.step(), of_x.step(), writing.step(), adding.step();
        multiply_whole(channels, v.row_step, tiles, {values.at(at), 1, m.row_step},
                       {pixels.at(at), v.row_step}, {total.at(at), g.row_step, first > start});
        of_y.step(), of_x.step(), writing.step(), adding.step();
        multiply_whole(tiles, m.row_step, filters, {pixels.at(at), v.row_step},
                       {call.shared() + at * u.step, u.row_step}, {values.at(at), m.row_step});
      }
      scatter<SIDE>(tiling, first, tiles, values, nullptr, 0, channels, to);
      clear_blanks<TAPS>(tiling, first, tiles, from, nullptr, to);
      if (addend) add_to_tiles<SIDE>(tiling, first, tiles, to, to_addend);
    }
    float* last_tap = sums.place(part, d_w, call.shared() + u.size()) + (AREA - 1) * tap_size;
    store_taps<TAPS>(total, channels, filters, last_tap, -tap_size, filters);
  });
  sums.add_up(call, d_w, call.shared() + u.size());
}

}  // namespace

KERNEL(winograd_gradients) {
  Buffer x = call.input(ANY, ANY, ANY, ANY), w = call.input(ANY, ANY, ANY, ANY);
  const Index *n = x.shape, *k = w.shape;
  Buffer d_y = call.input(ANY, ANY, ANY, ANY), addend = call.optional_input(n[0], n[1], n[2], n[3]);
  Buffer d_x = call.output(n[0], n[1], n[2], n[3]), d_w = call.output(k[0], k[1], k[2], k[3]);
  Convolution c(call, x, w, d_y);
  if (!suits(call, c)) return;
  // It takes one panel, which is narrow on some processors.
  if (c.channels > PANEL) {
    input_gradient(call, c, d_y, w, addend, d_x), filter_gradient(call, c, x, d_y, d_w);
  } else {
    (c.down.size == 3 ? both_gradients<3> : both_gradients<5>)(call, c, x, w, d_y, addend, d_x, d_w);
  }
}

CONVOLUTION_KERNELS(winograd)
