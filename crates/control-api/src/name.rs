//! How resources are named.

use std::fmt::{self, Display};
use std::hash::{Hash, Hasher};
use std::sync::Arc;

use super::{Problem, Section};
use crate::text::{is_unprintable, quoted};

/// The limit on the length of a name.
pub const MAX_NAME_BYTES: usize = 128;

/// A resource's name: any printable text. Each place that shows one quotes it in its own way.
#[derive(Clone, Debug, Eq, Ord, PartialOrd)]
pub struct Name(Arc<str>);

/// A change compares each resource's name with its clone, which takes no look at the text.
impl PartialEq for Name {
    #[inline]
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0) || self.0 == other.0
    }
}

impl Hash for Name {
    #[inline]
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.0.hash(state);
    }
}

impl Name {
    /// Checks that `text` can be shown and typed as a name.
    pub fn new(text: &str) -> Result<Self, Problem> {
        let (cause, remedy) = if text.is_empty() {
            ("is empty", "give it one".into())
        } else if text.len() > MAX_NAME_BYTES {
            ("is too long", format!("use at most {MAX_NAME_BYTES} bytes"))
        } else if text.contains(is_unprintable) {
            ("has a control character", "remove it".into())
        } else if text.trim() != text {
            ("begins or ends with a space", "remove it".into())
        } else {
            return Ok(Self(text.into()));
        };
        Err(Problem::new(format_args!("the name {} {cause}", quoted(text)), remedy))
    }

    pub(crate) fn lower_bound() -> Self {
        Self("".into())
    }

    /// The name as it was given.
    pub fn as_str(&self) -> &str {
        &self.0
    }

    /// A 40-bit hash of the name. Guests see it in serial numbers and addresses, so it must never change:
    /// it is 64-bit FNV-1a, folded.
    pub fn fingerprint(&self) -> u64 {
        let hash = self.0.bytes().fold(0xcbf2_9ce4_8422_2325_u64, |hash, byte| {
            (hash ^ u64::from(byte)).wrapping_mul(0x100_0000_01b3)
        });
        (hash ^ (hash >> 40)) & ((1 << 40) - 1)
    }

    /// The name in at most `length` letters, digits, `-`, `_` and `.`.
    ///
    /// A name that has to be altered ends in a hash of the whole, which keeps it distinct.
    pub fn abbreviated(&self, length: usize) -> String {
        let is_plain = |c: &char| c.is_ascii_alphanumeric() || "-_.".contains(*c);
        let plain = || self.0.chars().filter(is_plain);
        if self.0.len() <= length && plain().count() == self.0.len() {
            return self.0.to_string();
        }
        let suffix = format!("-{:010x}", self.fingerprint());
        plain().take(length - suffix.len()).chain(suffix.chars()).collect()
    }
}

/// One resource's identity, shown as in a topology file: `blk.vm1`.
#[derive(Clone, Debug, Eq, Hash, Ord, PartialEq, PartialOrd)]
pub struct Id {
    /// The resource's top-level table.
    pub section: Section,
    /// The resource's name in that table.
    pub name: Name,
}

impl Display for Id {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}.{}", self.section.key(), key_text(self.name.as_str()))
    }
}

/// A key as TOML would spell it.
pub(super) fn key_text(key: &str) -> String {
    let is_bare = (1..=MAX_NAME_BYTES).contains(&key.len())
        && key.chars().all(|c| c.is_ascii_alphanumeric() || "-_".contains(c));
    if is_bare { key.to_owned() } else { quoted(key) }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn short(name: &str) -> String {
        Name::new(name).unwrap().abbreviated(20)
    }

    #[test]
    fn abbreviations_never_change() {
        assert_eq!(short("vm1-vda"), "vm1-vda");
        assert_eq!(short("production-database-disk-1"), "productio-cc2d831890");
        assert_eq!(short("é, b"), "b-0d29d82c97");
    }

    #[test]
    fn long_names_with_one_prefix_stay_distinct() {
        let all: std::collections::BTreeSet<_> =
            (0..4096).map(|n| short(&format!("production-database-disk-{n}"))).collect();
        assert_eq!(all.len(), 4096);
    }

    #[test]
    fn names_that_could_not_be_shown_or_typed_are_refused() {
        for name in ["", " a", "a\nb", "\x1b[2J", &"x".repeat(129)] {
            assert!(Name::new(name).is_err(), "{name:?}");
        }
    }
}
