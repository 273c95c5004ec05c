// Operations on one token's vector at a time, each in one pass over memory. kernels/twins.py defines what they compute.
#include "vectors.h"

// Waking the other threads costs more than so few numbers do.
#define WORTH_THREADS(rows, width) ((rows) * (width) > 16384)
#define EACH_VECTOR(width) for (Index at = 0, left = (width); left > 0; at += LANES, left -= LANES)

namespace {

enum Kind { NONE, RELU, GELU, GELU_TANH, SILU };
struct Activated {
    Vector value, slope;
};

INLINE Vector sigmoid(Vector x) { return 1.f / (1.f + exponential(-x < 60.f ? -x : splat(60.f))); }

INLINE Activated activation(Index kind, Vector x) {
    switch (kind) {
        case RELU:
            return {x < 0.f ? Vector{} : x, x > 0.f ? splat(1) : Vector{}};
        case GELU: {
            // The normal distribution's tail, by formula 7.1.26 of Abramowitz and Stegun: it is off by under 1e-7.
            const Vector t = 1.f / (1.f + 0.2316419f * larger(x, -x)), bell = exponential(-0.5f * x * x);
            Vector series = splat(1.061405429f);
            UNROLL for (float term : {-1.453152027f, 1.421413741f, -0.284496736f, 0.254829592f}) series =
                series * t + term;
            const Vector tail = 0.5f * series * t * bell, below = x > 0.f ? 1.f - tail : tail;
            return {x * below, below + 0.3989422804f * x * bell};
        }
        case GELU_TANH: {
            constexpr float LINEAR = 1.5957691216f, CUBIC = 0.044715f * LINEAR;
            const Vector gate = sigmoid(x * (LINEAR + CUBIC * x * x));
            return {x * gate, gate + x * gate * (1.f - gate) * (LINEAR + 3 * CUBIC * x * x)};
        }
        case SILU: {
            const Vector gate = sigmoid(x);
            return {x * gate, gate + x * gate * (1.f - gate)};
        }
        default:
            return {x, splat(1)};
    }
}

INLINE Vector or_zero(const float* from, Index at, Index left) { return from ? load(from + at, left) : Vector{}; }

}  // namespace

// `total` gets the sum, if there is a branch. `moments` gets each row's mean and the inverse of its deviation.
extern "C" void add_norm(const float* residual, const float* branch, const Dropout* dropout, const float* weight,
                         const float* bias, double eps, Index centred, Index rows, Index width, float* total,
                         float* normed, float* moments, Index threads) {
#pragma omp parallel for num_threads(threads) if (WORTH_THREADS(rows, width))
    for (Index row = 0; row < rows; ++row) {
        const Index start = row * width;
        const float *mask = dropout->mask(row), *summed = (branch ? total : residual) + start;
        Vector sums{}, squares{};
        EACH_VECTOR(width) {
            const Vector values =
                load(residual + start + at, left) + masked(or_zero(branch, start + at, left), mask, at);
            if (branch) store(total + start + at, values, left);
            sums += values;
        }
        const float mean = centred ? sum(sums) / width : 0;
        EACH_VECTOR(width) {
            const Vector gap = first(load(summed + at, left) - mean, left);
            squares += gap * gap;
        }
        const float inverse = 1 / std::sqrt(sum(squares) / width + float(eps));
        EACH_VECTOR(width) {
            const Vector standard = (load(summed + at, left) - mean) * inverse;
            store(normed + start + at, standard * load(weight + at, left) + or_zero(bias, at, left), left);
        }
        moments[2 * row] = mean, moments[2 * row + 1] = inverse;
    }
}

// Any of the three incoming gradients may be null. `d_weights` is null, or zeros of [threads, 2, width].
extern "C" void add_norm_backward(const float* d_total, const float* d_normed, const float* d_normed_too,
                                  const float* total, const float* moments, const Dropout* dropout, const float* weight,
                                  Index centred, Index rows, Index width, float* d_residual, float* d_branch,
                                  float* d_weights, Index threads) {
#pragma omp parallel for num_threads(threads) if (WORTH_THREADS(rows, width))
    for (Index row = 0; row < rows; ++row) {
        const Index start = row * width;
        const float mean = moments[2 * row], inverse = moments[2 * row + 1], *mask = dropout->mask(row);
        float *own = d_weights ? d_weights + 2 * width * omp_get_thread_num() : nullptr, *out = d_residual + start;
        Vector sums{}, products{};
        EACH_VECTOR(width) {
            const Vector incoming = or_zero(d_normed, start + at, left) + or_zero(d_normed_too, start + at, left);
            const Vector standard = (load(total + start + at, left) - mean) * inverse,
                         slope = incoming * load(weight + at, left);
            if (own) add_to(own + at, incoming * standard, left), add_to(own + width + at, incoming, left);
            sums += slope, products += slope * standard;
            store(out + at, slope, left);
        }
        const float shift = centred ? sum(sums) / width : 0, tilt = sum(products) / width;
        EACH_VECTOR(width) {
            const Vector standard = (load(total + start + at, left) - mean) * inverse;
            const Vector slope =
                (load(out + at, left) - shift - standard * tilt) * inverse + or_zero(d_total, start + at, left);
            store(out + at, slope, left);
            if (d_branch) store(d_branch + start + at, masked(slope, mask, at), left);
        }
    }
}

