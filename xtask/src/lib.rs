//! What the tasks share with the benchmarks.

pub mod cargo;
pub mod release;
pub mod setup;
