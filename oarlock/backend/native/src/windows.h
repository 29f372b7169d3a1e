// Sliding windows over images of [samples, height, width, channels].
#pragma once

#include "call.h"

// Window i along an axis has the pixels `i * stride - before + tap * dilation`.
struct Windows {
  Index length, count, size, stride, dilation, before;

  // Reads its stride, its dilation and the padding before it from the settings.
  Windows(Call& call, Index length, Index count, Index size)
      : length(length), count(count), size(size) {
    stride = call.setting(1, 1 << 16), dilation = call.setting(1, 1 << 16);
    before = call.setting(0, 1 << 16);
  }

  Index padded() const {
    return max(before + length, (count - 1) * stride + (size - 1) * dilation + 1);
  }
  Index pixel(Index window, Index tap) const { return window * stride - before + tap * dilation; }
  // Whether each pixel is in exactly one window.
  bool tiles() const { return stride == size && dilation == 1 && pixel(count, 0) >= length; }
  bool holds(Index pixel) const { return pixel >= 0 && pixel < length; }
};

// `w` is [height, width, channels / groups, filters].
struct Convolution {
  Index samples, channels, filters, group_channels;
  Windows down, across;

  Convolution(Call& call, const Buffer& x, const Buffer& w, const Buffer& y)
      : samples(x.shape[0]),
        channels(x.shape[3]),
        filters(w.shape[3]),
        group_channels(w.shape[2]),
        down(call, x.shape[1], y.shape[1], w.shape[0]),
        across(call, x.shape[2], y.shape[2], w.shape[1]) {
    call.require(call.ok() && y.shape[0] == samples && y.shape[3] == filters &&
                     channels % group_channels == 0 && filters % groups() == 0,
                 "The shapes of a convolution's buffers do not agree.");
  }

  Index groups() const { return channels / group_channels; }
  Index group_filters() const { return filters / groups(); }
  Index taps() const { return down.size * across.size; }
  Index outputs() const { return down.count * across.count; }
  Index image_size() const { return down.length * across.length * channels; }
  Index work() const { return samples * outputs() * taps() * group_channels * filters / LANES; }
};

// Defines the three handlers of one algorithm, from its functions `forward`, `input_gradient` and
// `filter_gradient`. The input's gradient is added to an addend, if that is given.
#define CONVOLUTION_KERNELS(name)                                                        \
  KERNEL(name) {                                                                         \
    Buffer x = call.input(ANY, ANY, ANY, ANY), w = call.input(ANY, ANY, ANY, ANY);       \
    Buffer bias = call.optional_input(w.shape[3]), y = call.output(ANY, ANY, ANY, ANY);  \
    if (Convolution c(call, x, w, y); suits(call, c)) forward(call, c, x, w, bias, y);   \
  }                                                                                      \
  KERNEL(name##_input_gradient) {                                                        \
    Buffer d_y = call.input(ANY, ANY, ANY, ANY), w = call.input(ANY, ANY, ANY, ANY);     \
    Buffer d_x = call.output(ANY, ANY, ANY, ANY);                                        \
    const Index* n = d_x.shape;                                                          \
    Buffer addend = call.optional_input(n[0], n[1], n[2], n[3]);                         \
    if (Convolution c(call, d_x, w, d_y); suits(call, c)) {                              \
      input_gradient(call, c, d_y, w, addend, d_x);                                      \
    }                                                                                    \
  }                                                                                      \
  KERNEL(name##_filter_gradient) {                                                       \
    Buffer x = call.input(ANY, ANY, ANY, ANY), d_y = call.input(ANY, ANY, ANY, ANY);     \
    Buffer d_w = call.output(ANY, ANY, ANY, ANY);                                        \
    if (Convolution c(call, x, d_w, d_y); suits(call, c)) {                              \
      filter_gradient(call, c, x, d_y, d_w);                                             \
    }                                                                                    \
  }
