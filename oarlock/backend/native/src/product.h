// A whole matrix product, on all threads.
#pragma once

#include "call.h"
#include "tiles.h"

// c[rows, columns] = a[rows, depth] @ b[depth, columns]. It reserves the call's scratch memory.
void product(Call& call, Index rows, Index columns, Index depth, Stored a, Stored b, Result c);
