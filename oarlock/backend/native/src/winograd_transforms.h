// Winograd's F(4, 3) along one axis: 4 results of a 3-tap filter from 6 products, where the plain
// sum takes 12. A filter and 6 pixels are polynomials, which are multiplied by their values at
// 0, P, -P, Q, -Q and infinity. These points round several times less than 1 and 2 do.
#pragma once

#include "vector.h"

namespace winograd {

constexpr float P = 0.625f, Q = 1.5f, PP = P * P, QQ = Q * Q;
// The denominators of Lagrange's polynomials, inverted.
constexpr float AT_0 = 1 / (PP * QQ), AT_P = 0.5f / (PP * (PP - QQ)), AT_Q = 0.5f / (QQ * (QQ - PP));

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

struct Filter {
  static constexpr int FROM = 3, TO = 6;
  static INLINE void apply(const Vec* g, Vec* u) {
    Vec even_p = AT_P * (g[0] + PP * g[2]), even_q = AT_Q * (g[0] + QQ * g[2]);
    u[0] = AT_0 * g[0], u[5] = g[2];
    u[1] = even_p + AT_P * P * g[1], u[2] = even_p - AT_P * P * g[1];
    u[3] = even_q + AT_Q * Q * g[1], u[4] = even_q - AT_Q * Q * g[1];
  }
};

struct Results {
  static constexpr int FROM = 6, TO = 4;
  static INLINE void apply(const Vec* m, Vec* y) {
    Vec even_p = m[1] + m[2], odd_p = m[1] - m[2], even_q = m[3] + m[4], odd_q = m[3] - m[4];
    y[0] = m[0] + even_p + even_q;
    y[1] = P * odd_p + Q * odd_q;
    y[2] = PP * even_p + QQ * even_q;
    y[3] = m[5] + P * PP * odd_p + Q * QQ * odd_q;
  }
};

// The transposes of the last two, for the filter's gradient.
struct ResultsTransposed {
  static constexpr int FROM = 4, TO = 6;
  static INLINE void apply(const Vec* y, Vec* m) {
    Vec even_p = y[0] + PP * y[2], odd_p = y[1] + PP * y[3];
    Vec even_q = y[0] + QQ * y[2], odd_q = y[1] + QQ * y[3];
    m[0] = y[0], m[5] = y[3];
    m[1] = even_p + P * odd_p, m[2] = even_p - P * odd_p;
    m[3] = even_q + Q * odd_q, m[4] = even_q - Q * odd_q;
  }
};

struct FilterTransposed {
  static constexpr int FROM = 6, TO = 3;
  static INLINE void apply(const Vec* u, Vec* g) {
    Vec even_p = AT_P * (u[1] + u[2]), even_q = AT_Q * (u[3] + u[4]);
    g[0] = AT_0 * u[0] + even_p + even_q;
    g[1] = AT_P * P * (u[1] - u[2]) + AT_Q * Q * (u[3] - u[4]);
    g[2] = u[5] + PP * even_p + QQ * even_q;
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
