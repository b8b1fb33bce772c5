//! The kinds of port. Each is a [`Source`](crate::Source) and a [`Sink`](crate::Sink).

pub mod host;
pub mod tunnel;
pub mod virtio;
