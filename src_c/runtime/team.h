/* Starts the pool's threads. The build uses team_openmp.c if OpenMP is available, else
 * team_native.c. */
#pragma once

#include "os/os.h"

#define FA_WORKER_STACK_BYTES (1 << 20)

typedef struct fa_team fa_team;
struct fa_team {
    int size;
    void (*work)(const fa_team *team);
    void (*on_spawn_failure)(const fa_team *team, int started_count);
};

/* Runs `work` on this thread and on size - 1 new ones. If the OS allows fewer, it first calls
 * on_spawn_failure with the number of threads in the team. */
void fa_run_team(const fa_team *team);

/* Must be called once, first, with OMP_NUM_THREADS or 0. Returns the value that
 * fa_get_runtime_thread_limit has until the program changes it. */
int fa_init_team_runtime(int omp_num_threads);

/* The thread limit that threadpoolctl sets. */
int fa_get_runtime_thread_limit(void);

/* All CPUs of the process, even if the OpenMP runtime has since bound this thread to one. */
fa_cpu_set fa_get_process_affinity(void);

bool fa_has_openmp(void);
