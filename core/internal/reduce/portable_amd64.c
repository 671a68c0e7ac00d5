// Kernels for every x86-64 CPU. They use no intrinsic.
#define KERNELS goccl_reduce_baseline
#define NAME "portable"
#define VECTOR_BYTES 16
#define TARGET
#define CONVERTS_F16 0
#define CONVERTS_F8 0
#define HAS_MASKS 0
#define TESTS_NANS 0
#include "kernels.h"
