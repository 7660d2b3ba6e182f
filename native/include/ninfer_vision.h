// The ops of a vision tower. They follow the conventions of ninfer_ops.h.
//
// A *picture* is an image, or a few consecutive frames of a video. Each of its square patches is one row. The rows are
// in the order (picture, block row, block column, row in the block, column in the block), over blocks of
// NINFER_PATCH_BLOCK patches a side.
#pragma once

#include "ninfer_ops.h"

enum { NINFER_PATCH_BLOCK = 2 };

// Pictures of one size.
typedef struct {
  int32_t pictures;
  int32_t rows;  // of patches; a multiple of NINFER_PATCH_BLOCK, like the columns
  int32_t columns;
} NinferGrid;

// Cuts pictures into patches, and starts the residual stream from the patches' places.
//
// A patch's values are in the order (channel, frame, y, x). Its residual is bilinear in `places`, whose corners meet
// the grid's.
typedef struct {
  NinferGrid grid;
  const uint8_t* pixels;  // [pictures, given_frames, rows * patch_size, columns * patch_size, 3]
  int32_t patch_size;     // a multiple of 8
  int32_t frames;         // of a picture
  int32_t given_frames;   // `frames`, or 1 for an image, which fills them all
  float scale[3];         // a value is pixel * scale + offset, by its channel
  float offset[3];
  NinferBf16* patches;  // [patches, 3 * frames * patch_size^2]
  const float* places;  // [places_side, places_side, width]
  int32_t places_side;
  int32_t width;    // a multiple of 16
  float* residual;  // [patches, width]
} NinferPatches;

typedef enum {
  NINFER_IDENTITY,        // out = y
  NINFER_GELU,            // out = y * the normal distribution's CDF at y
  NINFER_GELU_TANH,       // the same by the usual tanh approximation
  NINFER_ADD_LAYER_NORM,  // residual += y, and out = its LayerNorm
} NinferActivation;

// activation(y), where y = x * W^T + bias. A kernel may round the product to BF16.
typedef struct {
  const NinferBf16* x;  // [rows, inputs]
  int32_t rows;
  NinferMatrix weight;  // with a multiple of 8 outputs
  const float* bias;    // [outputs]
  int32_t activation;
  NinferBf16* out;  // [rows, outputs]; it may be mapped, or the same memory as x
  float* residual;  // [rows, outputs]; this and the rest are for NINFER_ADD_LAYER_NORM only
  const float* norm_weight;
  const float* norm_bias;
  float eps;
} NinferAffine;

// Attention of each patch to all of its own picture's, with scores divided by sqrt(head_size).
//
// In queries and keys, dimension j < head_size / 2 turns with j + head_size / 2. With n = head_size / 4, the angle is
// frequencies[j % n] times the patch's row if j < n, and otherwise times its column.
typedef struct {
  NinferGrid grid;
  const NinferBf16* projected;  // [patches, 3, heads, head_size]: queries, keys, values
  int32_t heads;
  int32_t head_size;         // 64 or 72
  const float* frequencies;  // [head_size / 4]
  NinferBf16* out;           // [patches, heads * head_size]
} NinferPatchAttention;
