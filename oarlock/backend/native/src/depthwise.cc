// A convolution with one filter for each channel. A vector holds neighbouring channels.
#include "partial_sums.h"
#include "windows.h"

namespace {

bool suits(Call& call, const Convolution& c) {
  return call.require(call.ok() && c.group_channels == 1 && c.filters == c.channels,
                      "A depthwise convolution needs one filter for each channel.");
}

// `visit(place of the tap, place in the image, place in the result, count)` for each tap and each
// row of windows: so many neighbouring windows have a pixel at that tap.
template <class Visit>
INLINE void each_tap(const Convolution& c, Index sample, Index row, Visit visit) {
  const Windows &down = c.down, &across = c.across;
  for (Index i = 0; i < down.size; i++) {
    Index y = down.pixel(row, i);
    for (Index j = 0; down.holds(y) && j < across.size; j++) {
      Index start = across.pixel(0, j), first = ceil_div(max(0, -start), across.stride);
      Index end = min(across.count, ceil_div(max(0, across.length - start), across.stride));
      Index pixel = (sample * down.length + y) * across.length + across.pixel(first, j);
      Index window = (sample * down.count + row) * across.count + first;
      for (Index k = 0; k < c.channels; k += LANES) {
        visit((i * across.size + j) * c.channels + k, pixel * c.channels + k,
              window * c.channels + k, end - first, c.channels - k);
      }
    }
  }
}

INLINE void add_multiple(float* to, Index to_step, const float* from, Index from_step, Vec factor,
                         Index count, Index lanes) {
  for (; count > 0; count--, to += to_step, from += from_step) {
    store(to, load(to, lanes) + load(from, lanes) * factor, lanes);
  }
}

void forward(Call& call, const Convolution& c, const float* x, const float* w, const float* bias,
             float* y) {
  Index step = c.channels, line = c.across.count * step;
  call.parallel(c.samples * c.down.count, 3 * c.work(), [&](Index task, Index) {
    if (!bias) fill(y + task * line, 0, line);
    for (Index at = 0; bias && at < line; at += step) copy(y + task * line + at, bias, step);
    each_tap(c, task / c.down.count, task % c.down.count,
             [&](Index tap, Index pixel, Index window, Index count, Index lanes) INLINED {
               add_multiple(y + window, step, x + pixel, step * c.across.stride,
                            load(w + tap, lanes), count, lanes);
             });
  });
}

void input_gradient(Call& call, const Convolution& c, const float* d_y, const float* w,
                    const float* addend, float* d_x) {
  call.parallel(c.samples, 3 * c.work(), [&](Index sample, Index) {
    fill(d_x + sample * c.image_size(), 0, c.image_size());
    for (Index row = 0; row < c.down.count; row++) {
      each_tap(c, sample, row, [&](Index tap, Index pixel, Index window, Index count, Index lanes) {
        add_multiple(d_x + pixel, c.channels * c.across.stride, d_y + window, c.channels,
                     load(w + tap, lanes), count, lanes);
      });
    }
    if (addend) add(d_x + sample * c.image_size(), addend + sample * c.image_size(), c.image_size());
  });
}

void filter_gradient(Call& call, const Convolution& c, const float* x, const float* d_y, float* d_w) {
  PartialSums sums(c.taps() * c.channels, c.samples * c.down.count);
  if (!call.reserve(sums.scratch_size(), 0)) return;
  call.parallel(sums.parts(), 3 * c.work(), [&](Index part, Index) {
    float* total = sums.place(part, d_w, call.shared());
    fill(total, 0, c.taps() * c.channels);
    for (Index row = sums.first_item(part); row < sums.first_item(part + 1); row++) {
      each_tap(c, row / c.down.count, row % c.down.count,
               [&](Index tap, Index pixel, Index window, Index count, Index lanes) INLINED {
                 Vec line = {};
                 for (Index i = 0; i < count; i++) {
                   line += load(x + pixel + i * c.channels * c.across.stride, lanes) *
                           load(d_y + window + i * c.channels, lanes);
                 }
                 store(total + tap, load(total + tap, lanes) + line, lanes);
               });
    }
  });
  sums.add_up(call, d_w, call.shared());
}

}  // namespace

CONVOLUTION_KERNELS(depthwise)
