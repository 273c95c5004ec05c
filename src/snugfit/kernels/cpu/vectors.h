// The widest vector of floats that the compiler's target has, in GCC's vector extensions.
#pragma once
#include <omp.h>

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <utility>
#include <vector>
#ifdef __AVX512F__
#include <immintrin.h>
#endif

#define INLINE inline __attribute__((always_inline))
#define UNROLL _Pragma("GCC unroll 16")

using Index = int64_t;
#if defined(__AVX512F__)
constexpr Index LANES = 16;
#else
constexpr Index LANES = 8;
#endif
using Vector = float __attribute__((vector_size(4 * LANES)));
using Integers = int32_t __attribute__((vector_size(4 * LANES)));

INLINE Index blocks(Index count, Index size) { return (count + size - 1) / size; }
INLINE Index padded(Index count, Index size = LANES) { return blocks(count, size) * size; }
INLINE Vector splat(float value) { return value - Vector{}; }

template <size_t... Lane>
INLINE Integers lanes(std::index_sequence<Lane...>) {
    return Integers{Lane...};
}
INLINE Integers lanes() { return lanes(std::make_index_sequence<LANES>()); }

// `count` floats remain at `from`. Lanes past them are zero.
INLINE Vector load(const float* from, Index count = LANES) {
    Vector values{};
    if (count >= LANES) std::memcpy(&values, from, sizeof values);
#ifdef __AVX512F__
    else if (count > 0)
        values = _mm512_maskz_loadu_ps((1u << count) - 1, from);
#else
    else if (count > 0)
        std::memcpy(&values, from, 4 * count);
#endif
    return values;
}

INLINE void store(float* to, Vector values, Index count = LANES) {
    if (count >= LANES) std::memcpy(to, &values, sizeof values);
#ifdef __AVX512F__
    else if (count > 0)
        _mm512_mask_storeu_ps(to, (1u << count) - 1, values);
#else
    else if (count > 0)
        std::memcpy(to, &values, 4 * count);
#endif
}

INLINE void add_to(float* to, Vector values, Index count) { store(to, load(to, count) + values, count); }

// The first `count` lanes of `values`, and `other` in the rest.
INLINE Vector first(Vector values, Index count, float other = 0) {
    return lanes() < int32_t(std::min(count, LANES)) ? values : splat(other);
}

INLINE Vector larger(Vector one, Vector other) { return one > other ? one : other; }

template <size_t Distance, size_t... Lane>
INLINE Vector swapped(Vector values, std::index_sequence<Lane...>) {
    return __builtin_shuffle(values, Integers{(Lane ^ Distance)...});
}

template <size_t Distance = LANES / 2, typename Combine>
INLINE float reduce(Vector values, Combine combine) {
    values = combine(values, swapped<Distance>(values, std::make_index_sequence<LANES>()));
    if constexpr (Distance > 1) return reduce<Distance / 2>(values, combine);
    return values[0];
}

INLINE float sum(Vector values) {
    return reduce(values, [](Vector one, Vector other) { return one + other; });
}
INLINE float largest(Vector values) { return reduce(values, larger); }

template <size_t Start, size_t... Lane>
INLINE Vector interleaved(Vector one, Vector other, std::index_sequence<Lane...>) {
    return __builtin_shuffle(one, other, Integers{(Start + Lane / 2 + Lane % 2 * LANES)...});
}

INLINE void transpose(Vector (&tile)[LANES]) {
    UNROLL for (int round = 1; round < LANES; round *= 2) {
        Vector mixed[LANES];
        UNROLL for (int i = 0; i < LANES / 2; ++i) {
            mixed[2 * i] = interleaved<0>(tile[i], tile[i + LANES / 2], std::make_index_sequence<LANES>());
            mixed[2 * i + 1] = interleaved<LANES / 2>(tile[i], tile[i + LANES / 2], std::make_index_sequence<LANES>());
        }
        UNROLL for (int i = 0; i < LANES; ++i) tile[i] = mixed[i];
    }
}

// exp(x) = 2^n exp(r), with the Taylor series of exp(r). Under e^-60 it gives 0, since denormals are slow on some CPUs.
INLINE Vector exponential(Vector x) {
    constexpr float ROUNDER = 0x1.8p23f;  // Adding it leaves the nearest integer in the lowest bits.
    const Vector bounded = x > 88.f ? splat(88.f) : x, shifted = bounded * 1.44269504f + ROUNDER, n = shifted - ROUNDER;
    const Vector r = (bounded - n * 0.693359375f) + n * 2.12194440e-4f;  // ln 2, in two parts
    Vector series = splat(1.f / 5040);
    UNROLL for (float term : {1.f / 720, 1.f / 120, 1.f / 24, 1.f / 6, 0.5f, 1.f, 1.f}) series = series * r + term;
    return x < -60.f ? Vector{} : series * Vector((Integers(shifted) + 127) << 23);
}

// Aligned memory that only grows. It belongs to one thread, and holds whatever the last call left.
class Scratch {
    std::vector<Vector> held;

public:
    float* of(Index floats) {
        if (Index(held.size()) * LANES < floats) held.assign(blocks(floats, LANES), Vector{});
        return reinterpret_cast<float*>(held.data());
    }
};

// A dropout mask is a window into a bank of zeros and scales. These follow kernels/masks.py.
struct Dropout {
    const float* bank;  // Null without dropout.
    const Index* keys;
    Index salt, key_bits, bank_size, position_stride, lane_stride;

    INLINE const float* mask(Index row, Index position = 0, Index lane = 0) const {
        if (!bank) return nullptr;
        const Index key = keys[row] + position * position_stride + lane * lane_stride;
        return bank + (((key & key_bits) * salt >> 24) & (bank_size - 1));
    }
};

INLINE Vector masked(Vector values, const float* mask, Index at) { return mask ? values * load(mask + at) : values; }
