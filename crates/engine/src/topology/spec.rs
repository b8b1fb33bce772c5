//! One declaration per kind of resource, from which its topology keys, its RPC parameters and its
//! command-line flags all follow.
//!
//! serde's derives stop at the first mistake and cannot list a type's keys with their help text,
//! which suggestions and flags both need.

use std::fmt::Debug;
use std::path::Path;

use serde_json::Value as Json;

use super::settings::Settings;
use super::value::{Value, wrong_type};
use super::{Problem, Problems};
use control_api::text::{quoted, suggest};

pub use control_api::Table;

/// Where relative paths start. There is none over RPC, where they are refused.
pub type Folder<'a> = Option<&'a Path>;

/// One key of a spec.
#[derive(Debug)]
pub struct Key {
    /// The key as it is written.
    pub name: &'static str,
    /// One line of help.
    pub help: &'static str,
    /// What stands for the value in a usage line.
    pub placeholder: &'static str,
    /// Checks a value and spells it the standard way.
    pub normalise: fn(&Json, Folder) -> Result<Json, Problem>,
    /// The JSON Schema of the key's value.
    pub schema: fn() -> Json,
    /// The key's default, which may be null. A required key has none.
    pub default: fn() -> Option<Json>,
}

/// Implemented by [`spec!`].
pub trait Spec: Debug {
    /// All of the spec's keys.
    fn keys() -> &'static [Key]
    where
        Self: Sized;

    /// Reads `table`, in which the caller has dealt with the keys in `also`.
    fn read(table: &Table, also: &[&str], folder: Folder) -> Result<Self, Problems>
    where
        Self: Sized;

    /// The keys that differ from their defaults, so that equal specs give equal tables.
    fn write(&self) -> Table;
}

/// Declares a struct whose fields are keys: `/// help`, then `name: Type`, then `= default`.
///
/// A key is required unless it has a default or is an `Option`.
#[macro_export]
macro_rules! spec {
    (
        $(#[$attribute:meta])*
        struct $spec:ident {
            $($(#[doc = $help:literal])+ $key:ident: $type:ty $(= $default:expr)?,)+
        }
    ) => {
        $(#[$attribute])*
        #[derive(Clone, Debug, PartialEq)]
        #[allow(missing_docs, unreachable_pub, reason = "the keys have the help, and a spec may be private")]
        pub struct $spec {
            $($(#[doc = $help])+ pub $key: $type,)+
        }

        const _: () = {
            use $crate::topology::Problems;
            use $crate::topology::spec::{self, Folder, Key, Spec, Table};
            use $crate::topology::value::Value;

            impl Spec for $spec {
                fn keys() -> &'static [Key] {
                    &[$(Key {
                        name: stringify!($key),
                        help: concat!($($help),+),
                        placeholder: <$type as Value>::PLACEHOLDER,
                        normalise: |json, folder| {
                            <$type as Value>::read(json, folder).map(|value| value.write())
                        },
                        schema: <$type as Value>::schema,
                        default: || {
                            let default = <$type as Value>::absent()$(.or(Some($default)))?;
                            default.as_ref().map(Value::write)
                        },
                    }),+]
                }

                fn read(table: &Table, also: &[&str], folder: Folder) -> Result<Self, Problems> {
                    let mut problems = spec::unknown_keys(table, Self::keys(), also);
                    $(
                        let default = <$type as Value>::absent()$(.or(Some($default)))?;
                        let $key = spec::read_key(table, stringify!($key), default, folder);
                        let $key = problems.note($key);
                    )+
                    match ($($key,)+) {
                        ($(Some($key),)+) => problems.or(Self { $($key),+ }),
                        _ => Err(problems),
                    }
                }

                fn write(&self) -> Table {
                    let mut table = Table::new();
                    $(
                        let default = <$type as Value>::absent()$(.or(Some($default)))?;
                        if default.as_ref() != Some(&self.$key) {
                            table.insert(stringify!($key).into(), self.$key.write());
                        }
                    )+
                    table
                }
            }
        };
    };
}
pub use crate::spec;

/// The keys and values of an object.
pub fn as_table(json: &Json) -> Result<&Table, Problem> {
    json.as_object().ok_or_else(|| wrong_type(json, "a table of keys and values"))
}

/// The value of a key that holds a table, which a flag spells `key=value,key=value`.
pub fn nested_table<T: Value>(json: &Json) -> Result<Table, Problem> {
    let pair = |pair: &str| {
        let (key, value) = pair.split_once('=')?;
        Some((key.trim().replace('-', "_"), Json::from(value.trim())))
    };
    let table = match json {
        Json::String(text) => text.split(',').map(pair).collect(),
        _ => json.as_object().cloned(),
    };
    table.ok_or_else(|| wrong_type(json, T::EXPECTED))
}

/// Reads a spec that is the value of a key, and so can report only one mistake.
pub fn nested<S: Spec>(table: &Table, also: &[&str], folder: Folder) -> Result<S, Problem> {
    S::read(table, also, folder).map_err(|problems| {
        problems.into_iter().next().unwrap_or_else(|| Problem::from_error("it is not valid"))
    })
}

/// A problem for each key of `table` that is in neither `keys` nor `also`.
pub fn unknown_keys(table: &Table, keys: &[Key], also: &[&str]) -> Problems {
    let known: Vec<_> = also.iter().copied().chain(keys.iter().map(|key| key.name)).collect();
    let unknown = table.keys().filter(|key| !known.contains(&key.as_str()));
    unknown
        .map(|key| {
            // In TOML, a key belongs to the last table above it.
            let remedy = if key == "version" || Settings::keys().iter().any(|top| top.name == key) {
                "it is a top-level key, so move it above the first table".to_owned()
            } else {
                suggest(key, &known)
            };
            Problem::new(format_args!("unknown key {}", quoted(key)), remedy).under(key)
        })
        .collect()
}

/// A null counts as an absent key.
pub fn read_key<T: Value>(
    table: &Table,
    key: &str,
    default: Option<T>,
    folder: Folder,
) -> Result<T, Problem> {
    match table.get(key).filter(|json| !json.is_null()) {
        Some(json) => T::read(json, folder).map_err(|problem| problem.under(key)),
        None => default.ok_or_else(|| {
            Problem::new(format_args!("{key:?} is missing"), format_args!("give {}", T::EXPECTED))
        }),
    }
}
