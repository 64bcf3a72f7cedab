#pragma once

#include "core/tensor.h"

// The arithmetic that several operators share, which is also where the time goes.
namespace stand_in {

// The storage shape of [..., rows, columns] as NZ: strips of 32 bytes' worth of columns, each cut
// into tiles of 16 rows.
Shape nz_storage(const Shape& shape, Type type);

// Whether the last two axes of the view are those of its memory, swapped.
bool is_transposed(const Tensor& matrix);
// Refuses a weight [..., K, N] that is neither dense nor transposed, or whose tiles are misshapen.
void check_weight(const Tensor& weight);

// rows [M, K] times weight [K, N]. For an INT8 weight the rows hold integers and the sums are exact
// before they become floats.
Floats multiply(const Floats& rows, const Tensor& weight);

float dot(const float* a, const float* b, int64_t length);
// values = keep * values + factor * addend
void blend(float* values, float keep, float factor, const float* addend, int64_t length);

float silu(float value);
void softmax(float* values, int64_t length);
// Here NaN is the greatest value, and equal values keep their order.
inline bool exceeds(float a, float b) { return a > b || (a != a && b == b); }
Ints sorted_positions(const float* values, int64_t length, bool descending);
// silu(first half) * second half, of each row.
Floats swiglu(const Floats& rows, int64_t width);
// Replaces each row by integers within [-127, 127], and returns the rows' scales.
Floats quantize_rows(Floats& rows, int64_t width);
// rows[m][n] *= column_scales[n] * row_scales[m]. With no row scales, they are 1.
void scale_rows_and_columns(Floats& rows, const Floats& row_scales, const Floats& column_scales);

}  // namespace stand_in
