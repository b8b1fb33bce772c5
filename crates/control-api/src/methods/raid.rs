//! The `raid_*` methods. Each gives arrays by name, as they are afterwards.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::Method;
use crate::status::ArrayStatus;

/// Reports one array or all.
pub const STATUS: Method<StatusParams, Arrays> = Method::new("raid_status");
/// Takes a member out of service.
pub const FAIL: Method<FailParams, Arrays> = Method::new("raid_fail");
/// Takes a former member back, or a blank bdev as a replacement or a spare.
pub const ADD: Method<AddParams, Arrays> = Method::new("raid_add");
/// Starts or stops a scrub.
pub const SCRUB: Method<ScrubParams, Arrays> = Method::new("raid_scrub");

/// Arrays by name.
pub type Arrays = BTreeMap<String, ArrayEntry>;

/// An array that is declared.
#[derive(Debug, Deserialize, Serialize)]
#[serde(untagged)]
pub enum ArrayEntry {
    /// The array runs.
    Running(Box<ArrayStatus>),
    /// The array does not run.
    Failed {
        /// Always `failed`.
        health: String,
        /// Why the array does not run.
        error: String,
    },
}

/// The parameters of [`STATUS`].
#[derive(Debug, Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
pub struct StatusParams {
    /// The one array to report, and not all.
    pub array: Option<String>,
}

/// The parameters of [`FAIL`].
#[derive(Debug, Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
pub struct FailParams {
    /// The array.
    pub array: String,
    /// The member's bdev.
    pub member: String,
}

/// The parameters of [`ADD`].
#[derive(Debug, Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
pub struct AddParams {
    /// The array.
    pub array: String,
    /// The bdev to add.
    pub member: String,
    /// Whether to destroy what the bdev holds, if it is not blank.
    #[serde(default)]
    pub force: bool,
}

/// The parameters of [`SCRUB`]. At most one may be given besides `array`.
#[derive(Debug, Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
pub struct ScrubParams {
    /// The array.
    pub array: String,
    /// Whether only to count the rows that disagree.
    #[serde(default)]
    pub check: bool,
    /// Whether to end the scrub that is running.
    #[serde(default)]
    pub stop: bool,
    /// The mirrors to copy over the others, where nothing proves which is wrong.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub trust: Vec<String>,
    /// The members to work out from the others, where nothing proves which is wrong.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub distrust: Vec<String>,
    /// Whether to make the parity again from the data, where nothing proves which is wrong.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub trust_data: bool,
}
