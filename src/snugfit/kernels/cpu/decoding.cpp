// Attention of each row's last token over a KV cache, which is read where it lies. kernels/twins.py defines it.
#include "vectors.h"

namespace {

constexpr Index CACHE_LINE = 16, AHEAD = 2 * LANES;

// One head's keys or values of one row.
struct Cached {
    const float* data;
    const int32_t* slots;
    Index count, stride, width;

    // Those of LANES tokens. Past the end, the last one stands in.
    INLINE void at(Index first, const float* (&found)[LANES]) const {
        UNROLL for (Index i = 0; i < LANES; ++i) {
            found[i] = data + slots[std::min(first + i, count - 1)] * stride;
            const float* later = data + slots[std::min(first + i + AHEAD, count - 1)] * stride;
            for (Index k = 0; k < width; k += CACHE_LINE) __builtin_prefetch(later + k);
        }
    }
};

void score(const float* queries, Index group, const Cached& keys, float scale, float* scores) {
    const float* own[LANES];
    for (Index j = 0; j < keys.count; j += LANES) {
        keys.at(j, own);
        for (Index head = 0; head < group; ++head) {
            Vector sums[LANES] = {}, totals{};
            for (Index k = 0; k < keys.width; k += LANES) {
                const Vector query = load(queries + head * keys.width + k, keys.width - k);
                UNROLL for (Index i = 0; i < LANES; ++i) sums[i] += query * load(own[i] + k, keys.width - k);
            }
            transpose(sums);
            UNROLL for (Index i = 0; i < LANES; ++i) totals += sums[i];
            store(scores + head * padded(keys.count) + j, first(totals * scale, keys.count - j, -INFINITY));
        }
    }
}

void softmax(float* scores, Index count) {
    Vector tops = splat(-INFINITY), totals{};
    for (Index j = 0; j < count; j += LANES) tops = larger(tops, load(scores + j));
    const float best = largest(tops);
    for (Index j = 0; j < count; j += LANES) {
        const Vector chances = exponential(load(scores + j) - best);
        store(scores + j, chances);
        totals += chances;
    }
    const float inverse = 1 / sum(totals);
    for (Index j = 0; j < count; j += LANES) store(scores + j, load(scores + j) * inverse);
}

void mix(const float* weights, Index group, const Cached& values, float* out) {
    const float* own[LANES];
    std::memset(out, 0, 4 * group * values.width);
    for (Index j = 0; j < values.count; j += LANES) {
        values.at(j, own);
        for (Index head = 0; head < group; ++head) {
            Vector chances[LANES];
            UNROLL for (Index i = 0; i < LANES; ++i) chances[i] = splat(weights[head * padded(values.count) + j + i]);
            for (Index k = 0; k < values.width; k += LANES) {
                Vector total{};
                UNROLL for (Index i = 0; i < LANES; ++i) total += chances[i] * load(own[i] + k, values.width - k);
                add_to(out + head * values.width + k, total, values.width - k);
            }
        }
    }
}

}  // namespace

extern "C" void attend_cached(const float* query, const float* keys, const float* values, const int32_t* table,
                              const Index* seats, const Index* lengths, float* out, Index rows, Index heads,
                              Index width, Index key_heads, Index table_stride, Index window, double scale,
                              Index threads) {
    const Index group = heads / key_heads;
#pragma omp parallel for schedule(dynamic) num_threads(threads)
    for (Index task = 0; task < rows * key_heads; ++task) {
        static thread_local Scratch scratch;
        const Index row = task / key_heads, head = task % key_heads, count = std::min(lengths[row], window + 1);
        const int32_t* slots = table + seats[row] * table_stride + lengths[row] - count;
        const auto cached = [&](const float* data) {
            return Cached{data + head * width, slots, count, key_heads * width, width};
        };
        float* scores = scratch.of(group * padded(count));
        score(query + task * group * width, group, cached(keys), scale, scores);
        for (Index i = 0; i < group; ++i) softmax(scores + i * padded(count), count);
        mix(scores, group, cached(values), out + task * group * width);
    }
}
