// The innermost loop of a matrix product, and the copying of matrices into the layout that it reads.
//
// Both work on 32-bit words along the summed dimension: one float, or with `Half` two bf16 numbers.
#pragma once
#include "vectors.h"

// A tile's sums fill most of the vector registers.
constexpr Index TILE_ROWS = 6, TILE_VECTORS = LANES == 8 ? 2 : 4, TILE_COLUMNS = TILE_VECTORS * LANES;

// Entry [i, k] is at `i * line + k * depth`, where k is the summed dimension. One of the two strides is 1.
struct Operand {
    const float* data;
    Index line, depth;

    INLINE Operand at(Index i, Index k) const { return {data + i * line + k * depth, line, depth}; }
};

// Where a product goes: times `scale`, and added to what is there if `accumulates`, or else to any `bias`.
struct Output {
    float* data;
    Index stride;
    float scale = 1;
    bool accumulates = false;
    const float* bias = nullptr;

    INLINE Output at(Index row, Index column) const {
        return {data + row * stride + column, stride, scale, accumulates, bias ? bias + column : nullptr};
    }
};

template <bool Half>
INLINE Vector multiply_add(Vector sums, Vector one, Vector other) {
#ifdef __AVX512BF16__
    if constexpr (Half) return _mm512_dpbf16_ps(sums, (__m512bh)one, (__m512bh)other);
#endif
    return sums + one * other;
}

// `right` holds a row of words for each step of the sum, and may be read up to a whole vector past `columns`.
template <bool Half, int Vectors>
void multiply_tile(Operand left, const float* right, Index right_stride, Index rows, Index columns, Index words,
                   Output out) {
    Vector sums[TILE_ROWS][Vectors] = {};
    const float* lines[TILE_ROWS];
    UNROLL for (Index i = 0; i < TILE_ROWS; ++i) {
        lines[i] = left.data + std::min(i, rows - 1) * left.line;
        UNROLL for (int j = 0; j < Vectors; ++j) __builtin_prefetch(out.data + i * out.stride + j * LANES, 1);
    }
    for (Index k = 0, at = 0; k < words; ++k, at += left.depth, right += right_stride) {
        Vector row[Vectors];
        UNROLL for (int j = 0; j < Vectors; ++j) row[j] = load(right + j * LANES);
        UNROLL for (int i = 0; i < TILE_ROWS; ++i) {
            int32_t word;
            std::memcpy(&word, lines[i] + at, 4);
            UNROLL for (int j = 0; j < Vectors; ++j) sums[i][j] =
                multiply_add<Half>(sums[i][j], Vector(word + Integers{}), row[j]);
        }
    }
    UNROLL for (int i = 0; i < TILE_ROWS; ++i) {
        if (i >= rows) break;
        float* to = out.data + i * out.stride;
        const float* base = out.accumulates ? to : out.bias;
        UNROLL for (int j = 0; j < Vectors; ++j) {
            const Index count = j + 1 < Vectors ? LANES : columns - j * LANES;
            store(to + j * LANES, sums[i][j] * out.scale + (base ? load(base + j * LANES, count) : Vector{}), count);
        }
    }
}

// Up to TILE_ROWS by TILE_COLUMNS entries of a product.
template <bool Half, int Vectors = TILE_VECTORS>
INLINE void multiply(Operand left, const float* right, Index right_stride, Index rows, Index columns, Index words,
                     Output out) {
    if constexpr (Vectors > 1) {
        if (columns <= (Vectors - 1) * LANES)
            return multiply<Half, Vectors - 1>(left, right, right_stride, rows, columns, words, out);
    }
    multiply_tile<Half, Vectors>(left, right, right_stride, rows, columns, words, out);
}

// Successive words of one line, which has `depth` floats left.
template <bool Half>
INLINE Vector words_along(const float* from, Index depth) {
#ifdef __AVX512BF16__
    if constexpr (Half) return (Vector)_mm512_cvtne2ps_pbh(load(from + LANES, depth - LANES), load(from, depth));
#endif
    return load(from, depth);
}

// One word of each of successive lines.
template <bool Half>
INLINE Vector words_across(Operand from, Index lines, Index depth) {
    const Vector even = load(from.data, depth > 0 ? lines : 0);
#ifdef __AVX512BF16__
    if constexpr (Half) {
        const Vector odd = load(from.data + from.depth, depth > 1 ? lines : 0);
        const auto order = std::make_index_sequence<LANES>();
        return (Vector)_mm512_cvtne2ps_pbh(interleaved<LANES / 2>(even, odd, order), interleaved<0>(even, odd, order));
    }
#endif
    return even;
}

// Copy an operand in square tiles, filled up with zeros. `place(line, word)` is where a tile starts, and its rows are
// `stride` apart. A row holds one word of many lines if `ByWord`, and otherwise many words of one line.
template <bool Half, bool ByWord, typename Place>
INLINE void pack(Operand from, Index lines, Index depth, Index stride, Place place) {
    constexpr Index STEP = Half ? 2 : 1;
    const Index words = blocks(depth, STEP);
    Vector tile[LANES];
    const auto put = [&](Index line, Index word, bool transposes) __attribute__((always_inline)) {
        if (transposes) transpose(tile);
        float* to = place(line, word);
        UNROLL for (int i = 0; i < LANES; ++i) store(to + i * stride, tile[i]);
    };
    if (from.depth == 1) {
        for (Index line = 0; line < lines; line += LANES)
            for (Index word = 0; word < words; word += LANES) {
                UNROLL for (int i = 0; i < LANES; ++i) tile[i] =
                    words_along<Half>(from.at(line + i, word * STEP).data, line + i < lines ? depth - word * STEP : 0);
                put(line, word, ByWord);
            }
    } else {
        for (Index word = 0; word < words; word += LANES)
            for (Index line = 0; line < lines; line += LANES) {
                UNROLL for (int i = 0; i < LANES; ++i) tile[i] =
                    words_across<Half>(from.at(line, (word + i) * STEP), lines - line, depth - (word + i) * STEP);
                put(line, word, !ByWord);
            }
    }
}