// `width` is that of the output. If `gated`, a row of `values` is twice as wide.
extern "C" void activate(const float* values, Index kind, Index gated, const Dropout* dropout, const float* residual,
                         Index rows, Index width, float* out, Index threads) {
#pragma omp parallel for num_threads(threads) if (WORTH_THREADS(rows, width))
    for (Index row = 0; row < rows; ++row) {
        const float *from = values + row * width * (1 + gated), *mask = dropout->mask(row);
        EACH_VECTOR(width) {
            Vector found = activation(kind, load(from + at, left)).value;
            if (gated) found *= load(from + width + at, left);
            store(out + row * width + at, masked(found, mask, at) + or_zero(residual, row * width + at, left), left);
        }
    }
}

// `values` is null where the activation is the identity and there is no gate.
extern "C" void activate_backward(const float* d_out, const float* values, Index kind, Index gated,
                                  const Dropout* dropout, Index rows, Index width, float* d_values, Index threads) {
#pragma omp parallel for num_threads(threads) if (WORTH_THREADS(rows, width))
    for (Index row = 0; row < rows; ++row) {
        const Index start = row * width * (1 + gated);
        const float* mask = dropout->mask(row);
        EACH_VECTOR(width) {
            Vector incoming = masked(load(d_out + row * width + at, left), mask, at);
            const Activated found = activation(kind, or_zero(values, start + at, left));
            if (gated) {
                store(d_values + start + width + at, incoming * found.value, left);
                incoming *= load(values + start + width + at, left);
            }
            store(d_values + start + at, incoming * found.slope, left);
        }
    }
}

// The first `turned` of a token's `heads` are rotated, or with `backward` their gradient is.
extern "C" void rotate(const float* values, const float* cos, const float* sin, Index rows, Index heads, Index turned,
                       Index width, Index backward, float* out, Index threads) {
    const Index half = width / 2;
#pragma omp parallel for num_threads(threads) if (WORTH_THREADS(rows, heads * width))
    for (Index row = 0; row < rows; ++row) {
        const float *from = values + row * heads * width, *cosines = cos + row * width, *sines = sin + row * width;
        float* to = out + row * heads * width;
        for (Index head = 0; head < turned; ++head, from += width, to += width) EACH_VECTOR(half) {
                const Vector low = load(from + at, left), high = load(from + half + at, left);
                const Vector low_sine = load(sines + at, left), high_sine = load(sines + half + at, left);
                store(to + at, low * load(cosines + at, left) + high * (backward ? high_sine : -low_sine), left);
                store(to + half + at, high * load(cosines + half + at, left) + low * (backward ? -low_sine : high_sine),
                      left);
            }
        std::memcpy(to, from, 4 * (heads - turned) * width);
    }
}

// With `factors`, the logits become the gradient of the losses times those.
extern "C" void cross_entropy(float* logits, const Index* targets, double smoothing, const float* factors, Index rows,
                              Index width, float* losses, bool* hits, Index threads) {
#pragma omp parallel for num_threads(threads) if (WORTH_THREADS(rows, width))
    for (Index row = 0; row < rows; ++row) {
        float* own = logits + row * width;
        Vector tops = splat(-INFINITY), gaps{}, totals{};
        EACH_VECTOR(width) tops = larger(tops, first(load(own + at, left), left, -INFINITY));
        const float top = largest(tops), right = own[targets[row]] - top;
        EACH_VECTOR(width) {
            const Vector gap = load(own + at, left) - top, chance = first(exponential(gap), left);
            gaps += first(gap, left), totals += chance;
            if (factors) store(own + at, chance, left);
        }
        const float total = sum(totals);
        losses[row] = std::log(total) - (smoothing ? right + smoothing * (sum(gaps) / width - right) : right);
        hits[row] = right == 0;
        if (!factors) continue;
        const float scale = factors[row] / total, even = factors[row] * smoothing / width;
        EACH_VECTOR(width) store(own + at, load(own + at, left) * scale - even, left);
        own[targets[row]] += factors[row] * (smoothing - 1);
    }
}
