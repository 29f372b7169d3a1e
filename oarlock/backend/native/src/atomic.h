// Sequentially consistent operations on plain values that threads share.
#pragma once

template <class T>
T read(const T& place) {
  return __atomic_load_n(&place, __ATOMIC_SEQ_CST);
}

template <class T, class Value>
T exchange(T& place, Value value) {
  return __atomic_exchange_n(&place, T(value), __ATOMIC_SEQ_CST);
}

// Whether it held what was expected.
template <class T>
bool replace(T& place, T expected, T wanted) {
  return __atomic_compare_exchange_n(&place, &expected, wanted, false, __ATOMIC_SEQ_CST,
                                     __ATOMIC_SEQ_CST);
}
