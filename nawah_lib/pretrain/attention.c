// Flash attention for heads of width 64, in bfloat16, on CPUs with AVX512-BF16.
//
// Tensors are [batch, length, heads, 64]. The keys' length is a multiple of 64; the queries' is
// any. One thread owns one head of one sequence, so results do not depend on the thread count.
// The instruction multiplies pairs of neighbouring bfloat16s, so operands are arrays of `pair`.

#include <immintrin.h>
#include <math.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

enum { T = 64, PAIRS = T / 2, PACKED = T * PAIRS, STRIP = 16 };  // A tile is T x T.
typedef uint16_t bf16;
typedef uint32_t __attribute__((may_alias)) pair;
typedef struct { bf16 *data; int64_t batch, row; } Tensor;  // Strides count elements.
typedef struct { __m512 v[4][4]; } Sums;                    // 4 rows of 64 floats, in registers

#define INLINE static inline __attribute__((always_inline))
#define FOUR(i) _Pragma("GCC unroll 4") for (int i = 0; i < 4; i++)
#define SCALE 0.125f                // 1 / sqrt(64)
#define SCALE2 (SCALE * 1.44269504f)  // The same for powers of 2

INLINE bf16 *head_of(Tensor t, int64_t task, int64_t heads) {
    return t.data + task / heads * t.batch + task % heads * T;
}

// sums += A B, where A's element (row, k) is a[row * down + k * across] and B is [count][64].
INLINE Sums multiply(Sums s, const pair *a, int64_t down, int64_t across, const pair *b, int count) {
    for (int k = 0; k < count; k++, a += across, b += T) {
        __m512bh right[4];
        FOUR(j) right[j] = (__m512bh)_mm512_load_si512(b + 16 * j);
        FOUR(i) {
            __m512bh left = (__m512bh)_mm512_set1_epi32(a[i * down]);
            FOUR(j) s.v[i][j] = _mm512_dpbf16_ps(s.v[i][j], left, right[j]);
        }
    }
    return s;
}

INLINE Sums zeros(void) {
    Sums s;
    FOUR(i) FOUR(j) s.v[i][j] = _mm512_setzero_ps();
    return s;
}

// The same for `rows` rows of sums in memory.
INLINE void accumulate(float *sums, int rows, const pair *a, int64_t down, int64_t across,
                       const pair *b, int count) {
    for (int r = 0; r < rows; r += 4, sums += 4 * T) {
        Sums s;
        FOUR(i) FOUR(j) s.v[i][j] = _mm512_load_ps(sums + i * T + 16 * j);
        s = multiply(s, a + r * down, down, across, b, count);
        FOUR(i) FOUR(j) _mm512_store_ps(sums + i * T + 16 * j, s.v[i][j]);
    }
}

// 2^x, to a relative error of 1e-4, which is far below bfloat16's rounding.
INLINE __m512 power_of_two(__m512 x) {
    __m512 f = _mm512_reduce_ps(x, _MM_FROUND_TO_NEG_INF | _MM_FROUND_NO_EXC);
    return _mm512_scalef_ps(((0.07802452f * f + 0.22606716f) * f + 0.69583354f) * f + 0.99992522f, x);
}

INLINE __m512i narrow(__m512 first, __m512 second) {
    return (__m512i)_mm512_cvtne2ps_pbh(second, first);
}

INLINE __m512 widen(const bf16 *from) {
    __m512i wide = _mm512_cvtepu16_epi32(_mm256_loadu_si256((const __m256i *)from));
    return _mm512_castsi512_ps(_mm512_slli_epi32(wide, 16));
}

// From 16 values of one row and then 16 of the next, make 16 pairs of one from each.
INLINE __m512i interleave(__m512i halves) {
    __m512i lane = _mm512_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15);
    __m512i order = _mm512_mullo_epi32(lane, _mm512_set1_epi32(0x10001));
    return _mm512_permutexvar_epi16(_mm512_add_epi32(order, _mm512_set1_epi32(16 << 16)), halves);
}

// Lay rows out as the right operand of a product that sums over the rows.
static void pack_rows(pair *to, const bf16 *from, int64_t stride, int64_t rows) {
    for (int64_t r = 0; r < rows; r += 2, to += T, from += 2 * stride)
        FOUR(j) _mm512_store_si512(to + 16 * j, interleave(narrow(widen(from + 16 * j),
                                                                 widen(from + stride + 16 * j))));
}

