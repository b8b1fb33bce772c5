//! Polling cores, queue placement, rate limits and counters, for any front end.
//!
//! A front end registers each device with the [`Cores`], and gets a [`DeviceHandle`] that places its
//! queues and a stream of [`Commands`] to obey. A [`Meter`] limits and counts a disk's requests.

#![forbid(unsafe_code)]

mod cores;
mod limit;
mod meter;

pub use cores::{
    Command, Commands, CoreStatus, Cores, DeviceHandle, Frozen, Handover, HandoverError,
    HandoverRecord, PlacementHint, QueuePlacement, RunState, WorkerGuard, WorkerHandle,
};
pub use limit::{Direction, Limit};
pub use meter::{
    Admission, AdmissionControl, DiskStats, Histogram, Meter, Metered, OpStats, RECENT_CHANGES,
    Refusal, can_repeat, failure,
};
