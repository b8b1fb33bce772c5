//! Runs the tests and benchmarks.
fn main() {}
