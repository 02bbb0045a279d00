#include "layout/gather_scatter.h"

#include "layout/half.h"
#include "math/extended_precision.h"

#define STAGING_SIZE 256 /* elements per staging buffer, used for type conversion */

INLINE void copy_strided(char *restrict dst, ptrdiff_t dst_stride, const char *restrict src,
                         ptrdiff_t src_stride, ptrdiff_t count, ptrdiff_t item_size) {
    _Pragma("GCC unroll 4") for (ptrdiff_t i = 0; i < count; i++) {
        memcpy(dst + i * dst_stride, src + i * src_stride, item_size);
    }
}

/* With a constant stride, the compiler vectorizes the copy with shuffles. */
INLINE void copy_with_item_size(char *dst, ptrdiff_t dst_stride, const char *src,
                                ptrdiff_t src_stride, ptrdiff_t count, ptrdiff_t item_size) {
#define COPY_IF_STRIDE(item_stride)                                                                \
    if (dst_stride == item_size && src_stride == item_stride * item_size) {                        \
        copy_strided(dst, item_size, src, item_stride * item_size, count, item_size);              \
        return;                                                                                    \
    }
    if (item_size > 1 && count >= 2 * LANES) {
        COPY_IF_STRIDE(-1)
        COPY_IF_STRIDE(2)
        COPY_IF_STRIDE(3)
        COPY_IF_STRIDE(4)
    }
    copy_strided(dst, dst_stride, src, src_stride, count, item_size);
}

static void copy_items(void *dst, ptrdiff_t dst_stride, const void *src, ptrdiff_t src_stride,
                       ptrdiff_t count, ptrdiff_t item_size) {
    switch (item_size) {
    case 1: copy_with_item_size(dst, dst_stride, src, src_stride, count, 1); break;
    case 2: copy_with_item_size(dst, dst_stride, src, src_stride, count, 2); break;
    case 4: copy_with_item_size(dst, dst_stride, src, src_stride, count, 4); break;
    case 8: copy_with_item_size(dst, dst_stride, src, src_stride, count, 8); break;
    default: copy_strided(dst, dst_stride, src, src_stride, count, 16);
    }
}

static void swap_bytes(char *items, ptrdiff_t count, ptrdiff_t item_size) {
#define SWAP_BYTES(width)                                                                          \
    for (ptrdiff_t i = 0; item_size * 8 == width && i < count; i++) {                              \
        uint##width##_t item;                                                                      \
        memcpy(&item, items + i * sizeof item, sizeof item);                                       \
        item = __builtin_bswap##width(item);                                                       \
        memcpy(items + i * sizeof item, &item, sizeof item);                                       \
    }
    SWAP_BYTES(16)
    SWAP_BYTES(32)
    SWAP_BYTES(64)
}

static void convert_to_real(real *restrict dst, const char *restrict src, fa_type type,
                            ptrdiff_t count) {
    ptrdiff_t i = 0;
#if FA_BITS == 32
    for (; type == FA_F16 && i + LANES <= count; i += LANES)
        v_store(dst + i, v_load_f16(src + i * 2));
#endif
#define CONVERT_CASE(tag, item_type, value)                                                        \
    case tag:                                                                                      \
        for (; i < count; i++) {                                                                   \
            item_type item;                                                                        \
            memcpy(&item, src + i * sizeof item, sizeof item);                                     \
            dst[i] = (real)(value);                                                                \
        }                                                                                          \
        break;
    switch (type) {
        CONVERT_CASE(FA_F32, float, item)
        CONVERT_CASE(FA_F64, double, item)
        CONVERT_CASE(FA_F16, uint16_t, fa_f16_to_f32(item))
        CONVERT_CASE(FA_BF16, uint16_t, fa_bf16_to_f32(item))
        CONVERT_CASE(FA_BOOL, uint8_t, (int32_t)(item != 0))
        CONVERT_CASE(FA_I8, int8_t, item)
        CONVERT_CASE(FA_U8, uint8_t, item)
        CONVERT_CASE(FA_I16, int16_t, item)
        CONVERT_CASE(FA_U16, uint16_t, item)
        CONVERT_CASE(FA_I32, int32_t, item)
        CONVERT_CASE(FA_U32, uint32_t, item)
        CONVERT_CASE(FA_I64, int64_t, item)
        CONVERT_CASE(FA_U64, uint64_t, item)
    }
}

