// Matrix products of fp32 tensors with any strides, added in place. With `half`, both sides are rounded to bf16 as they
// are copied into the cache, so no bf16 tensor is ever held. An entry's sum has one order, whatever the rows and threads.
#include "tiles.h"

namespace {

// A thread's block of the right side stays in the L2 cache, while the rows of the left side pass by.
constexpr Index BLOCK_WORDS = 384, BLOCK_COLUMNS = 256, BLOCK_ROWS = 1536;
constexpr Index LEFT_STRIDE = BLOCK_WORDS + LANES;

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
void product_of(Operand left, Operand right, Index rows, Index columns, Index depth, Output out, int threads) {
    static thread_local Scratch scratch;
    constexpr Index STEP = Half ? 2 : 1;
    const bool packs_left = Half || left.depth != 1;
    float* packed = scratch.of((BLOCK_ROWS + LANES) * LEFT_STRIDE);
    const Index span = padded(blocks(depth, blocks(depth, STEP * BLOCK_WORDS)), STEP * LANES);
    const Index height = padded(blocks(rows, blocks(rows, BLOCK_ROWS)));
#pragma omp parallel num_threads(threads)
    {
        // Threads share out the columns, and the rows too if there are few columns.
        const Index team = omp_get_num_threads(), own = omp_get_thread_num();
        Index across = std::min(team, blocks(columns, TILE_COLUMNS));
        while (team % across) --across;
        const Index begin = share(columns, own % across, across, TILE_COLUMNS);
        const Index end = share(columns, own % across + 1, across, TILE_COLUMNS);
        const Index width = padded(blocks(end - begin, blocks(end - begin, BLOCK_COLUMNS)), TILE_COLUMNS);
        for (Index top = 0; top < rows; top += height)
            for (Index k = 0; k < depth; k += span) {
                const Index count = std::min(height, rows - top), length = std::min(span, depth - k);
                Operand block = left.at(top, k);
                if (packs_left) {
                    const Index from = share(count, own, team, LANES), to = share(count, own + 1, team, LANES);
                    pack<Half, false>(block.at(from, 0), to - from, length, LEFT_STRIDE,
                                      [=](Index row, Index word) { return packed + (from + row) * LEFT_STRIDE + word; });
                    block = {packed, LEFT_STRIDE, 1};
#pragma omp barrier
                }
                const Index from = share(count, own / across, team / across, TILE_ROWS);
                const Index to = share(count, own / across + 1, team / across, TILE_ROWS);
                Output target = out;
                target.accumulates |= k > 0;
                for (Index column = begin; column < end; column += width)
                    multiply_block<Half>(block.at(from, 0), right.at(column, k), to - from, std::min(width, end - column),
                                         length, target.at(top + from, column));
                if (packs_left) {
#pragma omp barrier
                }
            }
    }
}

}  // namespace

// No size may be 0.
extern "C" void product(const float* left, Index left_row, Index left_depth, const float* right, Index right_depth,
                        Index right_column, float* out, Index out_row, Index rows, Index columns, Index depth, double scale,
                        Index accumulates, const float* bias, Index half, Index threads) {
#ifdef __AVX512BF16__
    const auto run = half ? product_of<true> : product_of<false>;
#else
    const auto run = product_of<false>;
#endif
    run({left, left_row, left_depth}, {right, right_column, right_depth}, rows, columns, depth,
        {out, out_row, float(scale), bool(accumulates), bias}, threads);
}
