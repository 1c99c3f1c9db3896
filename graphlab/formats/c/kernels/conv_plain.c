/* A convolution as the textbook has it. The weights are [output, kernel row, kernel column, input]. */
KERNEL void conv_plain(float *y, const float *x, const float *weight, const float *bias, const float *residual,
                       const struct window *p) {
    int inputs = p->in[3] / p->groups, outputs = p->out[3] / p->groups;
    int spread_y = larger(p->spread[0], 1), spread_x = larger(p->spread[1], 1);
    size_t at = 0;
    for (int image = 0; image < p->out[0]; image++)
        for (int row = 0; row < p->out[1]; row++)
            for (int column = 0; column < p->out[2]; column++)
                for (int output = 0; output < p->out[3]; output++, at++) {
                    float sum = bias[output];
                    for (int i = 0; i < p->kernel[0]; i++)
                        for (int j = 0; j < p->kernel[1]; j++) {
                            int top = row * p->stride[0] - p->pad[0] + i * p->dilation[0];
                            int left = column * p->stride[1] - p->pad[1] + j * p->dilation[1];
                            if (top < 0 || top % spread_y || top / spread_y >= p->in[1]) continue;
                            if (left < 0 || left % spread_x || left / spread_x >= p->in[2]) continue;
                            size_t pixel = ((size_t)image * p->in[1] + top / spread_y) * p->in[2] + left / spread_x;
                            const float *a = x + pixel * p->in[3] + output / outputs * inputs;
                            const float *b = weight + (((size_t)output * p->kernel[0] + i) * p->kernel[1] + j) * inputs;
                            for (int k = 0; k < inputs; k++) sum += a[k] * b[k];
                        }
                    y[at] = activated(splat(residual ? sum + residual[at] : sum), p->activation, p->range[0], p->range[1])[0];
                }
}
