/* A team as one long-lived parallel region. This is the only file that uses OpenMP. */
#include "runtime/team.h"

#include <ctype.h>
#include <omp.h>
#include <stdlib.h>
#include <string.h>

#include "runtime/thread_pool.h"

static size_t worker_stack_size;

static void *wait_for_release(void *mutex) {
    pthread_mutex_lock(mutex);
    pthread_mutex_unlock(mutex);
    return NULL;
}

/* The stack size that the OpenMP runtime will request, or 0 for the system's default. */
static size_t get_omp_stack_size(void) {
    const char *text = getenv("OMP_STACKSIZE");
    if (!text) text = getenv("GOMP_STACKSIZE");
    if (!text) text = getenv("OMP_STACKSIZE_ALL");
    if (!text) return 0;
    char *unit;
    size_t size = strtoull(text, &unit, 10);
    while (isspace((unsigned char)*unit)) unit++;
    static const char units[] = "bkmg";
    const char *unit_position = *unit ? strchr(units, tolower((unsigned char)*unit)) : NULL;
    return size << (unit_position ? 10 * (unit_position - units) : 10);
}

/* libgomp terminates the process if it cannot create a thread, so this probes the limit first. */
static int count_creatable_threads(int requested_count) {
    pthread_t probe_threads[FA_MAX_THREADS];
    pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
    pthread_attr_t attributes;
    if (!requested_count) return 0;
    pthread_attr_init(&attributes);
    if (worker_stack_size) pthread_attr_setstacksize(&attributes, worker_stack_size);
    int created_count = 0;
    pthread_mutex_lock(&mutex);
    while (created_count < requested_count &&
           !pthread_create(&probe_threads[created_count], &attributes, wait_for_release, &mutex)) {
        created_count++;
    }
    pthread_mutex_unlock(&mutex);
    for (int i = 0; i < created_count; i++) pthread_join(probe_threads[i], NULL);
    pthread_attr_destroy(&attributes);
    /* The kernel briefly continues to count a joined thread toward the limit. */
    fa_sleep_ms(2);
    /* Near the limit, returns 0: the runtime may need more resources per thread than a probe. */
    return created_count == requested_count ? created_count : 0;
}

void fa_run_team(const fa_team *team) {
    int size = 1 + count_creatable_threads(team->size - 1);
    omp_set_dynamic(0); /* affects only this thread */
#pragma omp parallel num_threads(size)
    {
        int started_count = omp_get_num_threads();
        if (omp_get_thread_num() == 0 && started_count < team->size)
            team->on_spawn_failure(team, started_count);
        team->work(team);
    }
}

int fa_init_team_runtime(int omp_num_threads) {
    worker_stack_size = get_omp_stack_size(); /* read here, because getenv races with setenv */
    return omp_num_threads ?: omp_get_num_procs();
}

int fa_get_runtime_thread_limit(void) { return omp_get_max_threads(); }

/* With OMP_PROC_BIND, the runtime has already bound this thread, and only the OpenMP place list
 * records the CPUs of the process. */
fa_cpu_set fa_get_process_affinity(void) {
    fa_cpu_set cpus = fa_get_thread_affinity();
    for (int place = 0; place < omp_get_num_places(); place++) {
        int count = omp_get_place_num_procs(place), cpu_ids[count + 1];
        omp_get_place_proc_ids(place, cpu_ids);
        for (int i = 0; i < count; i++) fa_add_cpu(&cpus, cpu_ids[i]);
    }
    return cpus;
}

bool fa_has_openmp(void) { return true; }
