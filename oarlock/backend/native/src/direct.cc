// Any convolution, as matrix products whose left factor is read straight from the padded images.
#include "partial_sums.h"
#include "tiles.h"
#include "windows.h"

namespace {

bool suits(Call& call, const Convolution&) { return call.ok(); }

// A task takes a few images. A window's values lie in runs: one for each of its rows, where the
// taps of a row adjoin, and otherwise one for each tap.
struct Layout {
  const Convolution& c;
  Index row_step, padded_size, images, runs, run_length, depth;
  bool is_padded;

  explicit Layout(const Convolution& c) : c(c) {
    row_step = c.across.padded() * c.channels, padded_size = c.down.padded() * row_step;
    is_padded = padded_size != c.image_size();
    images = clamp(min(192 / c.outputs(), c.samples / 4), 1, c.samples);
    runs = c.groups() == 1 && c.across.dilation == 1 ? c.down.size : c.taps();
    depth = c.taps() * c.group_channels, run_length = depth / runs;
  }

  Index batches() const { return ceil_div(c.samples, images); }
  Index images_in(Index batch) const { return min(images, c.samples - batch * images); }
  Index pixels() const { return images * c.outputs(); }
  Index padding_size() const { return is_padded * round_up(images * padded_size, LANES); }

  Index run_start(Index run) const {
    Index in_a_row = runs / c.down.size;
    return run / in_a_row * c.down.dilation * row_step +
           run % in_a_row * c.across.dilation * c.channels;
  }

  // Where each row of windows starts or, with `count` of them in a row, each window.
  void window_starts(Index* to, Index count) const {
    for (Index image = 0; image < images; image++) {
      for (Index y = 0; y < c.down.count; y++) {
        for (Index x = 0; x < count; x++) {
          *to++ = image * padded_size + y * c.down.stride * row_step + x * c.across.stride * c.channels;
        }
      }
    }
  }

  // `visit(place among the padded images, place among all images, length)` for a batch's rows.
  template <class Visit>
  void each_row(Index batch, Visit visit) const {
    Index length = c.across.length * c.channels;
    for (Index image = 0; image < images_in(batch); image++) {
      for (Index y = 0; y < c.down.length; y++) {
        visit(image * padded_size + (y + c.down.before) * row_step + c.across.before * c.channels,
              (batch * images + image) * c.image_size() + y * length, length);
      }
    }
  }

