/* malloc returns a freed array's pages to the OS, and faulting them in again takes longer than the
 * activation. So freed mappings are cached: the newest stay resident, and the others are marked as
 * reclaimable by the OS. Blocks from malloc are not cached, because one would pin the whole heap
 * below it. */
#include "runtime/allocator.h"

#include <stdatomic.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

#include "os/os.h"

#define CACHE_LINE_BYTES 64
#define PAGE_BYTES 4096
#define HUGE_PAGE_BYTES ((size_t)2 << 20)
#define MMAP_THRESHOLD ((size_t)256 << 10)
#define LARGE_THRESHOLD ((size_t)16 << 20)
#define MAX_CACHE_BYTES ((size_t)256 << 20)
#define MAX_CACHE_ENTRIES 128
#define MAX_RESIDENT_BYTES LARGE_THRESHOLD /* marking takes 1/3 as long as writing */

typedef struct {
    char *base;
    size_t length; /* 0 for a block from malloc */
} mapping;

/* Stored immediately before the data. */
typedef struct {
    mapping memory;
    size_t size;
} block_header;

static block_header *get_header(void *data) { return (block_header *)data - 1; }
static size_t round_up(size_t size, size_t multiple) {
    return (size + multiple - 1) / multiple * multiple;
}
static size_t get_padded_size(size_t size) {
    return size + PAGE_BYTES + CACHE_LINE_BYTES + sizeof(block_header);
}

/* Rounds up to a size class, so that a cached block can be reused for results of similar size. */
static size_t get_mapping_length(size_t size) {
    if (size >= LARGE_THRESHOLD) return round_up(size, HUGE_PAGE_BYTES) + 2 * HUGE_PAGE_BYTES;
    size_t granularity = MMAP_THRESHOLD / 4;
    while (granularity * 8 <= size) granularity *= 2;
    return round_up(get_padded_size(size), granularity);
}

/* Guards the cache. Its holder never waits for Python, so no Python thread can fork while it is
 * locked. */
static fa_mutex cache_mutex = FA_MUTEX_INITIALIZER;
static struct {
    mapping memory;
    bool is_reclaimable;
} cache[MAX_CACHE_ENTRIES]; /* oldest first */
static int cached_count;
static size_t cached_bytes;

static mapping remove_cache_entry(int index) {
    mapping memory = cache[index].memory;
    memmove(cache + index, cache + index + 1, (--cached_count - index) * sizeof *cache);
    cached_bytes -= memory.length;
    return memory;
}

static void release_mapping(mapping memory) { fa_unmap_pages(memory.base, memory.length); }

static void clear_cache(void) {
    while (cached_count) release_mapping(remove_cache_entry(0));
}

/* Disables the cache: a cached mapping counts toward the limit, and no other allocator could
 * reclaim it. */
static bool has_memory_limit;

static void refresh_memory_limits(void) {
    has_memory_limit = fa_has_memory_limit();
    if (has_memory_limit) clear_cache();
}

/* Keeps the newest MAX_RESIDENT_BYTES resident. Returns whether it marked any block. */
static bool mark_old_blocks_reclaimable(void) {
    size_t resident_bytes = 0;
    bool has_marked_any = false;
    for (int i = cached_count - 1; i >= 0; i--) {
        mapping memory = cache[i].memory;
        if (cache[i].is_reclaimable) continue;
        if (resident_bytes + memory.length <= MAX_RESIDENT_BYTES) {
            resident_bytes += memory.length;
            continue;
        }
        has_marked_any = cache[i].is_reclaimable = true;
        if (!fa_mark_pages_reclaimable(memory.base, memory.length))
            release_mapping(remove_cache_entry(i));
    }
    return has_marked_any;
}

static void insert_cache_entry(mapping memory) {
    while (cached_count == MAX_CACHE_ENTRIES || cached_bytes + memory.length > MAX_CACHE_BYTES)
        release_mapping(remove_cache_entry(0));
    cache[cached_count].memory = memory, cache[cached_count++].is_reclaimable = false;
    cached_bytes += memory.length;
    if (mark_old_blocks_reclaimable()) refresh_memory_limits(); /* too slow for every small call */
}

