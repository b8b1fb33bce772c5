//! The device's side of the rings, against a driver that shares no code with it.

mod behaviour;
mod crash;
mod fixture;
mod malformed;
mod oracle;
mod stopped;
mod stream;
