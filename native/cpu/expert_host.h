// What both sides of a mailbox have in common on the CPU.
#pragma once

#include "../common/arithmetic.h"
#include "expert_jobs.h"
#include "gate.h"

#pragma GCC visibility push(default)
extern "C" {
#include "../include/ninfer_expert_host.h"
}
#pragma GCC visibility pop

namespace ninfer::cpu {

// An expert like another, whose gate_up is at `place`.
inline NinferExpert expert_at(NinferExpert like, uint64_t place) {
  like.down.data = reinterpret_cast<void*>(place + (uint64_t(like.down.data) - uint64_t(like.gate_up.data)));
  like.gate_up.data = reinterpret_cast<void*>(place);
  return like;
}

// Where the CPU backend and an expert host sleep while they wait for each other. A mailbox is plain memory, with no
// room for a gate, so all share this one. It is never destroyed, since threads may outlive main.
inline Gate& mailbox_gate() {
  static Gate& gate = *new Gate;
  return gate;
}

}  // namespace ninfer::cpu
