// Passes over a matrix that treat each column by itself, as batch normalization does.
#pragma once

#include "call.h"

// The matrix is read as one flat array, in whole vectors however few its columns are. What belongs
// to the columns is repeated to a `period`, which is a whole number of rows and of vectors.
struct Columns {
  Index rows, count, period, chunk, chunks;

  Columns(Index rows, Index count) : rows(rows), count(count), period(count) {
    while (period % LANES || period < 128) period *= 2;
    chunk = period * max(max(16, 16384 / period), ceil_div(rows * count, 256 * period));
    chunks = ceil_div(rows * count, chunk);
  }

  void repeat(float* values) const {
    for (Index at = count; at < period; at++) values[at] = values[at - count];
  }

  // `visit(place in the matrix, place in the period, lanes)` for each vector of a chunk.
  template <class Visit>
  INLINE void each_of(Index task, Visit visit) const {
    const Index end = min((task + 1) * chunk, rows * count), length = period;
    Index at = task * chunk;
    for (; at + length <= end; at += length) {
      for (Index j = 0; j < length; j += LANES) visit(at + j, j, LANES);
    }
    for (Index j = 0; at + j < end; j += LANES) visit(at + j, j, min(LANES, end - at - j));
  }

  template <class Visit>
  void each(Call& call, Visit visit) const {
    call.parallel(chunks, rows * count / 2, [&](Index task, Index) { each_of(task, visit); });
  }

  // The scratch memory of `sums`: the shared part, and each thread's.
  Index partial_size() const { return 2 * chunks * count; }
  Index own_size() const { return 2 * period; }

  // Two sums for each column. `terms` is called as `visit` is, and sets two further arguments.
  // `use(column, first, second)` gets the sums.
  template <class Terms, class Use>
  void sums(Call& call, float* partial, Terms terms, Use use) const {
    call.parallel(chunks, rows * count / 2, [&](Index task, Index thread) {
      float *firsts = call.own(thread), *seconds = firsts + period;
      fill(firsts, 0, 2 * period);
      each_of(task, [=](Index at, Index j, Index lanes) INLINED {
        Vec first = {}, second = {};
        terms(at, j, lanes, first, second);
        store(firsts + j, load(firsts + j) + first, lanes);
        store(seconds + j, load(seconds + j) + second, lanes);
      });
      for (Index which = 0; which < 2; which++) {
        add_rows(partial + (2 * task + which) * count, firsts + which * period, period / count);
      }
    });
    for (Index first = 0; first < count; first += LANES) {
      typedef double Doubles __attribute__((vector_size(8 * LANES)));
      Doubles totals[2] = {};
      for (Index row = 0; row < 2 * chunks; row++) {
        Vec some = load(partial + row * count + first, count - first);
        totals[row % 2] += __builtin_convertvector(some, Doubles);
      }
      for (Index i = 0; i < min(LANES, count - first); i++) use(first + i, totals[0][i], totals[1][i]);
    }
  }

 private:
  void add_rows(float* to, const float* from, Index how_many) const {
    for (Index j = 0; j < count; j += LANES) {
      Vec total = {};
      for (Index row = 0; row < how_many; row++) total += load(from + row * count + j, count - j);
      store(to + j, total, count - j);
    }
  }
};