/* type is the compute dtype or, from float32, a 16-bit float. A result can have no other type. */
static void convert_from_real(char *dst, fa_type type, const real *src, ptrdiff_t count) {
    if (type == REAL_TYPE) {
        memcpy(dst, src, count * sizeof(real));
        return;
    }
#if FA_BITS == 32
    uint16_t tail[LANES];
    ptrdiff_t i = 0;
    for (; type == FA_BF16 && i + 2 * LANES <= count; i += 2 * LANES) {
        v_store_bf16_pair(dst + i * 2, v_load(src + i), v_load(src + i + LANES));
    }
    for (; i < count; i += LANES) {
        bool is_full_vector = i + LANES <= count;
        (type == FA_F16 ? v_store_f16 : v_store_bf16)(is_full_vector ? dst + i * 2 : (char *)tail,
                                                      v_load(src + i));
        if (!is_full_vector) memcpy(dst + i * 2, tail, (count - i) * 2);
    }
#endif
}

static void gather_line(real *dst, fa_operand src, ptrdiff_t stride, ptrdiff_t count) {
    ptrdiff_t item_size = fa_item_size(src.type);
    if (!src.is_byte_swapped && stride == item_size) {
        convert_to_real(dst, src.data, src.type, count);
    } else if (!src.is_byte_swapped && src.type == REAL_TYPE) {
        copy_items(dst, item_size, src.data, stride, count, item_size);
    } else {
        _Alignas(64) char staging[STAGING_SIZE * 8];
        for (ptrdiff_t i = 0; i < count; i += STAGING_SIZE) {
            ptrdiff_t batch_size = fa_min(STAGING_SIZE, count - i);
            copy_items(staging, item_size, src.data + i * stride, stride, batch_size, item_size);
            if (src.is_byte_swapped) swap_bytes(staging, batch_size, item_size);
            convert_to_real(dst + i, staging, src.type, batch_size);
        }
    }
}

static void scatter_line(fa_operand dst, ptrdiff_t stride, const real *src, ptrdiff_t count) {
    ptrdiff_t item_size = fa_item_size(dst.type);
    if (!dst.is_byte_swapped && stride == item_size) {
        convert_from_real(dst.data, dst.type, src, count);
    } else if (!dst.is_byte_swapped && dst.type == REAL_TYPE) {
        copy_items(dst.data, stride, src, item_size, count, item_size);
    } else {
        _Alignas(64) char staging[STAGING_SIZE * 8];
        for (ptrdiff_t i = 0; i < count; i += STAGING_SIZE) {
            ptrdiff_t batch_size = fa_min(STAGING_SIZE, count - i);
            convert_from_real(staging, dst.type, src + i, batch_size);
            if (dst.is_byte_swapped) swap_bytes(staging, batch_size, item_size);
            copy_items(dst.data + i * stride, stride, staging, item_size, batch_size, item_size);
        }
    }
}

/* Branch-free, because an irregular mask would cause mispredictions. */
INLINE void copy_where(char *dst, ptrdiff_t stride, const char *src, const char *where,
                       ptrdiff_t where_stride, ptrdiff_t count, ptrdiff_t item_size) {
    char discarded[8];
    _Pragma("GCC unroll 4") for (ptrdiff_t i = 0; i < count; i++) {
        uintptr_t select_mask = -(uintptr_t)(where[i * where_stride] != 0);
        uintptr_t address =
            ((uintptr_t)(dst + i * stride) & select_mask) | ((uintptr_t)discarded & ~select_mask);
        memcpy((char *)address, src + i * item_size, item_size);
    }
}

