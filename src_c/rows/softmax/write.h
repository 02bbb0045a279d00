/* The third phase: writes a result from the weights or the logits. */
#pragma once

#include "rows/softmax/weights.h"

typedef void tile_writer(panel *p, view in, view dy);

/* A step, and the function that writes a tile with it. */
#define RESULT(name)                                                                               \
    STEP(name##_step);                                                                             \
    static void write_##name(panel *p, view in, view dy) {                                         \
        write_tile(p, &(pass){.in[FA_X] = in, .in[FA_DY] = dy}, name##_step);                      \
    }                                                                                              \
    STEP(name##_step)

/* Past `end`, one constant line stands for every row's weights or logits, and for its dy. */
static void write_masked_tiles(panel *p, tile_writer *write, real constant) {
    view line = {(char *)buffer_of(p, MASK), 0};
    EACH_TILE (p, p->end, p->plan->length) {
        for (ptrdiff_t i = 0; i < p->width; i += LANES)
            v_store(buffer_of(p, MASK) + i, v_splat(constant));
        write(p, line, line);
    }
}
