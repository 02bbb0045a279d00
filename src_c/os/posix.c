/* Linux, macOS and the other POSIX systems. */
#define _GNU_SOURCE
#include "os/os.h"

#include <sched.h>
#include <signal.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <time.h>
#include <unistd.h>

#ifdef __APPLE__
#include <stdio.h>
#include <sys/sysctl.h>
#endif

#if defined(__linux__) && !defined(MADV_FREE)
#define MADV_FREE 8 /* the kernel may support it although an old glibc does not define it */
#endif

void fa_mutex_lock(fa_mutex *mutex) { pthread_mutex_lock(mutex); }
void fa_mutex_unlock(fa_mutex *mutex) { pthread_mutex_unlock(mutex); }
void fa_condition_wait(fa_condition *condition, fa_mutex *mutex) {
    pthread_cond_wait(condition, mutex);
}
void fa_condition_broadcast(fa_condition *condition) { pthread_cond_broadcast(condition); }

bool fa_start_thread(fa_thread_function *function, void *argument, size_t stack_size) {
    pthread_attr_t attributes;
    pthread_attr_init(&attributes);
    pthread_attr_setdetachstate(&attributes, PTHREAD_CREATE_DETACHED);
    pthread_attr_setstacksize(&attributes, stack_size);
    sigset_t blocked, previous; /* the new thread inherits the signal mask */
    sigfillset(&blocked);
    sigdelset(&blocked, SIGSEGV);
    sigdelset(&blocked, SIGBUS);
    pthread_sigmask(SIG_SETMASK, &blocked, &previous);
    pthread_t thread;
    int error = pthread_create(&thread, &attributes, function, argument);
    pthread_sigmask(SIG_SETMASK, &previous, NULL);
    pthread_attr_destroy(&attributes);
    return !error;
}

void fa_register_fork_handler(void (*handler)(void)) { pthread_atfork(NULL, NULL, handler); }
void fa_yield(void) { sched_yield(); }

void fa_sleep_ms(int milliseconds) {
    nanosleep(&(struct timespec){.tv_nsec = milliseconds * 1000000L}, NULL);
}

int64_t fa_now_ns(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec * INT64_C(1000000000) + time.tv_nsec;
}

bool fa_has_on_demand_avx512(void) {
#ifdef __APPLE__
    int has_avx512 = 0, major = 0, minor = 0;
    char release[64] = "";
    sysctlbyname("hw.optional.avx512f", &has_avx512, &(size_t){sizeof has_avx512}, NULL, 0);
    sysctlbyname("kern.osrelease", release, &(size_t){sizeof release - 1}, NULL, 0);
    sscanf(release, "%d.%d", &major, &minor);
    /* Before Darwin 21.3 (macOS 12.2), returning from a signal could corrupt the mask registers. */
    return has_avx512 && (major > 21 || (major == 21 && minor >= 3));
#else
    return false;
#endif
}

static fa_cpu_set get_affinity(pid_t thread __attribute__((unused))) {
    fa_cpu_set cpus = {0};
#ifdef __linux__
    if (!sched_getaffinity(thread, sizeof cpus, (cpu_set_t *)&cpus)) return cpus;
#endif
    for (long i = sysconf(_SC_NPROCESSORS_ONLN); i > 0; i--) fa_add_cpu(&cpus, (int)i - 1);
    return cpus;
}

fa_cpu_set fa_get_thread_affinity(void) { return get_affinity(0); }
fa_cpu_set fa_get_main_thread_affinity(void) { return get_affinity(getpid()); }

void fa_set_thread_affinity(const fa_cpu_set *cpus __attribute__((unused))) {
#ifdef __linux__
    sched_setaffinity(0, sizeof *cpus, (const cpu_set_t *)cpus);
#endif
}

static pthread_key_t memory_key;
static int key_error;

__attribute__((constructor)) static void create_key(void) {
    key_error = pthread_key_create(&memory_key, free);
}

void *fa_get_thread_local_buffer(size_t size) {
    if (key_error) return NULL;
    void *memory = pthread_getspecific(memory_key);
    if (memory) return memory;
    if (posix_memalign(&memory, 64, size)) return NULL;
    if (!pthread_setspecific(memory_key, memory)) return memory;
    free(memory);
    return NULL;
}

void *fa_map_pages(size_t length) {
    void *base = mmap(NULL, length, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANON, -1, 0);
    return base == MAP_FAILED ? NULL : base;
}

void fa_unmap_pages(void *base, size_t length) { munmap(base, length); }
bool fa_mark_pages_reclaimable(void *base, size_t length) {
    return !madvise(base, length, MADV_FREE);
}

void fa_advise_huge_pages(void *start, size_t length) {
    size_t alignment_offset = -(uintptr_t)start % (size_t)sysconf(_SC_PAGESIZE);
#ifdef MADV_HUGEPAGE
    madvise((char *)start + alignment_offset, length - alignment_offset, MADV_HUGEPAGE);
#else
    (void)alignment_offset, (void)length;
#endif
}

bool fa_has_memory_limit(void) {
    struct rlimit address_space, data;
    return getrlimit(RLIMIT_AS, &address_space) || address_space.rlim_cur != RLIM_INFINITY ||
           getrlimit(RLIMIT_DATA, &data) || data.rlim_cur != RLIM_INFINITY;
}
