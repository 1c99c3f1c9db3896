/* What convolutions and poolings share. Images are [batch, height, width, channels]: a pixel's channels lie together. */
enum activation { NONE, CLIP, HARD_SWISH };

struct window {
    int in[4], out[4], kernel[2], stride[2], dilation[2], pad[2], groups;
    int spread[2];       /* a transposed convolution sees its input's pixels this far apart, with zeros between */
    int pad_after[2], counts_padding;
    int rows, vectors;   /* the block: whether it has several pixels, and how many vectors of channels */
    int tiles;           /* how many tiles `winograd` transforms at a time */
    enum activation activation;
    float range[2];      /* the two ends of CLIP, or the slope and the offset of HARD_SWISH */
};

INLINE vec activated(vec x, enum activation activation, float a, float b) {
    return activation == CLIP ? clamp(x, a, b) : activation == HARD_SWISH ? x * clamp(x * a + b, 0, 1) : x;
}
