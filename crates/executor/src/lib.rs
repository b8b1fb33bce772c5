//! A thread-per-core executor of pollers and local tasks, on io_uring.
