/* Per-thread scratch memory. It is not on the stack, whose size the host program controls. */
#pragma once

#define FA_SCRATCH_BYTES (640 << 10)

/* Returns a buffer that is aligned to a cache line and freed at thread exit, or NULL if allocation
 * fails. After one success on a thread, it never returns NULL there. */
void *fa_get_scratch(void);
