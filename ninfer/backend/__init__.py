"""The binding to libninfer.so: devices, memory, programs and ops."""
