// Attention over packed rows, a row and a head at a time, with no padding. The scores of a block of queries stay in the
// cache, and the backward pass computes them again. kernels/twins.py defines what it computes.
#include "tiles.h"

// [tokens, heads, width], whose last dimension is contiguous.
struct Heads {
    float* data;
    Index token, head;

    float* at(Index place, Index number) const { return data + place * token + number * head; }
};

// As `Bias` in kernels/arguments.py. All are contiguous, and any may be null.
struct Bias {
    float *pairs, *by_query, *by_key;
};

struct Attention {
    Heads query, key, value;
    const Index *query_starts, *query_lengths, *key_starts, *key_lengths;
    Index rows, heads, key_heads, width, behind, ahead;
    Index continues;  // Whether a row's queries are its last tokens, and not its first.
    double scale;
    Dropout dropout;
    Bias bias;
    const Index* index;
    Index length, tokens, distances;
};

namespace {

constexpr Index BLOCK = 8 * TILE_ROWS;

void product(Operand left, const float* right, Index right_stride, Index rows, Index columns, Index depth, Output out) {
    for (Index column = 0; column < columns; column += TILE_COLUMNS)
        for (Index row = 0; row < rows; row += TILE_ROWS)
            multiply<false>(left.at(row, 0), right + column, right_stride, rows - row, columns - column, depth,
                            out.at(row, column));
}

// One row's keys and values of one head, and the queries that read them.
struct Work {
    const Attention& job;
    const Index row, key_head, first_query, first_key, queries, keys;
    const Index wide = padded(job.width),
                stride = padded(keys) | LANES;  // An odd number of vectors spreads over the cache.
    const Index skipped = job.continues ? keys - queries : 0;
    float* free;
    // The block in hand: its head, its queries, and the keys that they may see.
    Index head, top, count, begin, end;

    Work(const Attention& job, Index row, Index key_head)
        : job(job),
          row(row),
          key_head(key_head),
          first_query(job.query_starts[row]),
          first_key(job.key_starts[row]),
          queries(job.query_lengths[row]),
          keys(job.key_lengths[row]) {
        static thread_local Scratch scratch;
        free = scratch.of((3 * wide + 2 * BLOCK) * stride + 2 * BLOCK * wide);
    }

    float* take(Index floats) { return std::exchange(free, free + floats); }

    // As [tokens, wide].
    float* copy(const Heads& from, Index start, Index number, Index tokens, float* to) const {
        for (Index i = 0; i < tokens; ++i)
            for (Index at = 0; at < wide; at += LANES)
                store(to + i * wide + at, load(from.at(start + i, number) + at, job.width - at));
        return to;
    }

    // Keys or values as [wide, stride].
    float* transposed(const Heads& from) {
        float* to = take(wide * stride);
        pack<false, true>({from.at(first_key, key_head), from.token, 1}, keys, job.width, stride,
                          [=](Index key, Index word) { return to + word * stride + key; });
        return to;
    }

    template <typename Each>
    void blocks_of_queries(Each each) {
        const Index group = job.heads / job.key_heads;
        for (head = key_head * group; head < (key_head + 1) * group; ++head)
            for (top = 0; top < queries; top += BLOCK) {
                count = std::min(BLOCK, queries - top);
                begin = std::max<Index>(0, skipped + top - job.behind) / LANES * LANES,
                end = std::min(keys, skipped + top + count + job.ahead);
                each();
            }
    }

    // Visit the terms of query i: `whole(offset)` in `pairs`, and `single(key, by query's offset, by key's offset)`.
    template <typename Whole, typename Single>
    INLINE void bias_terms(Index i, Whole whole, Single single) const {
        if (job.bias.pairs) whole((head * job.length + top + i) * job.length);
        if (!job.index) return;
        const Index *index = job.index + (top + i) * job.length, base = head * job.tokens;
        for (Index j = begin; j < end; ++j)
            single(j, (base + first_query + top + i) * job.distances + index[j],
                   (base + first_key + j) * job.distances + index[j]);
    }

    // The softmax of the block's scores, as [count, stride].
    void weigh(const float* keys_across, float* weights) const {
        product({job.query.at(first_query + top, head), job.query.token, 1}, keys_across + begin, stride, count,
                end - begin, job.width, {weights + begin, stride});
        const Bias& bias = job.bias;
        for (Index i = 0; i < count; ++i) {
            float* own = weights + i * stride;
            bias_terms(
                i,
                [&](Index pairs) {
                    for (Index j = begin; j < end; j += LANES)
                        add_to(own + j, load(bias.pairs + pairs + j, end - j), LANES);
                },
                [&](Index j, Index query, Index key) {
                    own[j] += (bias.by_query ? bias.by_query[query] : 0) + (bias.by_key ? bias.by_key[key] : 0);
                });
            const Index place = skipped + top + i;
            const int32_t low = std::max<Index>(0, place - job.behind), high = std::min(end, place + job.ahead + 1);
            Vector tops = splat(-INFINITY), totals{};
            for (Index j = begin; j < end; j += LANES) {
                const Integers places = lanes() + int32_t(j);
                const Vector scores =
                    (places >= low) & (places < high) ? load(own + j) * float(job.scale) : splat(-INFINITY);
                store(own + j, scores);
                tops = larger(tops, scores);
            }
            const float best = largest(tops);
            for (Index j = begin; j < end; j += LANES) {
                const Vector chances = exponential(load(own + j) - best);
                store(own + j, chances);
                totals += chances;
            }
            const float inverse = 1 / sum(totals);
            for (Index j = begin; j < end; j += LANES) store(own + j, load(own + j) * inverse);
        }
    }

