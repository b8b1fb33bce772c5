//! Prometheus metrics: the page, and the `[metrics.NAME]` endpoints that serve it.
//!
//! The reports declare their own metrics, with [`control_api::measured!`], so a new kind of
//! resource or a new counter needs no code here.

pub(crate) mod endpoint;
mod http;
mod page;

pub use self::page::text;
