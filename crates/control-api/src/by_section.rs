//! The entries of `status` and `stats`, by section and name.

use std::collections::BTreeMap;

use serde::de::Error;
use serde::{Deserialize, Deserializer, Serialize, Serializer};
use serde_json::Value as Json;

use crate::{Id, Section, Table};

/// An entry for some or all resources. In JSON, each section is an object of entries by name.
#[derive(Clone, Debug, PartialEq)]
pub struct BySection<E>(Vec<(String, BTreeMap<String, E>)>);

impl<E> BySection<E> {
    /// Lists each of `sections`, in that order, even if it has no entries.
    pub fn new(
        sections: impl IntoIterator<Item = Section>,
        entries: impl IntoIterator<Item = (Id, E)>,
    ) -> Self {
        let empty = |section: Section| (section.key().to_owned(), BTreeMap::new());
        let mut all: Vec<_> = sections.into_iter().map(empty).collect();
        for (id, entry) in entries {
            if let Some((_, section)) = all.iter_mut().find(|(key, _)| key == id.section.key()) {
                section.insert(id.name.as_str().to_owned(), entry);
            }
        }
        Self(all)
    }

    /// The keys of the sections, in the order of reports.
    pub fn sections(&self) -> impl Iterator<Item = &str> {
        self.0.iter().map(|(section, _)| section.as_str())
    }

    /// Every entry, after its section's key and its name.
    pub fn iter(&self) -> impl Iterator<Item = (&str, &str, &E)> {
        self.0.iter().flat_map(|(section, entries)| {
            entries.iter().map(move |(name, entry)| (section.as_str(), name.as_str(), entry))
        })
    }

    /// The entry of one resource.
    pub fn get(&self, section: &str, name: &str) -> Option<&E> {
        self.0.iter().find(|(key, _)| key == section)?.1.get(name)
    }
}

/// An entry whose type on the wire depends on its section.
pub trait Entry: Sized {
    /// Reads the entry of a resource in `section`.
    fn read(section: &str, members: Table) -> serde_json::Result<Self>;
}

impl<E: Serialize> Serialize for BySection<E> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_map(self.0.iter().map(|(section, entries)| (section, entries)))
    }
}

impl<'de, E: Entry> Deserialize<'de> for BySection<E> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let mut all = Vec::new();
        for (section, entries) in Table::deserialize(deserializer)? {
            // A later daemon may report more at the top level than sections.
            let Json::Object(entries) = entries else { continue };
            let entries =
                entries.into_iter().map(|(name, members)| {
                    match serde_json::from_value(members).and_then(|it| E::read(&section, it)) {
                        Ok(entry) => Ok((name, entry)),
                        Err(error) => Err(D::Error::custom(format!("{section} {name:?}: {error}"))),
                    }
                });
            let entries = entries.collect::<Result<_, _>>()?;
            all.push((section, entries));
        }
        Ok(Self(all))
    }
}

/// Declares an enum with a variant for the report of each section, and one for any other report.
macro_rules! section_reports {
    (
        $(#[$attribute:meta])*
        pub enum $name:ident { $($key:literal => $variant:ident($report:ty),)+ }
    ) => {
        $(#[$attribute])*
        #[derive(Clone, Debug, PartialEq, serde::Serialize)]
        #[serde(untagged)]
        #[allow(clippy::large_enum_variant, reason = "most entries are the large ones")]
        pub enum $name {
            $(#[doc = concat!("The report of a `", $key, "`.")] $variant($report),)+
            /// The report of a kind or section that this crate does not know.
            Custom($crate::Custom),
        }

        impl $name {
            /// A report that does not have its section's type is that of an embedder's kind.
            fn read_report(section: &str, members: $crate::Table) -> Self {
                let typed = match section {
                    $($key => serde::Deserialize::deserialize(&members).map(Self::$variant).ok(),)+
                    _ => None,
                };
                typed.unwrap_or_else(|| Self::Custom(members.into()))
            }
        }

        impl $crate::measure::Measure for $name {
            fn measure(&self, readings: &mut Vec<$crate::measure::Reading>) {
                match self {
                    $(Self::$variant(report) => report.measure(readings),)+
                    Self::Custom(report) => report.measure(readings),
                }
            }
        }

        impl From<$crate::Custom> for $name {
            fn from(report: $crate::Custom) -> Self {
                Self::Custom(report)
            }
        }

        $(
            impl From<$report> for $name {
                fn from(report: $report) -> Self {
                    Self::$variant(report)
                }
            }

            impl $crate::ReportOf<$name> for $report {
                fn of(any: &$name) -> Option<&Self> {
                    if let $name::$variant(report) = any { Some(report) } else { None }
                }
            }
        )+
    };
}
pub(crate) use section_reports;

/// The report of one section, as a variant of the enum `A`.
pub trait ReportOf<A> {
    /// The report in `any`, if it has this type.
    fn of(any: &A) -> Option<&Self>;
}
