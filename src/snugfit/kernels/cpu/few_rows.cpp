// A few rows times a weight matrix, as in decoding. A usual product spends much of that time copying the weights.
// This one copies the rows, and reads each weight once, where it lies, while it fetches the next ones.
#include "tiles.h"

namespace {

// The weight rows whose sums are written together.
constexpr Index BLOCK = TILE_ROWS * LANES;

// `panel` has up to TILE_COLUMNS inputs for each step of the sum. `ahead` is prefetched, `pace` bytes in each step.
template <int Vectors = TILE_VECTORS>
void sum_tile(Operand weights, Index count, const float* panel, Index rows, Index depth, const char* ahead, Index pace,
              float* to, Index stride) {
    if constexpr (Vectors > 1) {
        if (rows <= (Vectors - 1) * LANES)
            return sum_tile<Vectors - 1>(weights, count, panel, rows, depth, ahead, pace, to, stride);
    }
    Vector sums[TILE_ROWS][Vectors] = {};
    const float* lines[TILE_ROWS];
    UNROLL for (Index i = 0; i < TILE_ROWS; ++i) lines[i] = weights.at(std::min(i, count - 1), 0).data;
    for (Index k = 0; k < depth; ++k, panel += TILE_COLUMNS, ahead += pace) {
        __builtin_prefetch(ahead, 0, 2);
        Vector inputs[Vectors];
        UNROLL for (int j = 0; j < Vectors; ++j) inputs[j] = load(panel + j * LANES);
        UNROLL for (int i = 0; i < TILE_ROWS; ++i) {
            UNROLL for (int j = 0; j < Vectors; ++j) sums[i][j] += splat(lines[i][k]) * inputs[j];
        }
    }
    UNROLL for (int i = 0; i < TILE_ROWS; ++i) {
        UNROLL for (int j = 0; j < Vectors; ++j) store(to + i * stride + j * LANES, sums[i][j]);
    }
}

// `sums` has a line for each column of the output.
void write_transposed(const float* sums, Index rows, Index columns, Output out) {
    for (Index row = 0; row < rows; row += LANES)
        for (Index column = 0; column < columns; column += LANES) {
            Vector tile[LANES];
            UNROLL for (int i = 0; i < LANES; ++i) tile[i] = load(sums + (column + i) * padded(rows) + row);
            transpose(tile);
            const Vector bias = out.bias ? load(out.bias + column, columns - column) : Vector{};
            for (Index i = 0; i < std::min(LANES, rows - row); ++i)
                store(out.at(row + i, column).data, tile[i] + bias, columns - column);
        }
}

}  // namespace

// `inputs` and `weights` are contiguous. No size may be 0.
extern "C" void few_rows(const float* inputs, const float* weights, const float* bias, float* out, Index out_row,
                         Index rows, Index columns, Index depth, Index threads) {
    static thread_local Scratch shared;
    const Index panels = blocks(rows, TILE_COLUMNS), size = padded(depth) * TILE_COLUMNS;
    const Index pace = blocks(4 * TILE_ROWS, panels);
    float* packed = shared.of(panels * size);
    pack<false, true>({inputs, depth, 1}, rows, depth, TILE_COLUMNS, [=](Index row, Index k) {
        return packed + row / TILE_COLUMNS * size + k * TILE_COLUMNS + row % TILE_COLUMNS;
    });
#pragma omp parallel for schedule(static) num_threads(threads)
    for (Index block = 0; block < columns; block += BLOCK) {
        static thread_local Scratch scratch;
        float* sums = scratch.of(BLOCK * padded(rows));
        const Index count = std::min(BLOCK, columns - block);
        for (Index line = 0; line < count; line += TILE_ROWS) {
            const Operand own{weights + (block + line) * depth, depth, 1};
            const char* next = reinterpret_cast<const char*>(own.at(TILE_ROWS, 0).data);
            for (Index panel = 0; panel < panels; ++panel)
                sum_tile(own, count - line, packed + panel * size, rows - panel * TILE_COLUMNS, depth,
                         next + panel * pace * depth, pace, sums + line * padded(rows) + panel * TILE_COLUMNS,
                         padded(rows));
        }
        write_transposed(sums, rows, count, Output{out, out_row, 1, false, bias}.at(0, block));
    }
}
