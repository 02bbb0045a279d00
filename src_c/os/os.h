/* The operating system abstraction layer, implemented by posix.c and windows.c. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#ifdef _WIN32
typedef struct {
    void *state;
} fa_mutex, fa_condition;
typedef unsigned long fa_thread_result;
#define FA_MUTEX_INITIALIZER {0}
#define FA_CONDITION_INITIALIZER {0}
#define FA_EXPORT __declspec(dllexport)
#else
#include <pthread.h>
typedef pthread_mutex_t fa_mutex;
typedef pthread_cond_t fa_condition;
typedef void *fa_thread_result;
#define FA_MUTEX_INITIALIZER PTHREAD_MUTEX_INITIALIZER
#define FA_CONDITION_INITIALIZER PTHREAD_COND_INITIALIZER
#define FA_EXPORT __attribute__((visibility("default")))
#endif

void fa_mutex_lock(fa_mutex *mutex);
void fa_mutex_unlock(fa_mutex *mutex);
void fa_condition_wait(fa_condition *condition, fa_mutex *mutex);
void fa_condition_broadcast(fa_condition *condition);

/* fa_start_thread starts a detached thread with asynchronous signals blocked, so that the program's
 * own threads receive them. It returns false if the OS cannot create the thread. */
typedef fa_thread_result fa_thread_function(void *argument);
bool fa_start_thread(fa_thread_function *function, void *argument, size_t stack_size);
void fa_register_fork_handler(void (*handler)(void));
void fa_yield(void);
void fa_sleep_ms(int milliseconds);
int64_t fa_now_ns(void);

/* Whether the OS masks the AVX-512 state in XCR0 until a thread first uses it, and then saves it
 * correctly. */
bool fa_has_on_demand_avx512(void);

/* A set of CPUs, one bit each. On a system without thread affinity, the getters return all CPUs. */
#define FA_MAX_CPUS 1024
#define FA_CPUS_PER_WORD (8 * (int)sizeof(size_t))
typedef struct {
    size_t word[FA_MAX_CPUS / FA_CPUS_PER_WORD];
} fa_cpu_set;

fa_cpu_set fa_get_thread_affinity(void);
fa_cpu_set fa_get_main_thread_affinity(void);
void fa_set_thread_affinity(const fa_cpu_set *cpus); /* on failure, the affinity is unchanged */

static inline void fa_add_cpu(fa_cpu_set *cpus, int cpu_index) {
    if (cpu_index >= FA_MAX_CPUS) return;
    cpus->word[cpu_index / FA_CPUS_PER_WORD] |= (size_t)1 << cpu_index % FA_CPUS_PER_WORD;
}

static inline void fa_add_cpus(fa_cpu_set *cpus, fa_cpu_set other) {
    for (int i = 0; i < FA_MAX_CPUS / FA_CPUS_PER_WORD; i++) cpus->word[i] |= other.word[i];
}

static inline int fa_count_cpus(fa_cpu_set cpus) {
    int count = 0;
    for (int i = 0; i < FA_MAX_CPUS / FA_CPUS_PER_WORD; i++) {
        if (cpus.word[i]) count += __builtin_popcountll(cpus.word[i]);
    }
    return count;
}

/* Returns the calling thread's buffer, or NULL on failure. Each thread has one, which is aligned to
 * a cache line and freed at thread exit. */
void *fa_get_thread_local_buffer(size_t size);

/* Allocates whole pages directly from the OS. Returns NULL on failure. */
void *fa_map_pages(size_t length);
void fa_unmap_pages(void *base, size_t length);
/* Allows the OS to reclaim each page until it is next written. Returns false if that is unsupported
 * or fails. */
bool fa_mark_pages_reclaimable(void *base, size_t length);
void fa_advise_huge_pages(void *start, size_t length);
/* Whether the process has a memory limit toward which reclaimable pages also count. */
bool fa_has_memory_limit(void);
