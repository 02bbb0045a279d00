#pragma once

#include <stddef.h>

/* How many results this thread has read from 16-bit lookup tables. A lookup is bitwise equal to the
 * kernel, so the tests cannot detect it otherwise. */
extern _Thread_local size_t fa_lookup_count;