    void forward(const Heads& out) {
        const float *keys_across = transposed(job.key),
                    *values = copy(job.value, first_key, key_head, keys, take(wide * stride));
        float* weights = take(BLOCK * stride);
        blocks_of_queries([&] {
            weigh(keys_across, weights);
            for (Index i = 0; job.dropout.bank && i < count; ++i) {
                const float* mask = job.dropout.mask(row, top + i, head);
                for (Index j = begin; j < end; j += LANES)
                    store(weights + i * stride + j, masked(load(weights + i * stride + j), mask, j));
            }
            product({weights + begin, stride, 1}, values + begin * wide, wide, count, job.width, end - begin,
                    {out.at(first_query + top, head), out.token});
        });
    }

    // From the gradient of query i's dropped weights to that of its scores. The weights get their dropout.
    void through_softmax(Index i, float* weights, float* slopes, const Bias& d_bias) const {
        const float* mask = job.dropout.mask(row, top + i, head);
        Vector totals{};
        for (Index j = begin; j < end; j += LANES)
            totals += first(masked(load(weights + j), mask, j) * load(slopes + j), end - j);
        const float mean = sum(totals);
        for (Index j = begin; j < end; j += LANES) {
            const Vector chances = load(weights + j), dropped = masked(chances, mask, j);
            store(slopes + j, (dropped * load(slopes + j) - chances * mean) * float(job.scale));
            store(weights + j, dropped);
        }
        bias_terms(
            i,
            [&](Index pairs) {
                for (Index j = begin; d_bias.pairs && j < end; j += LANES)
                    add_to(d_bias.pairs + pairs + j, load(slopes + j), end - j);
            },
            [&](Index j, Index query, Index key) {
                if (d_bias.by_query) d_bias.by_query[query] += slopes[j];
                if (d_bias.by_key) d_bias.by_key[key] += slopes[j];
            });
    }

    void backward(const Heads& d_out, const Heads& d_query, const Heads& d_key, const Heads& d_value,
                  const Bias& d_bias) {
        const float *keys_across = transposed(job.key), *values_across = transposed(job.value);
        const float* own_keys = copy(job.key, first_key, key_head, keys, take(wide * stride));
        float *weights = take(BLOCK * stride), *slopes = take(BLOCK * stride), *asked = take(BLOCK * wide),
              *incoming = take(BLOCK * wide);
        for (Index j = 0; j < keys; ++j)
            for (const Heads* zeroed : {&d_key, &d_value})
                std::memset(zeroed->at(first_key + j, key_head), 0, 4 * job.width);
        blocks_of_queries([&] {
            const Index seen = end - begin;
            weigh(keys_across, weights);
            copy(job.query, first_query + top, head, count, asked),
                copy(d_out, first_query + top, head, count, incoming);
            product({incoming, wide, 1}, values_across + begin, stride, count, seen, job.width,
                    {slopes + begin, stride});
            for (Index i = 0; i < count; ++i) through_softmax(i, weights + i * stride, slopes + i * stride, d_bias);
            product({slopes + begin, stride, 1}, own_keys + begin * wide, wide, count, job.width, seen,
                    {d_query.at(first_query + top, head), d_query.token});
            product({slopes + begin, 1, stride}, asked, wide, seen, job.width, count,
                    {d_key.at(first_key + begin, key_head), d_key.token, 1, true});
            product({weights + begin, 1, stride}, incoming, wide, seen, job.width, count,
                    {d_value.at(first_key + begin, key_head), d_value.token, 1, true});
        });
    }
};

// If `by_head`, one thread takes all the rows of a head, so that they add to a shared gradient in order.
template <typename Each>
void each_work(const Attention& job, bool by_head, int threads, Each each) {
    const Index chunk = by_head ? job.rows : 1;
#pragma omp parallel for schedule(dynamic, chunk) num_threads(threads)
    for (Index task = 0; task < job.rows * job.key_heads; ++task)
        each(by_head ? Work(job, task % job.rows, task / job.rows)
                     : Work(job, task / job.key_heads, task % job.key_heads));
}

}  // namespace

extern "C" void attend(const Attention* job, const Heads* out, Index threads) {
    each_work(*job, false, threads, [=](Work work) { work.forward(*out); });
}

// The gradients of the bias start as zeros.
extern "C" void attend_backward(const Attention* job, const Heads* d_out, const Heads* d_query, const Heads* d_key,
                                const Heads* d_value, const Bias* d_bias, Index threads) {
    each_work(*job, d_bias->pairs, threads,
              [=](Work work) { work.backward(*d_out, *d_query, *d_key, *d_value, *d_bias); });
}