static _Thread_local const void *alias_hint;
static atomic_bool uses_huge_pages;

void fa_set_alias_avoidance_hint(const void *input) { alias_hint = input; }
void fa_use_huge_pages(bool enable) { uses_huge_pages = enable; }

static void advise_huge_pages(char *start, size_t size) {
    if (uses_huge_pages && size >= FA_HUGE_PAGE_THRESHOLD) fa_advise_huge_pages(start, size);
}

/* Writes the header and returns the data pointer. To avoid 4K aliasing, the data starts half a page
 * from the input, modulo the page size: if an output starts up to 512 bytes after its input, each
 * load appears to depend on a recent store and stalls. A block of LARGE_THRESHOLD or more is
 * aligned to a huge page instead, and is memory-bound anyway. */
static void *init_block(mapping memory, size_t size) {
    uintptr_t base = (uintptr_t)memory.base, start = base + sizeof(block_header);
    size_t offset = ((uintptr_t)alias_hint + PAGE_BYTES / 2 - base) % PAGE_BYTES;
    start = size >= LARGE_THRESHOLD ? round_up(start, HUGE_PAGE_BYTES)
                                    : round_up(start + offset, CACHE_LINE_BYTES);
    char *data = memory.base + (start - base);
    *get_header(data) = (block_header){memory, size};
    return data;
}

static void *allocate_from_heap(size_t size) {
    char *base = malloc(get_padded_size(size));
    if (!base) return NULL;
    advise_huge_pages(base, size);
    return init_block((mapping){base, 0}, size);
}

static void *allocate_new_mapping(size_t size) {
    size_t length = get_mapping_length(size);
    char *base = fa_map_pages(length);
    if (!base) {
        if (!cached_count) return NULL;
        clear_cache();
        return allocate_new_mapping(size);
    }
    char *data = init_block((mapping){base, length}, size);
    advise_huge_pages(data, size >= LARGE_THRESHOLD ? round_up(size, HUGE_PAGE_BYTES) : size);
    return data;
}

static void *allocate_large_block(size_t size) {
    size_t length = get_mapping_length(size);
    for (int i = cached_count - 1; i >= 0; i--) {
        if (cache[i].memory.length == length) return init_block(remove_cache_entry(i), size);
    }
    refresh_memory_limits();
    return has_memory_limit && size < LARGE_THRESHOLD ? allocate_from_heap(size)
                                                      : allocate_new_mapping(size);
}

void *fa_result_malloc(void *context, size_t size) {
    (void)context;
    if (size < MMAP_THRESHOLD) return allocate_from_heap(size);
    fa_mutex_lock(&cache_mutex);
    void *data = allocate_large_block(size);
    fa_mutex_unlock(&cache_mutex);
    return data;
}

void fa_result_free(void *context, void *data, size_t size) {
    (void)context, (void)size;
    if (!data) return;
    mapping memory = get_header(data)->memory;
    if (!memory.length) {
        free(memory.base);
        return;
    }
    fa_mutex_lock(&cache_mutex);
    (has_memory_limit || memory.length > MAX_CACHE_BYTES ? release_mapping
                                                         : insert_cache_entry)(memory);
    fa_mutex_unlock(&cache_mutex);
}

void *fa_result_calloc(void *context, size_t count, size_t size) {
    void *data = fa_result_malloc(context, count * size);
    return data ? memset(data, 0, count * size) : NULL;
}

void *fa_result_realloc(void *context, void *data, size_t size) {
    void *new_data = fa_result_malloc(context, size);
    if (new_data && data) {
        size_t old_size = get_header(data)->size;
        memcpy(new_data, data, old_size < size ? old_size : size);
        fa_result_free(context, data, old_size);
    }
    return new_data;
}
