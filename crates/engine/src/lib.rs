//! Keeps a topology of resources running, whatever their kinds.
//!
//! An [`Engine`] has a declared [`Topology`](topology::Topology), which it saves in a state
//! directory, and the resources that run. It learns of kinds from a [`Registry`], and knows nothing
//! of RPC or terminals.
//!
//! | Module | Job |
//! |---|---|
//! | [`topology`] | Specs as plain data: reading, rules and plans |
//! | `resource` | What a kind implements: [`ResourceSpec`] and [`Running`] |
//! | `change` | One [`Request`], carried out entirely or not at all |
//! | `locks`, `session` | Which changes may run side by side |
//! | `supervisor` | Starts what was saved, and retries what has failed for a cause that may pass |
//! | `startup` | Applies what has changed in a topology file since it was last applied |
//! | `lifecycle`, `workers` | Starting and stopping resources, on a bounded number of threads |
//! | [`jobs`] | Long work, with progress, that can be cancelled and goes on after a restart |
//! | `handover` | Passing resources to another process, in an upgrade |
//! | `state` | The state directory |
//!
//! No lock that other resources need is held while storage is touched. So storage that hangs delays
//! only what stands on it.
//!
//! ```
//! use engine::topology::{Problem, Section, Topology};
//! use engine::{Context, Engine, Kind, Registry, ResourceSpec, Running, SectionKinds};
//!
//! const LAMP: Section = Section::new(&control_api::SectionInfo {
//!     key: "lamp",
//!     about: "A lamp",
//!     rank: 0,
//!     is_device: false,
//!     stores_data: false,
//! });
//!
//! engine::spec! {
//!     struct LampSpec {
//!         /// Whether it blinks
//!         blinks: bool = false,
//!     }
//! }
//!
//! struct Lamp;
//! impl Running for Lamp {}
//!
//! impl ResourceSpec for LampSpec {
//!     fn start(&self, _: &Context) -> Result<Box<dyn Running>, Problem> {
//!         Ok(Box::new(Lamp))
//!     }
//! }
//!
//! let lamps = SectionKinds::new(LAMP, [Kind::only::<LampSpec>()]);
//! let state = tempfile::tempdir()?;
//! let engine = Engine::open(state.path(), Registry::default().with_section(lamps))?;
//!
//! let json = serde_json::json!({ "lamp": { "porch": { "blinks": true } } });
//! let outcome = engine.apply(Topology::read(engine.registry(), &json, None)?)?;
//! assert_eq!(outcome.changes[0].to_string(), "create lamp.porch");
//! engine.stop()?;
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

#![forbid(unsafe_code)]

mod change;
mod cores;
mod detached;
mod engine;
#[cfg(test)]
mod fake;
mod handover;
mod headroom;
pub mod jobs;
mod lifecycle;
mod locks;
mod probe;
mod report;
mod resource;
mod session;
mod socket;
mod startup;
mod state;
mod supervisor;
pub mod topology;
mod workers;

pub use control_api::ChangeError;
#[doc(hidden)]
pub use serde_json::Value as Json;

pub use self::change::{ChangeOptions, Consent, Request};
pub use self::cores::check_cores;
pub use self::engine::{Declared, Engine, Instances};
pub use self::handover::HandoverStates;
pub use self::headroom::check_headroom;
pub use self::lifecycle::{Ending, KeptSockets};
pub use self::probe::Probe;
pub use self::resource::{
    Claim, Context, HandoverState, HostCheck, Instance, Kind, PreflightInput, Registry,
    ResourceSpec, Role, Rule, Running, SectionKinds, SocketKeys, StackRule, StartOptions, Use,
};
pub use self::session::Session;
pub use self::socket::{Socket, SocketIdentity};
pub use self::startup::{Interpret, RunFile, file_key};
pub use self::state::{Pins, StateDir, StateError};
