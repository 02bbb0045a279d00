#include "runtime/scratch.h"

#include "os/os.h"

void *fa_get_scratch(void) { return fa_get_thread_local_buffer(FA_SCRATCH_BYTES); }
