/* A team of native threads, for builds without OpenMP. */
#include "runtime/team.h"

static fa_thread_result run_team_thread(void *argument) {
    const fa_team *team = argument;
    team->work(team);
    return 0;
}

void fa_run_team(const fa_team *team) {
    int started_count = 1;
    while (started_count < team->size &&
           fa_start_thread(run_team_thread, (void *)team, FA_WORKER_STACK_BYTES)) {
        started_count++;
    }
    if (started_count < team->size) team->on_spawn_failure(team, started_count);
    team->work(team);
}

static int initial_limit;
static _Thread_local int thread_local_limit; /* per thread, as in OpenMP; 0 if unset */

int fa_init_team_runtime(int omp_num_threads) {
    return initial_limit = omp_num_threads ?: fa_count_cpus(fa_get_process_affinity());
}

int fa_get_runtime_thread_limit(void) { return thread_local_limit ?: initial_limit; }
fa_cpu_set fa_get_process_affinity(void) { return fa_get_thread_affinity(); }
bool fa_has_openmp(void) { return false; }

/* For fastact/_threadpoolctl.py. */
FA_EXPORT int fastact_get_thread_limit(void) { return fa_get_runtime_thread_limit(); }
FA_EXPORT void fastact_set_thread_limit(int limit) { thread_local_limit = limit > 1 ? limit : 1; }
