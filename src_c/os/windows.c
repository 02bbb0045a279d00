/* Windows. Uses only the Win32 API, so that no additional DLL is needed. */
#include "os/os.h"

#include <malloc.h>
#include <windows.h>

_Static_assert(sizeof(fa_mutex) == sizeof(SRWLOCK), "fa_mutex must have the size of SRWLOCK");
_Static_assert(sizeof(fa_condition) == sizeof(CONDITION_VARIABLE),
               "fa_condition must have the size of CONDITION_VARIABLE");

void fa_mutex_lock(fa_mutex *mutex) { AcquireSRWLockExclusive((SRWLOCK *)mutex); }
void fa_mutex_unlock(fa_mutex *mutex) { ReleaseSRWLockExclusive((SRWLOCK *)mutex); }

void fa_condition_wait(fa_condition *condition, fa_mutex *mutex) {
    SleepConditionVariableSRW((CONDITION_VARIABLE *)condition, (SRWLOCK *)mutex, INFINITE, 0);
}

void fa_condition_broadcast(fa_condition *condition) {
    WakeAllConditionVariable((CONDITION_VARIABLE *)condition);
}

bool fa_start_thread(fa_thread_function *function, void *argument, size_t stack_size) {
    HANDLE thread =
        CreateThread(NULL, stack_size, function, argument, STACK_SIZE_PARAM_IS_A_RESERVATION, NULL);
    if (thread) CloseHandle(thread);
    return thread;
}

void fa_register_fork_handler(void (*handler)(void)) { (void)handler; }
void fa_yield(void) { SwitchToThread(); }
void fa_sleep_ms(int milliseconds) { Sleep(milliseconds); }

int64_t fa_now_ns(void) {
    LARGE_INTEGER ticks, frequency;
    QueryPerformanceCounter(&ticks);
    QueryPerformanceFrequency(&frequency);
    return (int64_t)((double)ticks.QuadPart * 1e9 / (double)frequency.QuadPart);
}

bool fa_has_on_demand_avx512(void) { return false; }

/* A new thread inherits the process's affinity, not its creator's. The affinity mask covers one
 * processor group, but since Windows 11 a process spans all groups by default. */
fa_cpu_set fa_get_thread_affinity(void) {
    fa_cpu_set cpus = {0};
    USHORT group_count = 0; /* with no buffer, the call only reports the required length */
    GetProcessGroupAffinity(GetCurrentProcess(), &group_count, NULL);
    if (group_count > 1) {
        for (int i = (int)GetActiveProcessorCount(ALL_PROCESSOR_GROUPS); i > 0; i--) {
            fa_add_cpu(&cpus, i - 1);
        }
        return cpus;
    }
    DWORD_PTR process_mask = 0, system_mask;
    GetProcessAffinityMask(GetCurrentProcess(), &process_mask, &system_mask);
    cpus.word[0] = process_mask;
    return cpus;
}

fa_cpu_set fa_get_main_thread_affinity(void) { return fa_get_thread_affinity(); }
void fa_set_thread_affinity(const fa_cpu_set *cpus) { (void)cpus; }

static DWORD memory_key;

static void WINAPI free_thread_memory(void *memory) { _aligned_free(memory); }

__attribute__((constructor)) static void create_key(void) {
    memory_key = FlsAlloc(free_thread_memory);
}

void *fa_get_thread_local_buffer(size_t size) {
    void *memory = FlsGetValue(memory_key);
    if (memory || !(memory = _aligned_malloc(size, 64))) return memory;
    if (FlsSetValue(memory_key, memory)) return memory;
    _aligned_free(memory);
    return NULL;
}

void *fa_map_pages(size_t length) {
    return VirtualAlloc(NULL, length, MEM_RESERVE | MEM_COMMIT, PAGE_READWRITE);
}

void fa_unmap_pages(void *base, size_t length) { (void)length, VirtualFree(base, 0, MEM_RELEASE); }

bool fa_mark_pages_reclaimable(void *base, size_t length) {
    return VirtualAlloc(base, length, MEM_RESET, PAGE_READWRITE);
}

/* On Windows, large pages require a privilege and can never be paged out. */
void fa_advise_huge_pages(void *start, size_t length) { (void)start, (void)length; }

bool fa_has_memory_limit(void) {
    JOBOBJECT_EXTENDED_LIMIT_INFORMATION job = {0};
    QueryInformationJobObject(NULL, JobObjectExtendedLimitInformation, &job, sizeof job, NULL);
    return job.BasicLimitInformation.LimitFlags &
           (JOB_OBJECT_LIMIT_PROCESS_MEMORY | JOB_OBJECT_LIMIT_JOB_MEMORY);
}
