//! What a kind of resource implements, and what the engine gives it.
//!
//! A kind is a [`spec!`](crate::spec) with a [`ResourceSpec`], whose `start` returns a [`Running`].
//! Once it is in the [`Registry`], the topology file, the flags of `create` and `set`, plans,
//! rollback, saved state, `status` and `stats` all follow.

mod context;
mod handover;
mod options;
mod registry;
mod running;
mod socket_keys;
mod spec;

pub use context::Context;
pub use handover::HandoverState;
pub use options::StartOptions;
pub use registry::{HostCheck, Kind, Registry, Rule, SectionKinds, StackRule};
pub use running::{Instance, Running};
pub use socket_keys::{Role, SocketKeys};
pub use spec::{Claim, PreflightInput, ResourceSpec, Use};