// Lay each 64 rows out as the right operand of a product that sums over the columns.
static void pack_columns(pair *to, const bf16 *from, int64_t stride, int64_t rows) {
    for (int64_t r = 0; r < rows; r++)
        for (int k = 0; k < PAIRS; k++)
            to[r / T * PACKED + k * T + r % T] = ((const pair *)(from + r * stride))[k];
}

// Copy `rows` rows, and pad them with zeros to a multiple of 4, which is returned.
static int gather(pair *to, const bf16 *from, int64_t stride, int rows) {
    int padded = (rows + 3) / 4 * 4;
    for (int r = 0; r < rows; r++) memcpy(to + r * PAIRS, from + r * stride, T * sizeof(bf16));
    memset(to + rows * PAIRS, 0, (padded - rows) * T * sizeof(bf16));
    return padded;
}

INLINE void put_row(bf16 *to, const float *from, float scale) {
    for (int j = 0; j < T; j += 32)
        _mm512_storeu_si512(to + j, narrow(_mm512_load_ps(from + j) * scale,
                                           _mm512_load_ps(from + j + 16) * scale));
}

// `normaliser` [batch, heads, queries] receives log2 of each row's sum, for the backward pass.
// Both passes return 1 if memory ran out.
int forward(Tensor q, Tensor k, Tensor v, Tensor out, float *normaliser, int64_t batch,
            int64_t heads, int64_t queries, int64_t keys, int threads) {
    int failed = 0;
    const int64_t wide = keys + 32;  // Rows a power of two apart would share their cache sets.
#pragma omp parallel for num_threads(threads) schedule(dynamic) reduction(| : failed)
    for (int64_t task = 0; task < batch * heads; task++) {
        pair *key = aligned_alloc(64, sizeof(pair) * (2 * keys * PAIRS + 2 * STRIP * wide));
        if (!key) { failed = 1; continue; }
        pair *value = key + keys * PAIRS, *weights = value + keys * PAIRS;
        float *scores = (float *)(weights + STRIP * wide);
        _Alignas(64) pair query[STRIP * PAIRS];
        _Alignas(64) float mixed[STRIP * T];
        pack_columns(key, head_of(k, task, heads), k.row, keys);
        pack_rows(value, head_of(v, task, heads), v.row, keys);
        for (int64_t first = 0; first < queries; first += STRIP) {
            int rows = queries - first < STRIP ? queries - first : STRIP;
            int padded = gather(query, head_of(q, task, heads) + first * q.row, q.row, rows);
            __m512 tops[STRIP];
            float totals[STRIP];
            for (int r = 0; r < padded; r++) tops[r] = _mm512_set1_ps(-INFINITY);
            for (int64_t c = 0; c < keys; c += T)
                for (int r = 0; r < padded; r += 4) {
                    Sums s = multiply(zeros(), query + r * PAIRS, PAIRS, 1, key + c * PAIRS, PAIRS);
                    FOUR(i) FOUR(j) {
                        _mm512_store_ps(scores + (r + i) * wide + c + 16 * j, s.v[i][j]);
                        tops[r + i] = _mm512_max_ps(tops[r + i], s.v[i][j]);
                    }
                }
            for (int r = 0; r < padded; r++) {
                float top = _mm512_reduce_max_ps(tops[r]) * SCALE2;
                __m512 total = _mm512_setzero_ps();
                for (int64_t c = 0; c < keys; c += 32) {
                    __m512 a = power_of_two(_mm512_load_ps(scores + r * wide + c) * SCALE2 - top);
                    __m512 b = power_of_two(_mm512_load_ps(scores + r * wide + c + 16) * SCALE2 - top);
                    total += a + b;
                    _mm512_store_si512(weights + (r * wide + c) / 2, narrow(a, b));
                }
                totals[r] = _mm512_reduce_add_ps(total);
                if (r < rows) normaliser[task * queries + first + r] = top + log2f(totals[r]);
            }
            memset(mixed, 0, sizeof mixed);
            for (int64_t c = 0; c < keys; c += T)
                accumulate(mixed, padded, weights + c / 2, wide / 2, 1, value + c * PAIRS, PAIRS);
            for (int r = 0; r < rows; r++)
                put_row(head_of(out, task, heads) + (first + r) * out.row, mixed + r * T, 1 / totals[r]);
        }
        free(key);
    }
    return failed;
}

