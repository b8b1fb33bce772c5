//! The switch as a library: no VM, no thread of its own, and time as an argument.

mod addresses;
mod fixture;
mod model;
mod offloads;
mod queues;
mod rings;