/* Requires count <= STAGING_SIZE. */
static void scatter_line_where(fa_operand dst, ptrdiff_t stride, const real *src, const char *where,
                               ptrdiff_t where_stride, ptrdiff_t count) {
    if (where_stride == 0 || where_stride == 1) {
        static const char all_false[STAGING_SIZE];
        ptrdiff_t flag_count = where_stride ? count : 1;
        if (!memcmp(where, all_false, flag_count)) return;
        if (!memchr(where, 0, flag_count)) {
            scatter_line(dst, stride, src, count);
            return;
        }
    }
    _Alignas(64) char staging[STAGING_SIZE * REAL_SIZE];
    scatter_line((fa_operand){staging, dst.type, dst.is_byte_swapped}, fa_item_size(dst.type), src,
                 count);
    if (dst.type == REAL_TYPE) {
        copy_where(dst.data, stride, staging, where, where_stride, count, REAL_SIZE);
    } else {
        copy_where(dst.data, stride, staging, where, where_stride, count, 2);
    }
}

/* Merges all lines into one if they are adjacent both in the operand and in the tile. */
INLINE strided_2d merge_lines(const strided_2d *region, ptrdiff_t pitch) {
    bool is_contiguous =
        pitch == region->width && region->line_stride == region->stride * region->width;
    return is_contiguous
               ? (strided_2d){region->origin, 1, region->lines * region->width, 0, region->stride}
               : *region;
}

INLINE bool is_native_real(const strided_2d *region) {
    return region->origin.type == REAL_TYPE && !region->origin.is_byte_swapped;
}

#if HAS_LOOKUP_TRANSPOSE
/* Transposes short adjacent rows to or from one line per column, LANES rows at a time. Returns the
 * number of rows transferred. */
INLINE ptrdiff_t transpose_short_rows(const strided_2d *region, real *lines, ptrdiff_t pitch,
                                      bool is_gather) {
    const ptrdiff_t length = region->lines, vectorized_count = region->width / LANES * LANES;
    if (length < 2 || length > MAX_SHORT_ROW_LENGTH || !is_native_real(region) ||
        region->line_stride != REAL_SIZE || region->stride != length * REAL_SIZE) {
        return 0;
    }
    /* The index in `staged` of each lane of each result vector. Zero-initialized, because GCC also
     * compares the unused entries. */
    vec source_index[MAX_SHORT_ROW_LENGTH] = {0};
    for (int j = 0; j < length; j++) {
        vec flat_index = v_iota() + (real)(j * LANES);
        vec row = v_round((flat_index + (real)0.5) / (real)length - (real)0.5);
        source_index[j] = is_gather ? v_iota() * (real)length + (real)j
                                    : (flat_index - row * (real)length) * LANES + row;
    }
    _Alignas(64) real staged[(MAX_SHORT_ROW_LENGTH + 1) * LANES];
    v_store(staged + length * LANES, v_splat(0));
    for (ptrdiff_t start = 0; start < vectorized_count; start += LANES) {
        char *rows = region->origin.data + start * region->stride;
        for (int j = 0; j < length; j++) {
            void *in_rows = rows + j * sizeof(vec), *in_lines = lines + j * pitch + start;
            v_store(staged + j * LANES, v_load(is_gather ? in_rows : in_lines));
        }
        for (int j = 0; j < length; j++) {
            void *in_rows = rows + j * sizeof(vec), *in_lines = lines + j * pitch + start;
            bits index = v_as_bits(source_index[j] + MAGIC_BIAS);
            vec v = v_lookup(staged, index);
            PRAGMA_UNROLL for (int table_offset = 2 * LANES;
                               table_offset < MAX_SHORT_ROW_LENGTH * LANES;
                               table_offset += 2 * LANES) {
                if (table_offset >= length * LANES) break;
                v = v_select(v_lt_n(source_index[j], (real)table_offset), v,
                             v_lookup(staged + table_offset, index));
            }
            v_store(is_gather ? in_lines : in_rows, v);
        }
    }
    return vectorized_count;
}
#endif

/* Transfers the part that transpose_short_rows can handle. Returns the remaining region, and
 * advances *lines to match. */
INLINE strided_2d transfer_transposable_part(const strided_2d *full_region, real **lines,
                                             ptrdiff_t pitch, bool is_gather) {
    strided_2d region = merge_lines(full_region, pitch);
#if HAS_LOOKUP_TRANSPOSE
    ptrdiff_t moved_count = transpose_short_rows(&region, *lines, pitch, is_gather);
    region.origin.data += moved_count * region.stride, region.width -= moved_count,
        *lines += moved_count;
    if (!region.width) region.lines = 0;
#else
    (void)lines, (void)is_gather;
#endif
    return region;
}

