/* A thread pool without barriers.
 *
 * An OpenMP `parallel for` ends at a barrier, which costs a scheduler time slice when a BLAS pool
 * is spinning on the same cores. So the workers run in one long-lived parallel region that a
 * background thread opens. The calling thread claims chunks like a worker, and waits only for
 * chunks that are already claimed, never for a worker to start. No calling thread opens a parallel
 * region, so libgomp also stays usable after a fork.
 *
 * The caller that currently holds the pool is its owner. Between PyTorch operators, PyTorch's
 * threads are the ones spinning, so a call on tensors runs on that external pool instead.
 */
#include "runtime/thread_pool.h"

#include <stdatomic.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

#include "layout/layout.h"
#include "os/os.h"
#include "runtime/fpstate.h"
#include "runtime/scratch.h"
#include "runtime/team.h"

/* Costs are in vectors, each of which takes 1 to 3 ns. PyTorch parallelizes from
 * MIN_EXTERNAL_POOL_COST on, so such an input is already in several cores' caches. */
#define CHUNK_COST 1024
#define MIN_PARALLEL_COST 4096
#define MIN_EXTERNAL_POOL_COST 2048
#define MIN_WAKE_COST 32768 /* a smaller job finishes before a sleeping worker wakes */
#define MAX_CHUNKS (1 << 20)
#define SPIN_TIMEOUT_NS 30000
#define BUSY_SPIN_NS 2000 /* how long a spin runs before it starts to yield */

/* The unclaimed chunks [front, back) and the number of workers that may claim them, as one atomic
 * word. The owner claims from the front and workers from the back, so that repeated calls find
 * their data in the same core's cache. */
typedef union {
    uint64_t word;
    struct {
        uint64_t front : 24, back : 24, worker_count : 16;
    };
} chunk_queue;

static struct {
    _Alignas(64) _Atomic uint64_t queue;
    _Atomic ptrdiff_t pending_chunk_count;
    /* Written by the owner while no chunk is claimed, and read after claiming one. */
    _Alignas(64) fa_task *task;
    void *context;
    ptrdiff_t count, chunk_size;

    _Alignas(64) atomic_bool is_owned;
    atomic_int caller_count, sleeper_count;
    atomic_bool is_owner_sleeping;
    int requested_worker_count; /* accessed only by the owner */
    int64_t last_job_ns;        /* accessed only by the owner */
    atomic_int started_count;
    atomic_int os_thread_limit; /* 0 until thread creation fails, then the count reached */
    fa_mutex mutex;
    fa_condition work_posted, work_finished;
} pool;

static atomic_int cgroup_quota, environment_thread_count, environment_thread_limit;
static int initial_runtime_limit;
static fa_cpu_set initial_affinity;
static atomic_int configured_thread_count;
static fa_external_pool external_pool;
static _Thread_local bool uses_external_pool;

/* Worker indices start at 0. These two may claim chunks regardless of the queue's worker_count. */
enum { OWNER = -1, EXTERNAL_WORKER = -2 };

static bool has_work_for(chunk_queue q, int worker_index) {
    return q.front < q.back && worker_index < q.worker_count;
}

static bool is_work_posted(int worker_index) {
    return has_work_for((chunk_queue){pool.queue}, worker_index);
}
static bool is_work_finished(int worker_index __attribute__((unused))) {
    return !pool.pending_chunk_count;
}

static bool spin_until(bool (*is_ready)(int), int worker_index) {
    for (int64_t deadline = 0; !is_ready(worker_index);) {
        int64_t now = fa_now_ns();
        if (!deadline) deadline = now + SPIN_TIMEOUT_NS;
        if (now > deadline) return false;
        /* The awaited thread may need this core. */
        if (now > deadline - SPIN_TIMEOUT_NS + BUSY_SPIN_NS) fa_yield();
    }
    return true;
}

static void sleep_until(bool (*is_ready)(int), int worker_index, fa_condition *condition) {
    fa_mutex_lock(&pool.mutex);
    while (!is_ready(worker_index)) fa_condition_wait(condition, &pool.mutex);
    fa_mutex_unlock(&pool.mutex);
}

static void notify_waiters(fa_condition *condition) {
    fa_mutex_lock(&pool.mutex); /* a waiter is now either before its check or in its wait */
    fa_mutex_unlock(&pool.mutex);
    fa_condition_broadcast(condition);
}