  const float* padded(const float* x, Index batch, float* scratch) const {
    if (!is_padded) return x + batch * images * padded_size;
    Index done = 0;
    each_row(batch, [&](Index to, Index from, Index length) {
      fill(scratch + done, 0, to - done);
      copy(scratch + to, x + from, length);
      done = to + length;
    });
    fill(scratch + done, 0, images_in(batch) * padded_size - done);
    return scratch;
  }
};

// In floats.
constexpr Index table_size(Index entries) { return round_up(2 * entries, LANES); }

void forward(Call& call, const Convolution& c, const float* x, const float* w, const float* bias,
             float* y) {
  Layout layout(c);
  Index width = c.group_filters(), depth = layout.depth, panels = ceil_div(width, PANEL);
  Index tables = table_size(layout.pixels() + layout.runs), filter_size = packed_size(width, depth);
  if (!call.reserve(tables + c.groups() * filter_size, layout.padding_size())) return;
  Index *windows = (Index*)call.shared(), *starts = windows + layout.pixels();
  layout.window_starts(windows, c.across.count);
  for (Index run = 0; run < layout.runs; run++) starts[run] = layout.run_start(run);
  float* filters = call.shared() + tables;
  call.parallel(c.groups(), depth * c.filters / 4, [&](Index group, Index) {
    pack_right(filters + group * filter_size, {w + group * width, 1, c.filters}, width, depth);
  });
  // With few images, several threads share one.
  Index bands = ceil_div(2 * call.threads(), layout.batches());
  call.parallel(layout.batches() * bands, c.work(), [&](Index task, Index thread) {
    Index batch = task / bands, pixels = layout.images_in(batch) * c.outputs();
    Index first = task % bands * pixels / bands, end = (task % bands + 1) * pixels / bands;
    const float* images = layout.padded(x, batch, call.own(thread));
    for (Index group = 0; group < c.groups(); group++) {
      Gathered a = {images + group * c.group_channels, windows + first, starts, layout.runs,
                    layout.run_length, 1};
      for (Index panel = 0; panel < panels; panel++) {
        Index filter = group * width + panel * PANEL;
        Right b = packed(filters + group * filter_size + panel * PANEL * depth, width, depth);
        float* to = y + (batch * layout.pixels() + first) * c.filters + filter;
        multiply(end - first, min(PANEL, width - panel * PANEL), a, b,
                 {to, c.filters, false, bias ? bias + filter : nullptr});
      }
    }
  });
}

// Each run of each window gets the product of that window's gradient with the run's weights.
void input_gradient(Call& call, const Convolution& c, const float* d_y, const float* w,
                    const float* addend, float* d_x) {
  Layout layout(c);
  Index width = c.group_filters(), length = layout.run_length, blocks = c.groups() * layout.runs;
  Index tables = table_size(layout.pixels()), block_size = packed_size(length, width);
  if (!call.reserve(tables + blocks * block_size, layout.padding_size())) return;
  Index* windows = (Index*)call.shared();
  layout.window_starts(windows, c.across.count);
  float* filters = call.shared() + tables;
  call.parallel(blocks, layout.depth * c.filters / 2, [&](Index block, Index) {
    const float* from = w + block % layout.runs * length * c.filters + block / layout.runs * width;
    pack_right(filters + block * block_size, {from, c.filters, 1}, length, width);
  });
  call.parallel(layout.batches(), c.work(), [&](Index batch, Index thread) {
    float* sums = layout.is_padded ? call.own(thread) : d_x + batch * layout.images * c.image_size();
    fill(sums, 0, layout.images_in(batch) * layout.padded_size);
    for (Index block = 0; block < blocks; block++) {
      Index group = block / layout.runs;
      Left a = {d_y + batch * layout.pixels() * c.filters + group * width, c.filters};
      float* to = sums + layout.run_start(block % layout.runs) + group * c.group_channels;
      multiply_scattered(layout.images_in(batch) * c.outputs(), length, width, a,
                         packed(filters + block * block_size, length, width), {to, 1, true}, windows);
    }
    layout.each_row(batch, [&](Index from, Index to, Index length) {
      if (addend) add(sums + from, addend + to, length);
      if (layout.is_padded) copy(d_x + to, sums + from, length);
    });
  });
}

void filter_gradient(Call& call, const Convolution& c, const float* x, const float* d_y, float* d_w) {
  Layout layout(c);
  Index width = c.group_filters(), depth = layout.depth, panels = ceil_div(width, PANEL);
  PartialSums sums(depth * c.filters, layout.batches(), panels);
  // The rows of windows that one product takes, so that their gradients stay in the cache.
  Index rows = layout.images * c.down.count, band = max(1, 512 / c.across.count);
  Index tables = table_size(depth + rows), own = layout.padding_size();
  if (!call.reserve(tables + sums.scratch_size(), own + band * c.across.count * PANEL)) return;
  Index *weights = (Index*)call.shared(), *starts = weights + depth;
  for (Index k = 0; k < depth; k++) {
    weights[k] = layout.run_start(k / layout.run_length) + k % layout.run_length;
  }
  layout.window_starts(starts, 1);
  call.parallel(sums.parts() * panels, c.work(), [&](Index task, Index thread) {
    Index part = task / panels, column = task % panels * PANEL, count = min(PANEL, width - column);
    float* total = sums.place(part, d_w, call.shared() + tables);
    for (Index batch = sums.first_item(part); batch < sums.first_item(part + 1); batch++) {
      const float* images = layout.padded(x, batch, call.own(thread));
      for (Index top = 0, end = layout.images_in(batch) * c.down.count; top < end; top += band) {
        Index height = min(band, end - top), pixel = batch * layout.pixels() + top * c.across.count;
        for (Index group = 0; group < c.groups(); group++) {
          Index filter = group * width + column;
          Right b = pack_right(call.own(thread) + own, {d_y + pixel * c.filters + filter, 1, c.filters},
                               count, height * c.across.count);
          Gathered a = {images + group * c.group_channels, weights, starts + top, height,
                        c.across.count, c.across.stride * c.channels};
          bool adds = top > 0 || batch > sums.first_item(part);
          multiply(depth, count, a, b, {total + filter, c.filters, adds});
        }
      }
    }
  });
  sums.add_up(call, d_w, call.shared() + tables);
}

}  // namespace

CONVOLUTION_KERNELS(direct)
