//! Pools that are swapped, restored from a copy, or opened twice.