static void run_chunks(int worker_index) {
    chunk_queue expected = {pool.queue};
    while (has_work_for(expected, worker_index)) {
        chunk_queue desired = expected;
        ptrdiff_t index = worker_index == OWNER ? desired.front++ : --desired.back;
        if (!atomic_compare_exchange_weak(&pool.queue, &expected.word, desired.word)) continue;
        ptrdiff_t start = index * pool.chunk_size;
        pool.task(pool.context, start, fa_min(start + pool.chunk_size, pool.count));
        if (--pool.pending_chunk_count == 0 && pool.is_owner_sleeping)
            notify_waiters(&pool.work_finished);
        expected.word = pool.queue;
    }
}

static void run_worker_loop(void) {
    fa_enter_default_fpstate();
    for (int worker_index = pool.started_count++;;) {
        if (!spin_until(is_work_posted, worker_index)) {
            pool.sleeper_count++;
            sleep_until(is_work_posted, worker_index, &pool.work_posted);
            pool.sleeper_count--;
        }
        if (!fa_get_scratch()) return; /* the other threads claim the chunks */
        run_chunks(worker_index);
    }
}

typedef struct {
    fa_team team;
    int first_worker_index;
    fa_cpu_set cpus;
} spawn_request;

static void start_worker(const fa_team *team) {
    /* Set here, because OpenMP may have bound this thread when it started. */
    fa_set_thread_affinity(&((const spawn_request *)team)->cpus);
    run_worker_loop();
}

static void record_spawn_failure(const fa_team *team, int started_count) {
    if (!pool.os_thread_limit)
        pool.os_thread_limit =
            1 + ((const spawn_request *)team)->first_worker_index + started_count;
}

static fa_thread_result run_team_host(void *argument) {
    spawn_request *request = argument;
    /* Starts one team at a time, so that two teams cannot both count the same creatable threads. */
    while (pool.started_count < request->first_worker_index && !pool.os_thread_limit)
        fa_sleep_ms(1);
    if (pool.os_thread_limit) request->team.size = 1;
    fa_run_team(&request->team);
    return 0;
}

/* A new thread inherits its creator's affinity, which may have too few CPUs for the team. */
static fa_cpu_set choose_team_affinity(int thread_count) {
    fa_cpu_set cpus = fa_get_thread_affinity();
    if (fa_count_cpus(cpus) < thread_count) fa_add_cpus(&cpus, fa_get_main_thread_affinity());
    if (fa_count_cpus(cpus) < thread_count) fa_add_cpus(&cpus, initial_affinity);
    return cpus;
}

static void spawn_workers(int worker_count, int thread_count) {
    spawn_request *request = malloc(sizeof *request); /* in use for the lifetime of its threads */
    if (!request) return;
    fa_team team = {worker_count - pool.requested_worker_count, start_worker, record_spawn_failure};
    *request =
        (spawn_request){team, pool.requested_worker_count, choose_team_affinity(thread_count)};
    /* libgomp allocates a record per new thread on the host thread's stack. */
    if (fa_start_thread(run_team_host, request,
                        FA_WORKER_STACK_BYTES + (size_t)(worker_count / 64) * 65536)) {
        pool.requested_worker_count = worker_count;
    } else {
        free(request);
        pool.os_thread_limit = 1 + pool.requested_worker_count;
    }
}

static void post_job(fa_task *task, void *context, ptrdiff_t count, ptrdiff_t cost,
                     int worker_count) {
    ptrdiff_t chunk_count = fa_min(cost / CHUNK_COST, MAX_CHUNKS);
    pool.task = task, pool.context = context, pool.count = count;
    pool.chunk_size = fa_ceil_div(count, chunk_count);
    /* Rounds a large chunk up to whole blocks. */
    if (pool.chunk_size > 1024) pool.chunk_size = fa_ceil_div(pool.chunk_size, 64) * 64;
    pool.pending_chunk_count = chunk_count = fa_ceil_div(count, pool.chunk_size);
    pool.queue =
        (chunk_queue){.back = chunk_count, .worker_count = fa_min(worker_count, chunk_count - 1)}
            .word;
}

static void run_external_worker(int64_t begin __attribute__((unused)),
                                int64_t end __attribute__((unused)),
                                void *context __attribute__((unused))) {
    if (uses_external_pool) {
        run_chunks(OWNER);
    } else if (fa_get_scratch()) {
        fa_fpstate saved = fa_enter_default_fpstate();
        run_chunks(EXTERNAL_WORKER);
        fa_restore_fpstate(saved);
    }
}

