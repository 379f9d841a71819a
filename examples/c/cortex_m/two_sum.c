/* The rounded sum of two floats, and exactly what the rounding lost. */
float two_sum(float a, float b, float *error) {
    float larger = __builtin_fabsf(a) < __builtin_fabsf(b) ? b : a;
    float smaller = __builtin_fabsf(a) < __builtin_fabsf(b) ? a : b;
    float sum = larger + smaller;
    *error = smaller - (sum - larger);
    return sum;
}
