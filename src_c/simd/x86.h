/* Operations common to AVX2 and AVX-512. The including header defines the types, OP and COMPARE. */

#define HAS_FMA 1

INLINE vec v_splat(real r) { return OP(set1)(r); }

INLINE void v_store_nontemporal(void *p, vec v) { OP(stream)(p, v); }
INLINE void v_store_fence(void) { _mm_sfence(); }

INLINE vec v_fma(vec a, vec b, vec c) { return OP(fmadd)(a, b, c); }
INLINE vec v_mul_add(vec a, vec b, vec c) { return v_fma(a, b, c); }
INLINE vec v_sqrt(vec x) { return OP(sqrt)(x); }

/* If either operand is NaN, these instructions return the second one. */
INLINE vec v_max(vec x, vec bound) { return OP(max)(bound, x); }
INLINE vec v_min(vec x, vec bound) { return OP(min)(bound, x); }

INLINE mask v_lt(vec a, vec b) { return COMPARE(a, b, _CMP_LT_OQ); }
INLINE mask v_le(vec a, vec b) { return COMPARE(a, b, _CMP_LE_OQ); }
INLINE mask v_eq(vec a, vec b) { return COMPARE(a, b, _CMP_EQ_OQ); }
INLINE mask v_nlt(vec a, vec b) { return COMPARE(a, b, _CMP_NLT_UQ); }
INLINE mask v_unordered(vec a, vec b) { return COMPARE(a, b, _CMP_UNORD_Q); }

#if FA_BITS == 32
/* Reads the indices through memory, because lane extraction would compete with the transpose for
 * the shuffle port. */
INLINE void v_gather4_addresses(const real (*table)[4], bits index, const real *rows[LANES]) {
    union {
        bits vector;
        uint16_t halves[2 * LANES];
    } offsets = {index + index}; /* in units of 8 bytes, the largest x86 address scale */
    __asm__("" : "+m"(offsets));
    PRAGMA_UNROLL for (int i = 0; i < LANES; i++) rows[i] =
        *table + 2 * (size_t)offsets.halves[2 * i];
}

/* Transposes each group of four lanes independently. */
INLINE void v_transpose4x4(const vec v[4], vec columns[4]) {
    vec low[2], high[2];
    PRAGMA_UNROLL for (int i = 0; i < 2; i++) {
        low[i] = OP(shuffle)(v[2 * i], v[2 * i + 1], 0x44);
        high[i] = OP(shuffle)(v[2 * i], v[2 * i + 1], 0xee);
    }
    columns[0] = OP(shuffle)(low[0], low[1], 0x88);
    columns[1] = OP(shuffle)(low[0], low[1], 0xdd);
    columns[2] = OP(shuffle)(high[0], high[1], 0x88);
    columns[3] = OP(shuffle)(high[0], high[1], 0xdd);
}
#endif
