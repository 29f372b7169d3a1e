// Normalization of each row, then a scale and a bias, each if given. Uncentred, it is RMS norm.
#include "partial_sums.h"

namespace {

// `visit(place, lanes)` for each vector of a row.
template <class Visit>
INLINE void each_vector(Index width, Visit visit) {
  Index j = 0;
  for (; j + LANES <= width; j += LANES) visit(j, LANES);
  if (j < width) visit(j, width - j);
}

// Of `term(place, lanes)`. In one long float32 sum, the later terms would lose their digits.
template <class Term>
INLINE float row_sum(Index width, Term term) {
  constexpr Index BLOCK = 8192;
  double total = 0;
  for (Index first = 0; first < width; first += BLOCK) {
    Vec part = {};
    each_vector(min(BLOCK, width - first),
                [&](Index j, Index lanes) INLINED { part += term(first + j, lanes); });
    total += sum(part);
  }
  return total;
}

struct Row {
  const float* x;
  float mean = 0, shrink;

  INLINE Row(const float* x, Index width, bool is_centred, float epsilon) : x(x) {
    if (is_centred) {
      mean = row_sum(width, [&](Index j, Index lanes) INLINED { return load(x + j, lanes); }) / width;
    }
    float squares = row_sum(width, [&](Index j, Index lanes) INLINED {
      Vec centred = first_lanes(lanes) ? load(x + j, lanes) - mean : Vec{};
      return centred * centred;
    });
    shrink = 1 / __builtin_sqrtf(squares / width + epsilon);
  }

  INLINE Vec normal(Index j, Index lanes) const { return (load(x + j, lanes) - mean) * shrink; }
};

}  // namespace

KERNEL(layer_norm) {
  float epsilon = call.number();
  bool is_centred = call.flag();
  Buffer matrix = call.input(ANY, ANY);
  Index rows = matrix.shape[0], width = matrix.shape[1];
  float *x = matrix, *scale = call.optional_input(width), *bias = call.optional_input(width);
  float* y = call.output(rows, width);
  if (!call.ok()) return;
  Index step = ceil_div(16384, width);
  call.parallel(ceil_div(rows, step), rows * width / 2, [=](Index task, Index) {
    for (Index i = task * step; i < min(rows, (task + 1) * step); i++) {
      Row row(x + i * width, width, is_centred, epsilon);
      each_vector(width, [&](Index j, Index lanes) INLINED {
        fetch_ahead(i * width + j, x, y);
        Vec v = row.normal(j, lanes);
        if (scale) v *= load(scale + j, lanes);
        store(y + i * width + j, bias ? v + load(bias + j, lanes) : v, lanes);
      });
    }
  });
}

// The gradients of the scale and the bias are the two rows of one result. That of x is added to
// any addend.
KERNEL(layer_norm_gradient) {
  float epsilon = call.number();
  bool is_centred = call.flag();
  Buffer matrix = call.input(ANY, ANY);
  Index rows = matrix.shape[0], width = matrix.shape[1];
  float *x = matrix, *scale = call.optional_input(width), *d_y = call.input(rows, width);
  float* addend = call.optional_input(rows, width);
  float *d_x = call.output(rows, width), *d_weights = call.output(2, width);
  if (!call.ok()) return;
  PartialSums sums(2 * width, rows);
  if (!call.reserve(sums.scratch_size(), 0)) return;
  float* scratch = call.shared();
  call.parallel(sums.parts(), rows * width, [=](Index part, Index) {
    float *d_scale = sums.place(part, d_weights, scratch), *d_bias = d_scale + width;
    fill(d_scale, 0, 2 * width);
    for (Index i = sums.first_item(part); i < sums.first_item(part + 1); i++) {
      Row row(x + i * width, width, is_centred, epsilon);
      auto d_normal = [&](Index j, Index lanes) INLINED {
        Vec d = load(d_y + i * width + j, lanes);
        return scale ? d * load(scale + j, lanes) : d;
      };
      Vec totals = {}, moments = {};
      each_vector(width, [&](Index j, Index lanes) INLINED {
        fetch_ahead(i * width + j, x, d_y, d_x, addend);
        Vec normal = row.normal(j, lanes), d = load(d_y + i * width + j, lanes);
        totals += d_normal(j, lanes), moments += d_normal(j, lanes) * normal;
        store(d_scale + j, load(d_scale + j, lanes) + d * normal, lanes);
        store(d_bias + j, load(d_bias + j, lanes) + d, lanes);
      });
      float offset = is_centred ? sum(totals) / width : 0, slope = sum(moments) / width;
      each_vector(width, [&](Index j, Index lanes) INLINED {
        Vec d = d_normal(j, lanes) - offset - row.normal(j, lanes) * slope;
        d *= row.shrink;
        store(d_x + i * width + j, addend ? d + load(addend + i * width + j, lanes) : d, lanes);
      });
    }
  });
  sums.add_up(call, d_weights, scratch);
}
