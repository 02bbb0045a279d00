/* Partitions a range of work between the calling thread and a pool of worker threads. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#define FA_MAX_THREADS 4096

typedef void fa_task(void *context, ptrdiff_t start, ptrdiff_t end);

/* Runs the task on disjoint ranges that cover [0, count). `cost` is that of the whole job, in
 * vectors. */
void fa_parallel_for(fa_task *task, void *context, ptrdiff_t count, ptrdiff_t cost);

/* Must be called first. A repeated call does not affect running workers. The arguments are the
 * cgroup's CPU quota, OMP_NUM_THREADS and OMP_THREAD_LIMIT, each 0 if unset. */
void fa_init_threads(int quota, int omp_num_threads, int omp_thread_limit);

/* A count of 0 restores the default. */
void fa_set_thread_count(int count);

/* The number of threads, including the caller, that a large call from this thread would use. */
int fa_get_thread_count(void);

/* PyTorch's thread pool: torch_parallel_for and torch_get_num_threads of its stable C interface.
 * They reach whichever OpenMP runtime PyTorch itself is bound to, and return 0 on success. */
typedef int32_t (*fa_external_parallel_for)(int64_t begin, int64_t end, int64_t grain_size,
                                            void (*body)(int64_t, int64_t, void *), void *context);
typedef int32_t (*fa_external_get_thread_count)(uint32_t *count);
typedef struct {
    fa_external_parallel_for parallel_for;
    fa_external_get_thread_count get_thread_count;
} fa_external_pool;

/* The registration is cleared in a forked child. */
void fa_register_external_pool(fa_external_pool external);

/* Sets whether this thread's calls run on the external pool, if one is registered. Returns the
 * previous setting. */
bool fa_use_external_pool(bool enable);
