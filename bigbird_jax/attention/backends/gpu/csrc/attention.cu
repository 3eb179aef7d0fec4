// Block-sparse softmax attention. BIGBIRD_BFLOAT16 (1 or 0) and BIGBIRD_HEAD_DIM choose the build.
#include "backward.h"
#include "forward.h"
