//! The requests and reports of the control plane, as types.
//!
//! The engine takes and returns these. JSON, tables and metrics are made from them at the edge.
//!
//! | Module | Holds |
//! |---|---|
//! | [`methods`] | Each RPC method's name, parameters and result |
//! | [`status`], [`stats`] | The reports, with a type for each section |
//! | [`measure`] | [`measured!`], which declares a field as a metric |
//!
//! A kind that is not listed here declares its report in its own module, and returns it as [`Custom`].
//!
//! ```
//! use control_api::Stats;
//! use control_api::stats::BlkStats;
//!
//! let reply = r#"{ "cores": [], "blk": { "vda": { "reads": 7, "ring_errors": 0 } } }"#;
//! let stats: Stats = serde_json::from_str(reply)?;
//! let (name, blk) = stats.each::<BlkStats>().next().unwrap();
//! assert_eq!((name, blk.disk.reads), ("vda", 7));
//! # Ok::<(), serde_json::Error>(())
//! ```

#![forbid(unsafe_code)]

mod by_section;
mod change;
mod custom;
#[cfg(feature = "rpc")]
pub mod errors;
pub mod job;
pub mod measure;
pub mod methods;
mod name;
mod problem;
mod section;
pub mod stats;
pub mod status;
pub mod text;

pub use by_section::{BySection, ReportOf};
pub use change::{Action, ApplyParams, Change, ChangeError, DAEMON, EditParams, Outcome, Table};
pub use custom::Custom;
pub use name::{Id, MAX_NAME_BYTES, Name};
pub use problem::{MAX_PROBLEMS, Problem, Problems};
pub use section::{Section, SectionInfo};
pub use stats::{CoreStats, Stats};
pub use status::{CoreStatus, Health, State, Status};
