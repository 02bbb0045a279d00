/* What the phases of the softmax family know about a panel and its rows. */
#pragma once

/* clang-format off */
#define ROW_FIELDS(FIELD)                                                                          \
    FIELD(scale)                                                                                   \
    FIELD(sink)        /* -inf if there is none */                                                 \
    FIELD(limit)       /* if causal, how many entries of the current tile are kept */              \
    FIELD(top)         /* the largest logit */                                                     \
    FIELD(empty)       /* 1 if the gradient is 0 because every logit is -inf */                    \
    FIELD(shrink) FIELD(base) FIELD(grow) /* for logits that overflow; see logits.h */             \
    FIELD(origin) FIELD(shift) FIELD(cutoff) /* see weights.h */                                   \
    FIELD(inverse) FIELD(inverse_low)     /* of the sum of the weights */                          \
    FIELD(logarithm)   /* of that sum over the top weight */                                       \
    FIELD(infinite_max) FIELD(excluded_logit) /* for rewritten logits; see logits.h */             \
    FIELD(octave) FIELD(quick_shift) FIELD(tie_bound) FIELD(max_sum) /* with b; see terms.h */     \
    FIELD(max_negated_b)                                                                           \
    FIELD(level) FIELD(level_low) FIELD(margin) FIELD(last_count) /* see sparse.h */               \
    FIELD(peak) FIELD(others) FIELD(sum) FIELD(dy_unit) FIELD(gain) FIELD(second_gain) /* backward */

#define PANEL_FIELDS                                                                               \
    ptrdiff_t end;             /* from here on, every row is masked */                             \
    view logits, dy;           /* of rows of one tile, once fetched */                             \
    bool amplifies;            /* some row's scale exceeds 1 */                                    \
    bool rescued;              /* some row's logits may overflow */                                \
    bool rewrites_logits;      /* some row has an infinite_max or an excluded_logit */             \
    bool weights_in_out;       /* not in x's buffer */                                             \
    bool near;                 /* every row's origin is 0 */

#define PASS_FIELDS                                                                                \
    bool selects, additive, has_coefficients, amplifies, causal, near;
/* clang-format on */

#include "rows/kernel.h"

enum { MASK = FA_MASK, SCALE = FA_SCALE, SINK = FA_SINK, COEFFICIENT = FA_COEFFICIENT };
enum { CAUSAL = FA_OPTION_CAUSAL };

/* The top entry weighs about 2^TOP_WEIGHT. One DEPTH below it still has a normal weight, and any
 * number of them add up to less than the smallest result. */
#define TOP_WEIGHT F32_OR_F64(64, 128)
#define DEPTH F32_OR_F64(130, 790)
/* The logarithms run without flush-to-zero. With this, even a sum's rounding errors are normal. */
#define LOG_TOP_WEIGHT F32_OR_F64(88, 192)

INLINE bool is_causal(const panel *p) { return p->plan->option[CAUSAL] != 0; }
INLINE bool has_additive_mask(const panel *p) {
    return has(p, MASK) && p->plan->job->layout.operand[MASK].type < FA_BOOL;
}
INLINE bool has_selecting_mask(const panel *p) { return has(p, MASK) && !has_additive_mask(p); }
INLINE bool is_masked(const panel *p) { return has(p, MASK) || is_causal(p); }
INLINE mask amplifying(vec scale) { return v_gt_n(v_abs(scale), 1); }

/* A row of one tile keeps its logits and weights between passes. A longer one fetches them anew. */
INLINE bool is_one_tile(const panel *p) { return p->end <= p->plan->tile_length; }