/* Whether the lines are adjacent in the tile and too short to amortize one loop each. */
INLINE bool has_short_lines(const strided_2d *region, ptrdiff_t pitch) {
    ptrdiff_t max_width = region->stride ? fa_max(LANES, 8) : 3; /* stride 0 is a fast fill */
    return region->width == pitch && region->width && region->width <= max_width &&
           region->lines > region->width;
}

/* Whether copy_items can copy each line as a single item. */
INLINE bool can_copy_lines_as_items(const strided_2d *region) {
    ptrdiff_t item_size = fa_item_size(region->origin.type), bytes = region->width * item_size;
    return region->stride == item_size && bytes <= 16 && !(bytes & (bytes - 1));
}

INLINE bool can_copy_lines_as_vectors(const strided_2d *region) {
    return is_native_real(region) && region->stride == REAL_SIZE && region->width <= LANES &&
           !can_copy_lines_as_items(region);
}

/* Copies `count` lines, beginning at line `start`, to or from the contiguous buffer `packed`. */
INLINE void repack_lines(const strided_2d *region, ptrdiff_t start, ptrdiff_t count, char *packed,
                         bool is_gather) {
    const ptrdiff_t bytes = region->width * fa_item_size(region->origin.type);
    const ptrdiff_t item_size =
        can_copy_lines_as_items(region) ? bytes : fa_item_size(region->origin.type);
    char *strided = region->origin.data + start * region->line_stride;
    for (ptrdiff_t offset = 0; offset < bytes; offset += item_size, strided += region->stride) {
        if (is_gather) {
            copy_items(packed + offset, bytes, strided, region->line_stride, count, item_size);
        } else {
            copy_items(strided, region->line_stride, packed + offset, bytes, count, item_size);
        }
    }
}

static void gather_short_lines(const strided_2d region, real *dst) {
    if (can_copy_lines_as_vectors(&region)) {
        /* A full-vector store spills into the next lines, so the last lines use a tail store. */
        const ptrdiff_t full_store_count = region.lines - (LANES - 1) / region.width;
        for (ptrdiff_t line = 0; line < region.lines; line++, dst += region.width) {
            vec v = v_load_tail(region.origin.data + line * region.line_stride, (int)region.width);
            LIKELY(line < full_store_count) ? v_store(dst, v)
                                            : v_store_tail(dst, v, (int)region.width);
        }
    } else if (is_native_real(&region)) {
        repack_lines(&region, 0, region.lines, (char *)dst, true);
    } else {
        _Alignas(64) char staging[STAGING_SIZE * 8];
        const fa_operand staged = {staging, region.origin.type, region.origin.is_byte_swapped};
        for (ptrdiff_t line = 0, batch_size; line < region.lines;
             line += batch_size, dst += batch_size * region.width) {
            batch_size = fa_min(STAGING_SIZE / region.width, region.lines - line);
            repack_lines(&region, line, batch_size, staging, true);
            gather_line(dst, staged, fa_item_size(staged.type), batch_size * region.width);
        }
    }
}

static void scatter_short_lines(const strided_2d region, real *src) {
    if (can_copy_lines_as_vectors(&region)) {
        for (ptrdiff_t line = 0; line < region.lines; line++, src += region.width) {
            v_store_tail(region.origin.data + line * region.line_stride, v_load(src),
                         (int)region.width);
        }
    } else if (is_native_real(&region)) {
        repack_lines(&region, 0, region.lines, (char *)src, false);
    } else {
        _Alignas(64) char staging[STAGING_SIZE * 8];
        const fa_operand staged = {staging, region.origin.type, region.origin.is_byte_swapped};
        for (ptrdiff_t line = 0, batch_size; line < region.lines;
             line += batch_size, src += batch_size * region.width) {
            batch_size = fa_min(STAGING_SIZE / region.width, region.lines - line);
            scatter_line(staged, fa_item_size(staged.type), src, batch_size * region.width);
            repack_lines(&region, line, batch_size, staging, false);
        }
    }
}

