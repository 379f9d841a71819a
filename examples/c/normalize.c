#include <math.h>
#include <stddef.h>

/* x is [outer, n, inner], and is normalized along n. */
void l2_normalize(const float *x, float *y, size_t outer, size_t n, size_t inner, float epsilon) {
    for (size_t column = 0; column < outer * inner; column++) {
        size_t first = column / inner * n * inner + column % inner;
        float squares = 0;
        for (size_t i = 0; i < n; i++) squares += x[first + i * inner] * x[first + i * inner];
        float norm = sqrtf(squares + epsilon);
        for (size_t i = 0; i < n; i++) y[first + i * inner] = x[first + i * inner] / norm;
    }
}

/* Subtly wrong. It works four at a time and masks what lies past a row, so every value is right. But it reads
   those elements first, and after the last row they aren't its own. */
void l2_normalize_by_fours(const float *x, float *y, size_t outer, size_t n, size_t inner, float epsilon) {
    if (inner > 1) {
        l2_normalize(x, y, outer, n, inner, epsilon);
        return;
    }
    for (size_t row = 0; row < outer; row++, x += n, y += n) {
        float squares = 0;
        for (size_t i = 0; i < n; i += 4) {
            volatile float four[4] = {x[i], x[i + 1], x[i + 2], x[i + 3]};
            for (size_t lane = 0; lane < 4 && i + lane < n; lane++) squares += four[lane] * four[lane];
        }
        float norm = sqrtf(squares + epsilon);
        for (size_t i = 0; i < n; i++) y[i] = x[i] / norm;
    }
}
