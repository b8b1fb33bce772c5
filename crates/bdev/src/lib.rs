//! Stackable block devices with one channel per core.
