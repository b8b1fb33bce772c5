//! Pools on storage that fills up or fails.
