// Batch normalization of each column, then a scale, a bias, a shortcut and a ReLU, each if given.
#include "columns.h"

namespace {

INLINE Vec affine(Vec centred, Vec factor, Vec bias) { return centred * factor + bias; }

// What both passes know of the columns, each repeated to a period.
struct Coefficients {
  float *means, *factors, *biases, *rest;

  Coefficients(float* memory, Index period)
      : means(memory), factors(means + period), biases(factors + period), rest(biases + period) {}

  void set(const Columns& columns, const float* mean, const float* variance, const float* scale,
           const float* bias, float epsilon) const {
    for (Index j = 0; j < columns.count; j++) {
      means[j] = mean[j], biases[j] = bias ? bias[j] : 0;
      factors[j] = (scale ? scale[j] : 1) / __builtin_sqrtf(variance[j] + epsilon);
    }
    columns.repeat(means), columns.repeat(factors), columns.repeat(biases);
  }
};

}  // namespace

KERNEL(batch_norm) {
  float epsilon = call.number();
  bool has_relu = call.flag();
  Buffer matrix = call.input(ANY, ANY);
  Index rows = matrix.shape[0], count = matrix.shape[1];
  float *x = matrix, *scale = call.optional_input(count), *bias = call.optional_input(count);
  float *shortcut = call.optional_input(rows, count), *y = call.output(rows, count);
  float *mean = call.output(count), *variance = call.output(count);
  if (!call.ok()) return;
  Columns columns(rows, count);
  if (!call.reserve(3 * columns.period + columns.partial_size(), columns.own_size())) return;
  Coefficients c(call.shared(), columns.period);

  // Squares are taken about the mean of a few rows, so that a large mean cancels no digits.
  Index few = min(rows, 17);
  for (Index j = 0; j < count; j += LANES) {
    Vec first = load(x + j, count - j), total = {};
    for (Index i = 1; i < few; i++) total += load(x + i * rows / few * count + j, count - j) - first;
    store(c.means + j, first + total / float(few), count - j);
  }
  columns.repeat(c.means);
  columns.sums(
      call, c.rest,
      [=](Index at, Index j, Index lanes, Vec& offset, Vec& square) INLINED {
        offset = load(x + at, lanes) - load(c.means + j), square = offset * offset;
      },
      [=](Index j, double offsets, double squares) {
        double offset = offsets / rows, spread = squares / rows - offset * offset;
        mean[j] = c.means[j] + offset, variance[j] = spread < 0 ? 0 : spread;
      });

  c.set(columns, mean, variance, scale, bias, epsilon);
  columns.each(call, [=](Index at, Index j, Index lanes) INLINED {
    Vec v = affine(load(x + at, lanes) - load(c.means + j), load(c.factors + j), load(c.biases + j));
    if (shortcut) v += load(shortcut + at, lanes);
    store(y + at, has_relu ? relu(v) : v, lanes);
  });
}

// With a shortcut and a ReLU it takes the result, and also gives the shortcut's gradient.
KERNEL(batch_norm_gradient) {
  float epsilon = call.number();
  bool has_relu = call.flag();
  Buffer matrix = call.input(ANY, ANY);
  Index rows = matrix.shape[0], count = matrix.shape[1];
  float *x = matrix, *scale = call.optional_input(count), *bias = call.optional_input(count);
  float *mean = call.input(count), *variance = call.input(count);
  float *y = call.optional_input(rows, count), *d_y = call.input(rows, count);
  float *d_x = call.output(rows, count), *d_scale = call.output(count), *d_bias = call.output(count);
  float* d_shortcut = call.optional_output(rows, count);
  if (!call.require(!y == !d_shortcut, "A shortcut's gradient needs the result.")) return;
  Columns columns(rows, count);
  if (!call.reserve(5 * columns.period + columns.partial_size(), columns.own_size())) return;
  Coefficients c(call.shared(), columns.period);
  float *offsets = c.rest, *slopes = offsets + columns.period;
  c.set(columns, mean, variance, scale, bias, epsilon);

  auto before_relu = [=](Vec centred, Index at, Index j, Index lanes) INLINED {
    Vec d = load(d_y + at, lanes);
    if (!has_relu) return d;
    return affine(centred, load(c.factors + j), load(c.biases + j)) > 0 ? d : Vec{};
  };
  columns.sums(
      call, slopes + columns.period,
      [=](Index at, Index j, Index lanes, Vec& d, Vec& moment) INLINED {
        Vec centred = load(x + at, lanes) - load(c.means + j);
        if (y) {
          d = load(y + at, lanes) > 0 ? load(d_y + at, lanes) : Vec{};
          store(d_shortcut + at, d, lanes);
        } else {
          d = before_relu(centred, at, j, lanes);
        }
        moment = d * centred;
      },
      [=](Index j, double total, double moment) {
        double square = double(variance[j]) + epsilon;
        d_bias[j] = total, d_scale[j] = moment / __builtin_sqrt(square);
        offsets[j] = total / rows, slopes[j] = moment / (rows * square);
      });

  columns.repeat(offsets), columns.repeat(slopes);
  columns.each(call, [=](Index at, Index j, Index lanes) INLINED {
    Vec centred = load(x + at, lanes) - load(c.means + j);
    Vec d = y ? load(d_shortcut + at, lanes) : before_relu(centred, at, j, lanes);
    store(d_x + at, (d - load(offsets + j) - centred * load(slopes + j)) * load(c.factors + j), lanes);
  });
}