int backward(Tensor q, Tensor k, Tensor v, Tensor out, Tensor d_out, Tensor d_q, Tensor d_k,
             Tensor d_v, const float *normaliser, int64_t batch, int64_t heads, int64_t queries,
             int64_t keys, int threads) {
    int failed = 0;
#pragma omp parallel for num_threads(threads) schedule(dynamic) reduction(| : failed)
    for (int64_t task = 0; task < batch * heads; task++) {
        pair *key_columns = aligned_alloc(64, sizeof(pair) * keys * (3 * PAIRS + 2 * T));
        if (!key_columns) { failed = 1; continue; }
        pair *key_rows = key_columns + keys * PAIRS, *value_columns = key_rows + keys * PAIRS;
        float *d_key = (float *)(value_columns + keys * PAIRS), *d_value = d_key + keys * T;
        _Alignas(64) pair query[PACKED], query_rows[PACKED], slope[PACKED], slope_rows[PACKED];
        _Alignas(64) pair weight_rows[PACKED], d_scores[PACKED], d_score_rows[PACKED];
        _Alignas(64) float d_query[T * T], weights[4 * T], shift[T], mean[T];
        pack_columns(key_columns, head_of(k, task, heads), k.row, keys);
        pack_rows(key_rows, head_of(k, task, heads), k.row, keys);
        pack_columns(value_columns, head_of(v, task, heads), v.row, keys);
        memset(d_key, 0, sizeof(float) * 2 * keys * T);
        for (int64_t first = 0; first < queries; first += T) {
            int rows = queries - first < T ? queries - first : T;
            int padded = gather(query, head_of(q, task, heads) + first * q.row, q.row, rows);
            gather(slope, head_of(d_out, task, heads) + first * d_out.row, d_out.row, rows);
            pack_rows(query_rows, (bf16 *)query, T, padded);
            pack_rows(slope_rows, (bf16 *)slope, T, padded);
            for (int r = 0; r < padded; r++) {
                shift[r] = mean[r] = 0;
                if (r >= rows) continue;
                const bf16 *result = head_of(out, task, heads) + (first + r) * out.row;
                __m512 dot = _mm512_setzero_ps();
                FOUR(j) dot += widen(result + 16 * j) * widen((bf16 *)slope + r * T + 16 * j);
                mean[r] = _mm512_reduce_add_ps(dot);  // Of the weights' gradients, by weight
                shift[r] = normaliser[task * queries + first + r];
            }
            memset(d_query, 0, sizeof d_query);
            for (int64_t c = 0; c < keys; c += T) {
                for (int r = 0; r < padded; r += 4) {
                    Sums s = multiply(zeros(), query + r * PAIRS, PAIRS, 1, key_columns + c * PAIRS, PAIRS);
                    FOUR(i) FOUR(j) {
                        s.v[i][j] = power_of_two(s.v[i][j] * SCALE2 - shift[r + i]);
                        _mm512_store_ps(weights + i * T + 16 * j, s.v[i][j]);
                        if (i % 2)
                            _mm512_store_si512(weight_rows + (r + i) / 2 * T + 16 * j,
                                               interleave(narrow(s.v[i - 1][j], s.v[i][j])));
                    }
                    s = multiply(zeros(), slope + r * PAIRS, PAIRS, 1, value_columns + c * PAIRS, PAIRS);
                    FOUR(i) FOUR(j) {
                        s.v[i][j] = (s.v[i][j] - mean[r + i]) * _mm512_load_ps(weights + i * T + 16 * j);
                        if (i % 2)
                            _mm512_store_si512(d_score_rows + (r + i) / 2 * T + 16 * j,
                                               interleave(narrow(s.v[i - 1][j], s.v[i][j])));
                        if (j % 2)
                            _mm512_store_si512(d_scores + (r + i) * PAIRS + 8 * (j - 1),
                                               narrow(s.v[i][j - 1], s.v[i][j]));
                    }
                }
                accumulate(d_query, padded, d_scores, PAIRS, 1, key_rows + c * PAIRS, PAIRS);
                accumulate(d_key + c * T, T, d_score_rows, 1, T, query_rows, padded / 2);
                accumulate(d_value + c * T, T, weight_rows, 1, T, slope_rows, padded / 2);
            }
            for (int r = 0; r < rows; r++)
                put_row(head_of(d_q, task, heads) + (first + r) * d_q.row, d_query + r * T, SCALE);
        }
        for (int64_t r = 0; r < keys; r++) {
            put_row(head_of(d_k, task, heads) + r * d_k.row, d_key + r * T, SCALE);
            put_row(head_of(d_v, task, heads) + r * d_v.row, d_value + r * T, 1);
        }
        free(key_columns);
    }
    return failed;
}
