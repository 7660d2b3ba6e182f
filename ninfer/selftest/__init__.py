"""What `ninfer-bench --self-test` does: every op on a card against the CPU backend."""
