/* Definitions shared by the files that are compiled once per instruction set and precision. */
#pragma once

#include "fastact.h"
#include "simd/simd.h"

#define BACKEND_SYMBOL_(name, isa, bits) fa_##name##_##isa##_##bits
#define BACKEND_SYMBOL(name, isa, bits) BACKEND_SYMBOL_(name, isa, bits)
#define BACKEND(name) BACKEND_SYMBOL(name, FA_ISA, FA_BITS)

#define REAL_TYPE F32_OR_F64(FA_F32, FA_F64)
#define REAL_SIZE ((ptrdiff_t)sizeof(real))

/* Loops process one block of four independent vectors per iteration. */
#define UNROLL 4
#define BLOCK (UNROLL * LANES)
#define FOR_EACH_UNROLLED(j) PRAGMA_UNROLL for (int j = 0; j < UNROLL; j++)

/* An output of this size would be evicted from the cache before it is read. */
#define MIN_NONTEMPORAL_BYTES (24 << 20)
