/* What went wrong in this run, as flags. A kernel that sets one goes on with zeros, and stays within its buffers. */
enum { INDEX_OUT_OF_RANGE = 1, INTEGER_OUT_OF_RANGE = 2 };
static int status;
