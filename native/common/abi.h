// The C headers as C++ sees them. Their functions are the only symbols that the library exports.
#pragma once

#include <stdint.h>

#pragma GCC visibility push(default)
extern "C" {
#include "../include/ninfer.h"
#include "../include/ninfer_experts.h"
#include "../include/ninfer_index.h"
#include "../include/ninfer_ops.h"
#include "../include/ninfer_streams.h"
#include "../include/ninfer_vision.h"
}
#pragma GCC visibility pop
