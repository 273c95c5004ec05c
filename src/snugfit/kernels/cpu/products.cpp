// Matrix products of fp32 tensors with any strides, added in place. With `half`, both sides are rounded to bf16 as they
// are copied into the cache, so no bf16 tensor is ever held. An entry's sum has one order, whatever the rows and
// threads.
#include "tiles.h"

namespace {

// A thread's block of the right side stays in the L2 cache, while the rows of the left side pass by.
constexpr Index BLOCK_WORDS = 384, BLOCK_COLUMNS = 256, BLOCK_ROWS = 1536, FEW_ROWS = 192;
constexpr Index LEFT_STRIDE = BLOCK_WORDS + LANES;
// In multiplications: of copying a number, and of waking the other threads.
constexpr Index COPY_COST = 32, WORTH_THREADS = 1 << 19;

Index share(Index count, Index part, Index parts, Index unit) {
    return std::min(count, blocks(count, unit) * part / parts * unit);
}

template <bool Half>
void multiply_block(Operand left, Operand right, Index rows, Index columns, Index depth, Output out) {
    static thread_local Scratch scratch;
    const Index words = blocks(depth, Half ? 2 : 1), panel = padded(words);
    float* packed = scratch.of(BLOCK_WORDS * BLOCK_COLUMNS);
    pack<Half, true>(right, columns, depth, TILE_COLUMNS, [=](Index column, Index word) {
        return packed + (column / TILE_COLUMNS * panel + word) * TILE_COLUMNS + column % TILE_COLUMNS;
    });
    for (Index row = 0; row < rows; row += TILE_ROWS)
        for (Index column = 0; column < columns; column += TILE_COLUMNS)
            multiply<Half>(left.at(row, 0), packed + column * panel, TILE_COLUMNS, rows - row, columns - column, words,
                           out.at(row, column));
}

template <bool Half>
void multiply_part(Operand left, Operand right, Index rows, Index columns, Index depth, Output out) {
    static thread_local Scratch scratch;
    constexpr Index STEP = Half ? 2 : 1;
    const auto even = [](Index count, Index most, Index unit) {
        return padded(blocks(count, blocks(count, most)), unit);
    };
    const Index span = even(depth, STEP * BLOCK_WORDS, STEP * LANES),
                width = even(columns, BLOCK_COLUMNS, TILE_COLUMNS);
    // Rows that are multiplied only once are copied a few at a time, which stay in the cache.
    const Index height = even(rows, columns <= TILE_COLUMNS ? FEW_ROWS : BLOCK_ROWS, LANES);
    float* packed = Half || left.depth != 1 ? scratch.of(height * LEFT_STRIDE) : nullptr;
    for (Index top = 0; top < rows; top += height)
        for (Index k = 0; k < depth; k += span) {
            const Index count = std::min(height, rows - top), length = std::min(span, depth - k);
            Operand block = left.at(top, k);
            if (packed) {
                pack<Half, false>(block, count, length, LEFT_STRIDE,
                                  [=](Index row, Index word) { return packed + row * LEFT_STRIDE + word; });
                block = {packed, LEFT_STRIDE, 1};
            }
            Output target = out;
            target.accumulates |= k > 0;
            for (Index column = 0; column < columns; column += width)
                multiply_block<Half>(block, right.at(column, k), count, std::min(width, columns - column), length,
                                     target.at(top, column));
        }
}

// Each thread takes a rectangle of the output, and waits for no other. The squarest one has the least to copy.
template <bool Half>
void product_of(Operand left, Operand right, Index rows, Index columns, Index depth, Output out, int threads) {
#pragma omp parallel num_threads(threads) if (rows * columns * depth > WORTH_THREADS)
    {
        const Index team = omp_get_num_threads(), own = omp_get_thread_num();
        const auto cost = [=](Index across) {
            const Index high = padded(blocks(rows, team / across), TILE_ROWS),
                        wide = std::min(columns, padded(blocks(columns, across), TILE_COLUMNS));
            return high * wide + COPY_COST * (high + wide);
        };
        Index across = 1;
        for (Index tried = 2; tried <= team; ++tried)
            if (team % tried == 0 && cost(tried) < cost(across)) across = tried;
        const Index top = share(rows, own / across, team / across, TILE_ROWS),
                    bottom = share(rows, own / across + 1, team / across, TILE_ROWS);
        const Index begin = share(columns, own % across, across, TILE_COLUMNS),
                    end = share(columns, own % across + 1, across, TILE_COLUMNS);
        if (top < bottom && begin < end)
            multiply_part<Half>(left.at(top, 0), right.at(begin, 0), bottom - top, end - begin, depth,
                                out.at(top, begin));
    }
}

}  // namespace

// No size may be 0.
extern "C" void product(const float* left, Index left_row, Index left_depth, const float* right, Index right_depth,
                        Index right_column, float* out, Index out_row, Index rows, Index columns, Index depth,
                        double scale, Index accumulates, const float* bias, Index half, Index threads) {
#ifdef __AVX512BF16__
    const auto run = half ? product_of<true> : product_of<false>;
#else
    const auto run = product_of<false>;
#endif
    run({left, left_row, left_depth}, {right, right_column, right_depth}, rows, columns, depth,
        {out, out_row, float(scale), bool(accumulates), bias}, threads);
}
