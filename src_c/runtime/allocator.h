/* The allocator for result arrays. Blocks are aligned to a cache line, and large ones are reused.
 * The functions have the signatures of a NumPy allocator and are thread-safe. */
#pragma once

#include <stdbool.h>
#include <stddef.h>

#define FA_HUGE_PAGE_THRESHOLD (4 << 20) /* as in NumPy's own allocator */

/* Offsets this thread's next results from `input` to avoid 4K aliasing. `input` is never
 * dereferenced. */
void fa_set_alias_avoidance_hint(const void *input);
void fa_use_huge_pages(bool enable);

void *fa_result_malloc(void *context, size_t size);
void *fa_result_calloc(void *context, size_t count, size_t size);
void *fa_result_realloc(void *context, void *data, size_t size);
void fa_result_free(void *context, void *data, size_t size);
