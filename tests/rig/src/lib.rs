//! Drives the daemon from outside: processes, QEMU guests and libblkio.
