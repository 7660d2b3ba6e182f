"""The machine around the device: its disks."""
