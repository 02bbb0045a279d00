/* Counts the CPUs of a mocked machine with two processor groups. .ci/windows runs it under wine. */
#undef NDEBUG
#include <assert.h>
#include <windows.h>

static USHORT mock_group_count;
static DWORD_PTR mock_affinity_mask;

#define GetProcessGroupAffinity(process, count, groups) (*(count) = mock_group_count)
#define GetProcessAffinityMask(process, process_mask, system_mask)                                 \
    (*(process_mask) = *(system_mask) = mock_affinity_mask)
#define GetActiveProcessorCount(group) 128
#include "os/windows.c"

static int count_cpus(USHORT group_count, DWORD_PTR affinity_mask) {
    mock_group_count = group_count, mock_affinity_mask = affinity_mask;
    return fa_count_cpus(fa_get_thread_affinity());
}

int main(void) {
    assert(count_cpus(2, UINT64_MAX) == 128); /* Windows 11's default */
    assert(count_cpus(1, UINT64_MAX) == 64);  /* Windows 10's default */
    assert(count_cpus(2, 0) == 128);          /* threads were assigned to both groups */
    assert(count_cpus(1, 0xf0) == 4);         /* the process's affinity was set */
}