void BACKEND(gather)(const strided_2d *src, real *dst, ptrdiff_t pitch) {
    strided_2d region = transfer_transposable_part(src, &dst, pitch, true);
    if (has_short_lines(&region, pitch)) {
        gather_short_lines(region, dst);
        return;
    }
    ptrdiff_t tail_start = (region.width - 1) / LANES * LANES;
    int tail_count = (int)(region.width - tail_start);
    bool is_real = is_native_real(&region);
    for (ptrdiff_t line = 0; line < region.lines; line++, dst += pitch) {
        fa_operand source = region.origin;
        source.data += line * region.line_stride;
        if (is_real && region.stride == REAL_SIZE) {
            for (ptrdiff_t i = 0; i < tail_start; i += LANES) {
                v_store(dst + i, v_load(source.data + i * REAL_SIZE));
            }
            v_store_tail(dst + tail_start,
                         v_load_tail(source.data + tail_start * REAL_SIZE, tail_count), tail_count);
        } else if (region.stride == 0) {
            real value;
            if (is_real) {
                memcpy(&value, source.data, sizeof value);
            } else {
                gather_line(&value, source, fa_item_size(source.type), 1);
            }
            for (ptrdiff_t i = 0; i < tail_start; i += LANES) v_store(dst + i, v_splat(value));
            v_store_tail(dst + tail_start, v_splat(value), tail_count);
        } else {
            gather_line(dst, source, region.stride, region.width);
        }
    }
}

void BACKEND(scatter)(const strided_2d *dst, real *src, ptrdiff_t pitch) {
    strided_2d region = transfer_transposable_part(dst, &src, pitch, false);
    if (has_short_lines(&region, pitch)) {
        scatter_short_lines(region, src);
        return;
    }
    ptrdiff_t tail_start = (region.width - 1) / LANES * LANES;
    bool contiguous = is_native_real(&region) && region.stride == REAL_SIZE;
    for (ptrdiff_t line = 0; line < region.lines; line++, src += pitch) {
        fa_operand target = region.origin;
        target.data += line * region.line_stride;
        if (contiguous) {
            for (ptrdiff_t i = 0; i < tail_start; i += LANES) {
                v_store(target.data + i * REAL_SIZE, v_load(src + i));
            }
            v_store_tail(target.data + tail_start * REAL_SIZE, v_load(src + tail_start),
                         (int)(region.width - tail_start));
        } else {
            scatter_line(target, region.stride, src, region.width);
        }
    }
}

void BACKEND(transfer_range)(transfer_function *transfer, const fa_layout *layout, int slot,
                             ptrdiff_t start, ptrdiff_t count, real *tile) {
    const fa_dim *inner = &layout->dim[layout->ndim - 1];
    while (count) {
        ptrdiff_t column = start % inner->extent;
        strided_2d region = {layout->operand[slot], 1, fa_min(count, inner->extent - column), 0,
                             inner->stride[slot]};
        region.origin.data += fa_offset(layout->dim, layout->ndim, slot, start);
        if (layout->ndim > 1 && region.width == inner->extent) {
            ptrdiff_t line = start / inner->extent % inner[-1].extent;
            region.lines = fa_min(count / inner->extent, inner[-1].extent - line);
            region.line_stride = inner[-1].stride[slot];
        }
        transfer(&region, tile, region.width);
        ptrdiff_t moved_count = region.lines * region.width;
        start += moved_count, count -= moved_count, tile += moved_count;
    }
}

void BACKEND(scatter_where)(const fa_layout *layout, ptrdiff_t start, ptrdiff_t count,
                            const real *tile) {
    const fa_dim *inner = &layout->dim[layout->ndim - 1];
    for (ptrdiff_t batch_size; count;
         start += batch_size, count -= batch_size, tile += batch_size) {
        batch_size = fa_min(fa_min(count, STAGING_SIZE), inner->extent - start % inner->extent);
        fa_operand out = layout->operand[FA_OUT];
        out.data += fa_offset(layout->dim, layout->ndim, FA_OUT, start);
        const char *where =
            layout->operand[FA_WHERE].data + fa_offset(layout->dim, layout->ndim, FA_WHERE, start);
        scatter_line_where(out, inner->stride[FA_OUT], tile, where, inner->stride[FA_WHERE],
                           batch_size);
    }
}
