/* Dump the tensors of a port to C or C++ as .npy files, for gl.diff(model, "dumps").
 *
 *     GRAPHLAB_DUMP("dumps/conv1.npy", data, 1, 16, 32, 32);
 *
 * `data` points at floats, and the numbers after it are the shape. The folder must exist. It gives 0 on success.
 */
#ifndef GRAPHLAB_DUMP_H
#define GRAPHLAB_DUMP_H
#include <stdarg.h>
#include <stdio.h>

#define GRAPHLAB_DUMP(path, data, ...) graphlab_dump(path, data, __VA_ARGS__, -1)

/* The sizes are of type int, and end with -1. */
static inline int graphlab_dump(const char *path, const float *data, ...) {
    const unsigned short one = 1;
    char header[256];
    size_t count = 1;
    int length = snprintf(header, sizeof header, "{'descr': '%cf4', 'fortran_order': False, 'shape': (",
                          *(const unsigned char *)&one ? '<' : '>');
    va_list sizes;
    va_start(sizes, data);
    for (int size; length < 200 && (size = va_arg(sizes, int)) >= 0; count *= (size_t)size)
        length += snprintf(header + length, sizeof header - (size_t)length, "%d,", size);
    va_end(sizes);
    FILE *file = fopen(path, "wb");
    if (!file) return perror(path), -1;
    /* The magic, version 1.0, and a header of 246 bytes, so that the data starts at byte 256. */
    fprintf(file, "\223NUMPY%c%c%c%c%s)}%*s\n", 1, 0, 246, 0, header, 243 - length, "");
    size_t written = fwrite(data, sizeof *data, count, file);
    return fclose(file) == 0 && written == count ? 0 : (perror(path), -1);
}

#endif
