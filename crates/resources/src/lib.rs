//! Every kind of resource: its keys, how it starts, and what it reports.
//!
//! | To add | Write | List it in |
//! |---|---|---|
//! | A kind of bdev | A [`spec!`](engine::spec) with a [`ResourceSpec`] | `bdev::kinds` |
//! | A kind of port | The same | `port::kinds` |
//! | A top-level table | The same, and a [`section`] | [`registry`] |
//! | A kind of job | A [`Job`](engine::jobs::Job) | [`registry`] |
//! | RPC methods | A [`Method`] in `control-api`, its handler, and a command that calls it | [`register_methods`] |
//!
//! ```
//! use engine::topology::Topology;
//!
//! let state = tempfile::tempdir()?;
//! let engine = engine::Engine::open(state.path(), resources::registry())?;
//! let json = serde_json::json!({ "bdev": { "scratch": { "kind": "ram", "size": "1M" } } });
//! engine.apply(Topology::read(engine.registry(), &json, None)?)?;
//! engine.stop()?;
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

#![forbid(unsafe_code)]
#![allow(missing_docs, reason = "only `registry` and `section` are for use outside the daemon")]

pub mod bdev;
pub mod blk;
mod certificates;
mod context;
pub mod device;
pub mod disk;
#[cfg(test)]
mod examples;
mod export;
mod key_file;
pub mod limit;
pub mod pool;
pub mod port;
pub mod scsi;
pub mod section;
pub mod sriov;
pub mod switch;

use std::os::fd::BorrowedFd;

use control_api::ChangeError;
use control_api::methods::Method;
use engine::jobs::JobKind;
use engine::{
    Claim, Context, Engine, HandoverState, Instance, Kind, PreflightInput, Registry, ResourceSpec,
    Running, SectionKinds, Session, StartOptions, Use,
};
use serde::Serialize;
use serde::de::DeserializeOwned;

pub use self::context::ContextExt;

/// The standard kinds, with the rules that hold among them.
pub fn registry() -> Registry {
    Registry::default()
        .with_section(bdev::kinds())
        .with_stack_rule(bdev::migratable::conflicts)
        .with_rule(bdev::remote::conflicts)
        .with_host_check(bdev::file::check_new_paths)
        .with_host_check(bdev::ram::check_memory)
        .with_section(pool::kinds())
        .with_section(limit::kinds())
        .with_section(blk::kinds())
        .with_section(scsi::kinds())
        .with_section(export::kinds())
        .with_section(sriov::kinds())
        .with_derivation(sriov::derive_config)
        .with_section(switch::kinds())
        .with_section(port::kinds())
        .with_rule(port::conflicts)
        .with_job(JobKind::of::<pool::Inflate>())
        .with_job(JobKind::of::<pool::image::Import>())
        .with_job(JobKind::of::<bdev::raid::jobs::Rebuild>())
        .with_job(JobKind::of::<bdev::raid::jobs::InitialSync>())
        .with_job(JobKind::of::<bdev::raid::jobs::Scrub>())
}

/// Where the kinds put their RPC methods. A handler runs on a thread of its own, and may block.
pub trait Methods {
    /// Adds a method that answers at once, even during a change.
    fn query<P: DeserializeOwned + 'static, R: Serialize + 'static>(
        &mut self,
        method: Method<P, R>,
        handler: fn(&Engine, P) -> Result<R, ChangeError>,
    );

    /// Adds a method that moves a disk's data, and gets the descriptor that came with the call. It
    /// waits for no change, and takes no thread that a [query](Self::query) could need.
    fn transfer<P: DeserializeOwned + 'static, R: Serialize + 'static>(
        &mut self,
        method: Method<P, R>,
        handler: fn(&Engine, P, Option<BorrowedFd<'_>>) -> Result<R, ChangeError>,
    );

    /// Adds a method that locks the resources that it uses, with [`Session::lock`] or by changing them.
    fn change<P: DeserializeOwned + 'static, R: Serialize + 'static>(
        &mut self,
        method: Method<P, R>,
        handler: fn(&mut Session, P) -> Result<R, ChangeError>,
    );
}

/// Adds the RPC methods besides those that every resource has.
pub fn register_methods(methods: &mut impl Methods) {
    pool::methods::register(methods);
    pool::image::register(methods);
    bdev::raid::register(methods);
    switch::register(methods);
}
