/* A cumulative logsumexp. The state is a compensated float64 sum, so the error does not grow with
 * the length, as it would if each rounded result were the next input. */
#include "scan/logaddexp.h"

#include <math.h>

#include "layout/half.h"
#include "runtime/fpstate.h"

/* The origin is a multiple of this, so the sum is rescaled too rarely for errors to accumulate. */
#define ORIGIN_STEP 256

/* The sum of exp(x - origin) is max_term + sum + error. max_term is kept separately, so that the
 * smaller terms do not lose precision. */
typedef struct {
    double max, origin, max_term, sum, error;
} scan_state;

static double load_element(fa_type type, const char *src) {
    float single;
    double value;
    if (type == FA_F16) return fa_f16_to_f32(fa_load_u16(src));
    if (type == FA_BF16) return fa_bf16_to_f32(fa_load_u16(src));
    if (type == FA_F32) return memcpy(&single, src, sizeof single), single;
    return memcpy(&value, src, sizeof value), value;
}

/* Rounds to nearest even. The NaNs here have no payload in their low bits, so they cannot carry. */
static uint16_t round_to_bf16(float value) {
    uint32_t raw = (fa_f32_bitcast){.value = value}.raw;
    return (uint16_t)((raw + 0x7fff + (raw >> 16 & 1)) >> 16);
}

static void store_element(fa_type type, char *dst, double value) {
    float single = (float)value;
    if (type == FA_F16) fa_store_u16(dst, fa_f32_to_f16(single));
    if (type == FA_BF16) fa_store_u16(dst, round_to_bf16(single));
    if (type == FA_F32) memcpy(dst, &single, sizeof single);
    if (type == FA_F64) memcpy(dst, &value, sizeof value);
}

static void add_term(scan_state *state, double term) {
    double sum = state->sum + term, added = sum - state->sum;
    state->error += (state->sum - (sum - added)) + (term - added);
    state->sum = sum;
}

static void update_maximum(scan_state *state, double x) {
    double origin = rint(x / ORIGIN_STEP) * ORIGIN_STEP;
    add_term(state, state->max_term);
    if (origin > state->origin) {
        /* Applied as two factors, because the full factor may underflow although its product with
         * the sum does not. */
        double factor = exp((state->origin - origin) / 2);
        state->sum = state->sum * factor * factor, state->error = state->error * factor * factor;
    }
    state->max = x, state->origin = origin, state->max_term = exp(x - origin);
}

/* Returns the logsumexp of the elements so far. */
static double add_element(scan_state *state, double x) {
    if (isnan(x) || (x == INFINITY && !isnan(state->max))) {
        state->max = x;
    } else if (x > state->max) {
        update_maximum(state, x);
    } else if (isfinite(state->max)) {
        add_term(state, exp(x - state->origin));
    }
    if (!isfinite(state->max)) return state->max;
    return state->max + log1p((state->sum + state->error) / state->max_term);
}

void fa_accumulate_logaddexp(const fa_layout *layout) {
    const fa_operand *operand = layout->operand;
    const ptrdiff_t *stride = layout->dim[0].stride;
    const fa_type type = operand[FA_OUT].type;
    fa_fpstate saved = fa_enter_default_fpstate();
    scan_state state = {.max = -INFINITY, .origin = -INFINITY};
    add_element(&state, load_element(type, operand[FA_X].data));
    for (ptrdiff_t i = 0; i < layout->dim[0].extent; i++) {
        double x = load_element(type, operand[FA_PARAMETER].data + i * stride[FA_PARAMETER]);
        store_element(type, operand[FA_OUT].data + i * stride[FA_OUT], add_element(&state, x));
    }
    fa_restore_fpstate(saved);
}
