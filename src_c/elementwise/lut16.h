/* Lookup tables (LUTs) for float16 and bfloat16, which have only 65,536 values. The kernel itself
 * fills a table on first use, so a lookup is bitwise equal to the kernel's result. It takes about
 * one cycle per element. */
#pragma once

#include "elementwise/kernels.h"
#include "elementwise/lookup_count.h"
#include "layout/half.h"
#include "layout/gather_scatter.h"

#include <stdatomic.h>
#include <stdlib.h>

#define LUT_SIZE 65536
/* A call with at most this many elements does not amortize loading up to 128 KiB of table into the
 * cache. */
#define MAX_SIZE_WITHOUT_LUT 8192

/* A piecewise function is faster to compute than to look up if the CPU has conversion instructions
 * for the type. With 16 lanes, computing any function is expected to be about as fast as a lookup;
 * this has not been measured. */
INLINE bool is_lut_faster(int activation, fa_type type) {
    static const char *const families[] = {
#define ACTIVATION(name, family, ...) #family,
#define INTERNAL_KERNEL ACTIVATION
#include "activations.def"
    };
    if (LANES >= 16 || (type != FA_F16 && type != FA_BF16)) return false;
    bool is_piecewise = strcmp(families[activation], "rectifier") == 0;
    return LANES == 1 || type == FA_BF16 || !is_piecewise;
}

/* Returns the table for the registry's default parameters, or NULL if allocation fails. */
static const uint16_t *get_or_build_lut(const fa_elementwise_job *job, elementwise_kernel *kernel) {
    static uint16_t *_Atomic tables[FA_ACTIVATION_COUNT][2][2];
    fa_type type = job->layout.operand[FA_OUT].type;
    uint16_t *_Atomic *cache_entry = &tables[job->activation][job->derivative][type == FA_BF16];
    uint16_t *table = *cache_entry, *existing = NULL;
    if (table || !(table = malloc(LUT_SIZE * sizeof *table))) return table;

    for (int i = 0; i < LUT_SIZE; i++) table[i] = (uint16_t)i;
    kernel_args args = {0};
    args.operand[FA_X] = args.operand[FA_OUT] = (fa_operand){(char *)table, type, false};
    for (int k = 0; k < FA_MAX_PARAMETERS; k++) {
        args.parameter[k] = (real)fa_activations[job->activation].parameters[k].default_value;
    }
    kernel(&args, LUT_SIZE);
    if (atomic_compare_exchange_strong(cache_entry, &existing, table)) return table;
    free(table);
    return existing;
}

/* Returns the table for the job, or NULL if the kernel should run instead. The job's only operands
 * must be contiguous X and OUT, and parameters. */
static const uint16_t *select_lut(const fa_elementwise_job *job, elementwise_kernel *kernel,
                                  ptrdiff_t size) {
    const fa_layout *layout = &job->layout;
    const fa_activation *spec = &fa_activations[job->activation];
    fa_type type = layout->operand[FA_OUT].type;
    if (size <= MAX_SIZE_WITHOUT_LUT || layout->operand[FA_X].type != type) return NULL;
    if (!is_lut_faster(job->activation, type)) return NULL;
    for (int k = 0; k < spec->parameter_count; k++) {
        int slot = FA_PARAMETER + k;
        if (!fa_has_uniform_stride(layout, slot, 0, 0)) return NULL;
        if (load_scalar(layout->operand[slot]) != (real)spec->parameters[k].default_value)
            return NULL;
    }
    return get_or_build_lut(job, kernel);
}

/* Loads two inputs and stores eight results at a time, as the memory ports are the bottleneck. */
static void apply_lut(const uint16_t *table, const char *x, char *out, ptrdiff_t count) {
    const int is_big_endian = __BYTE_ORDER__ == __ORDER_BIG_ENDIAN__;
    fa_lookup_count += count;
    ptrdiff_t i = 0;
    for (; i + 8 <= count; i += 8) {
        uint16_t __attribute__((vector_size(16))) results = {0};
        PRAGMA_UNROLL for (int j = 0; j < 8; j += 2) {
            uint32_t pair;
            memcpy(&pair, x + (i + j) * 2, sizeof pair);
            results[j + is_big_endian] = table[pair & 0xffff];
            results[j + !is_big_endian] = table[pair >> 16];
        }
        memcpy(out + i * 2, &results, sizeof results);
    }
    for (; i < count; i++) fa_store_u16(out + i * 2, table[fa_load_u16(x + i * 2)]);
}