/* Each index of [0, thread_count) occupies one thread of the external pool. */
static void run_on_external_pool(fa_task *task, void *context, ptrdiff_t count, ptrdiff_t cost,
                                 int thread_count) {
    post_job(task, context, count, cost, 0);
    external_pool.parallel_for(0, thread_count, 1, run_external_worker, NULL);
    run_chunks(OWNER); /* chunks remain only if parallel_for failed */
}

static void run_on_own_pool(fa_task *task, void *context, ptrdiff_t count, ptrdiff_t cost,
                            int thread_count) {
    post_job(task, context, count, cost, thread_count - 1);
    int worker_count = (chunk_queue){pool.queue}.worker_count;

    /* Back-to-back small calls also wake the workers, which then keep spinning between them. */
    if (cost >= MIN_WAKE_COST || fa_now_ns() - pool.last_job_ns < SPIN_TIMEOUT_NS) {
        if (worker_count > pool.requested_worker_count) spawn_workers(worker_count, thread_count);
        if (pool.started_count - pool.sleeper_count < worker_count)
            notify_waiters(&pool.work_posted);
    }
    run_chunks(OWNER);
    if (!spin_until(is_work_finished, OWNER)) {
        pool.is_owner_sleeping = true;
        sleep_until(is_work_finished, OWNER, &pool.work_finished);
        pool.is_owner_sleeping = false;
    }
    pool.last_job_ns = fa_now_ns();
}

void fa_parallel_for(fa_task *task, void *context, ptrdiff_t count, ptrdiff_t cost) {
    bool is_small =
        cost < MIN_EXTERNAL_POOL_COST || (cost < MIN_PARALLEL_COST && !uses_external_pool);
    if (is_small || count < 2 || configured_thread_count == 1) {
        task(context, 0, count);
        return;
    }
    /* Concurrent callers count as busy threads. One caller owns the pool, and the others run
     * serially. */
    int thread_count = fa_get_thread_count() - pool.caller_count++;
    if (thread_count > 1 && !atomic_exchange(&pool.is_owned, true)) {
        (uses_external_pool ? run_on_external_pool : run_on_own_pool)(task, context, count, cost,
                                                                      thread_count);
        pool.is_owned = false;
    } else {
        task(context, 0, count);
    }
    pool.caller_count--;
}

/* Also runs in a forked child, which has none of its parent's threads. */
static void reset_pool(void) {
    memset(&pool, 0, sizeof pool);
    external_pool.parallel_for = NULL; /* libgomp would deadlock on the missing threads */
    uses_external_pool = false;
    pool.mutex = (fa_mutex)FA_MUTEX_INITIALIZER;
    pool.work_posted = (fa_condition)FA_CONDITION_INITIALIZER;
    pool.work_finished = (fa_condition)FA_CONDITION_INITIALIZER;
}

void fa_init_threads(int quota, int omp_num_threads, int omp_thread_limit) {
    static atomic_bool is_initialized;
    cgroup_quota = quota;
    environment_thread_count = omp_num_threads;
    environment_thread_limit = omp_thread_limit;
    if (atomic_exchange(&is_initialized, true)) return;
    initial_affinity = fa_get_process_affinity();
    initial_runtime_limit = fa_init_team_runtime(omp_num_threads);
    reset_pool();
    fa_register_fork_handler(reset_pool);
}

void fa_set_thread_count(int count) { configured_thread_count = count; }

/* A limit of 0 means no limit. */
static int apply_limit(int count, int limit) { return limit && limit < count ? limit : count; }

int fa_get_thread_count(void) {
    int count = configured_thread_count ?: environment_thread_count,
        runtime_limit = fa_get_runtime_thread_limit();
    uint32_t external_count = 0;
    if (uses_external_pool) external_pool.get_thread_count(&external_count);
    /* The external pool's threads have their own affinity, so the caller's does not limit them. */
    if (!count) {
        count = (int)external_count ?: fa_count_cpus(fa_get_thread_affinity()) ?: 1;
        count = apply_limit(count, cgroup_quota);
    }
    if (runtime_limit != initial_runtime_limit) count = apply_limit(count, runtime_limit);
    count = apply_limit(count, (int)external_count);
    return apply_limit(apply_limit(count, environment_thread_limit), pool.os_thread_limit);
}

void fa_register_external_pool(fa_external_pool external) { external_pool = external; }

bool fa_use_external_pool(bool enable) {
    bool previous = uses_external_pool;
    uses_external_pool = enable && external_pool.parallel_for;
    return previous;
}
