// The maximum or the sum of each window. Padding takes no part.
#include "windows.h"

namespace {

struct Pooling {
  bool is_maximum;
  Index samples, channels;
  Windows down, across;

  Pooling(Call& call, const Buffer& x, const Buffer& y)
      : is_maximum(call.flag()),
        samples(x.shape[0]),
        channels(x.shape[3]),
        down(call, x.shape[1], y.shape[1], call.setting(1)),
        across(call, x.shape[2], y.shape[2], call.setting(1)) {
    call.require(down.dilation == 1 && across.dilation == 1, "Pooling takes no dilation.");
  }

  Index image_size() const { return down.length * across.length * channels; }

  // `visit(place in the result, lanes, pixels)` for each vector of each window, where
  // `pixels(use)` calls `use(place in the image)` for the window's pixels, row by row.
  template <class Start, class Visit>
  void each(Call& call, Start start, Visit visit) const {
    call.parallel(samples, samples * image_size() / 2, [=, *this](Index sample, Index) {
      start(sample);
      Index at = sample * down.count * across.count * channels, line = across.length * channels;
      for (Index i = 0; i < down.count; i++) {
        Index top = max(0, down.pixel(i, 0)), bottom = min(down.length, down.pixel(i, down.size));
        for (Index j = 0; j < across.count; j++, at += channels) {
          Index left = max(0, across.pixel(j, 0));
          Index width = (min(across.length, across.pixel(j, across.size)) - left) * channels;
          Index corner = sample * image_size() + top * line + left * channels;
          for (Index k = 0; k < channels; k += LANES) {
            visit(at + k, min(LANES, channels - k), [&](auto use) INLINED {
              for (Index y = top, row = corner + k; y < bottom; y++, row += line) {
                for (Index x = 0; x < width; x += channels) use(row + x);
              }
            });
          }
        }
      }
    });
  }
};

}  // namespace

KERNEL(pooling) {
  Buffer images = call.input(ANY, ANY, ANY, ANY);
  Buffer results = call.output(images.shape[0], ANY, ANY, images.shape[3]);
  Pooling pooling(call, images, results);
  if (!call.ok()) return;
  float *x = images, *y = results;
  auto reduce = [&](float first, auto combine) {
    pooling.each(call, [](Index) {}, [=](Index at, Index lanes, auto pixels) INLINED {
      Vec result = splat(first);
      pixels([&](Index pixel) INLINED { result = combine(result, load(x + pixel, lanes)); });
      store(y + at, result, lanes);
    });
  };
  if (pooling.is_maximum) return reduce(-INFINITE, [](Vec a, Vec b) { return maximum(a, b); });
  reduce(0, [](Vec a, Vec b) { return a + b; });
}

// A maximum's gradient goes to the first pixel that has it. A sum needs neither `x` nor `y`.
KERNEL(pooling_gradient) {
  Buffer images = call.output(ANY, ANY, ANY, ANY);
  const Index* in = images.shape;
  Buffer results = call.input(in[0], ANY, ANY, in[3]);
  float* x = call.optional_input(in[0], in[1], in[2], in[3]);
  float* y = call.optional_input(in[0], results.shape[1], results.shape[2], in[3]);
  Pooling pooling(call, images, results);
  if (!call.require(!pooling.is_maximum || (x && y), "A maximum's gradient needs its images.")) return;
  float *d_x = images, *d_y = results;
  // Adding to a pixel waits for the store to the one beside it, if they share a vector's bytes.
  bool adds = !(pooling.down.tiles() && pooling.across.tiles());
  auto clear = [=, size = pooling.image_size()](Index sample) {
    if (adds) fill(d_x + sample * size, 0, size);
  };
  pooling.each(call, clear, [=](Index at, Index lanes, auto pixels) INLINED {
    Vec left = load(d_y + at, lanes), largest = y ? load(y + at, lanes) : Vec{};
    pixels([&](Index pixel) INLINED {
      Vec share = left;
      if (y) {
        Ints wins = load(x + pixel, lanes) == largest;
        share = wins ? left : Vec{}, left = wins ? Vec{} : left;
      }
      store(d_x + pixel, adds ? load(d_x + pixel, lanes) + share : share, lanes);
    });
  });
}
