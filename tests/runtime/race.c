/* Calls src_c/runtime/thread_pool.c from several threads at once, for ThreadSanitizer. */
#include <pthread.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "runtime/thread_pool.h"

enum { CALLER_COUNT = 3, ROUND_COUNT = 1500, ELEMENT_COUNT = 4000 };

typedef struct {
    pthread_t caller;
    int visit_counts[ELEMENT_COUNT];
} caller_state;

static atomic_long worker_range_count;

static void count_visits(void *context, ptrdiff_t start, ptrdiff_t end) {
    caller_state *state = context;
    for (ptrdiff_t i = start; i < end; i++) state->visit_counts[i]++;
    if (!pthread_equal(pthread_self(), state->caller)) {
        /* Relaxed, so that counting adds no ordering that could hide a race. */
        atomic_fetch_add_explicit(&worker_range_count, 1, memory_order_relaxed);
        if (start % 7 == 0) usleep(100); /* long enough for the caller to stop spinning */
    }
}

static void *run_caller(void *unused) {
    caller_state state = {pthread_self(), {0}};
    for (int round = 1; round <= ROUND_COUNT; round++) {
        if (round % 100 == 0) fa_set_thread_count(2 + round / 100 % 7);
        if (round % 50 == 0) usleep(500); /* long enough for the workers to stop spinning */
        fa_parallel_for(count_visits, &state, ELEMENT_COUNT, round % 2 ? 5000 : 100000);
        for (int i = 0; i < ELEMENT_COUNT; i++) {
            if (state.visit_counts[i] != round) abort();
        }
    }
    return unused;
}

int main(void) {
    pthread_t callers[CALLER_COUNT];
    fa_init_threads(0, 0, 0);
    fa_set_thread_count(4);
    for (int i = 0; i < CALLER_COUNT; i++) pthread_create(&callers[i], NULL, run_caller, NULL);
    for (int i = 0; i < CALLER_COUNT; i++) pthread_join(callers[i], NULL);
    printf("workers ran %ld ranges\n", (long)worker_range_count);
    return worker_range_count == 0;
}
