//! The requests and reports of the control plane, as types.
//!
//! The engine takes and returns these. JSON, tables and metrics are made from them at the edge.
//!
//! ```
//! use control_api::Problem;
//!
//! let problem = Problem::new("the size is missing", "give one").under("size");
//! assert_eq!(problem.to_string(), "size: the size is missing; give one");
//! ```

#![forbid(unsafe_code)]
#![allow(missing_docs)]

mod change;
#[cfg(feature = "rpc")]
pub mod errors;
pub mod job;
mod name;
mod problem;
mod report;
mod section;
pub mod tables;
pub mod text;

pub use change::{Action, ApplyParams, Change, ChangeError, DAEMON, EditParams, Outcome, Table};
pub use name::{Id, MAX_NAME_BYTES, Name};
pub use problem::{MAX_PROBLEMS, Problem, Problems};
pub use report::{CoreStats, CoreStatus, Health, State, Stats, Status};
pub use section::{Section, SectionInfo};
