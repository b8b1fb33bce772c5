//! The daemon's engine, with every standard kind of resource and without its process.
//!
//! An [`Engine`] runs a [`Topology`], saves it in a state directory, and restarts what fails. It
//! has no control socket, installs no log, and may be used from any number of threads.
//!
//! A kind of your own is a [`spec!`] that implements [`ResourceSpec`], and one call of
//! [`Registry::with_kind`]. The example `whole_engine` adds a kind of bdev.
//!
//! ```
//! use vhost_target::engine::status::BdevStatus;
//! use vhost_target::engine::{self, Engine, Topology};
//!
//! let folder = tempfile::tempdir()?;
//! let engine = Engine::open(&folder.path().join("state"), engine::registry())?;
//!
//! let text = "bdev.scratch = { kind = 'ram', size = '1M' }";
//! engine.apply(Topology::from_text(engine.registry(), text, folder.path())?)?;
//!
//! let status = engine.status();
//! let sizes: Vec<_> = status.each::<BdevStatus>().map(|(name, _, it)| (name, it.size)).collect();
//! assert_eq!(sizes, [("scratch", Some(1 << 20))]);
//! engine.stop()?;
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

pub use ::engine::topology::Topology;
pub use ::engine::topology::file::FileError;
pub use ::engine::topology::size::Size;
pub use ::engine::{
    ChangeOptions, Claim, Context, Engine, Instance, Kind, PreflightInput, Registry, Request,
    ResourceSpec, Running, Use, spec,
};
pub use control_api::{ChangeError, Id, Name, Outcome, Problem, Problems, stats, status};
pub use resources::{ContextExt, registry, section};
