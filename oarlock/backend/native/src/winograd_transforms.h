// Winograd's F(4, 3) and F(2, 5) along one axis: 4 results of a 3-tap filter, or 2 of a 5-tap one,
// from 6 products. A filter and 6 pixels are polynomials, which are multiplied by their values at
// 0, P, -P, Q, -Q and infinity. These points round several times less than 1 and 2 do.
#pragma once

#include "vector.h"

namespace winograd {

constexpr float P = 0.625f, Q = 1.5f, PP = P * P, QQ = Q * Q;
// The denominators of Lagrange's polynomials, inverted.
constexpr float AT_P = 0.5f / (PP * (PP - QQ)), AT_Q = 0.5f / (QQ * (QQ - PP));
constexpr float SCALES[] = {1 / (PP * QQ), AT_P, AT_P, AT_Q, AT_Q, 1};

struct Pixels {
  static constexpr int FROM = 6, TO = 6;
  static INLINE void apply(const Vec* d, Vec* v) {
    Vec even_p = d[4] - QQ * d[2], odd_p = d[3] - QQ * d[1];
    Vec even_q = d[4] - PP * d[2], odd_q = d[3] - PP * d[1];
    v[0] = d[4] - (PP + QQ) * d[2] + PP * QQ * d[0];
    v[1] = even_p + P * odd_p, v[2] = even_p - P * odd_p;
    v[3] = even_q + Q * odd_q, v[4] = even_q - Q * odd_q;
    v[5] = d[5] - (PP + QQ) * d[3] + PP * QQ * d[1];
  }
};

// A polynomial's values at the points. It is the transpose of `Results`.
template <int N>
struct Values {
  static constexpr int FROM = N, TO = 6;
  static INLINE void apply(const Vec* g, Vec* u) {
    auto every_other = [=](int first, float square) INLINED {
      int at = first + (N - 1 - first) / 2 * 2;
      Vec total = g[at];
      while ((at -= 2) >= 0) total = g[at] + square * total;
      return total;
    };
    Vec even_p = every_other(0, PP), odd_p = every_other(1, PP);
    Vec even_q = every_other(0, QQ), odd_q = every_other(1, QQ);
    u[0] = g[0], u[5] = g[N - 1];
    u[1] = even_p + P * odd_p, u[2] = even_p - P * odd_p;
    u[3] = even_q + Q * odd_q, u[4] = even_q - Q * odd_q;
  }
};

template <int N>
struct Results {
  static constexpr int FROM = 6, TO = N;
  static INLINE void apply(const Vec* m, Vec* y) {
    Vec of_p[] = {m[1] + m[2], m[1] - m[2]}, of_q[] = {m[3] + m[4], m[3] - m[4]};
    float p = 1, q = 1;
    UNROLL for (int i = 0; i < N; i++, p *= P, q *= Q) {
      Vec first = p * of_p[i % 2];
      y[i] = (i == 0 ? m[0] + first : i == N - 1 ? m[5] + first : first) + q * of_q[i % 2];
    }
  }
};

template <int TAPS>
struct Filter {
  static constexpr int FROM = TAPS, TO = 6;
  static INLINE void apply(const Vec* g, Vec* u) {
    Values<TAPS>::apply(g, u);
    UNROLL for (int i = 0; i < 5; i++) u[i] *= SCALES[i];
  }
};

template <int TAPS>
struct FilterTransposed {
  static constexpr int FROM = 6, TO = TAPS;
  static INLINE void apply(const Vec* u, Vec* g) {
    Vec scaled[6];
    UNROLL for (int i = 0; i < 6; i++) scaled[i] = u[i] * SCALES[i];
    Results<TAPS>::apply(scaled, g);
  }
};

// A transform along both axes of the square `read(i, j)`. `write(i, j, value)` gets the results.
template <class Transform, class Read, class Write>
INLINE void transform(Read read, Write write) {
  Vec half[Transform::FROM][Transform::TO], from[Transform::FROM], to[Transform::TO];
  UNROLL for (int i = 0; i < Transform::FROM; i++) {
    UNROLL for (int j = 0; j < Transform::FROM; j++) from[j] = read(i, j);
    Transform::apply(from, half[i]);
  }
  UNROLL for (int j = 0; j < Transform::TO; j++) {
    UNROLL for (int i = 0; i < Transform::FROM; i++) from[i] = half[i][j];
    Transform::apply(from, to);
    UNROLL for (int i = 0; i < Transform::TO; i++) write(i, j, to[i]);
  }
}

}  // namespace winograd
