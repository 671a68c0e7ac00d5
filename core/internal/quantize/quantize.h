#ifndef GOCCL_QUANTIZE_H
#define GOCCL_QUANTIZE_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

// In both, values must have room for whole blocks.

// Overwrites values. feedback may be 0. A sum only adds to its feedback; any other values first take it in.
void goccl_quantize(uintptr_t values, size_t count, uintptr_t feedback, bool is_sum, uintptr_t blocks, int bits);

void goccl_dequantize(uintptr_t blocks, uintptr_t values, size_t count, int bits);

#endif
