//! A mistake in a topology, or a reason why it cannot be brought about.

use std::fmt::{self, Display};

use serde::{Deserialize, Serialize};

use super::name::{Id, key_text};
use crate::text::printable;

/// Looking stops at this many problems, which also bounds the time spent on suggestions.
pub const MAX_PROBLEMS: usize = 20;

/// A fault, its remedy and its place. A problem knows keys and not lines, so it serves files, flags and RPC alike.
#[derive(Clone, Debug, Deserialize, PartialEq, Serialize)]
pub struct Problem {
    /// The keys that lead from the top of the topology to the mistake.
    pub place: Vec<String>,
    /// The cause, then the remedy.
    pub message: String,
    /// Whether the problem may pass by itself, as when another process has a lock or a server is away.
    #[serde(skip)]
    pub may_pass: bool,
}

impl Problem {
    /// A problem with no place yet.
    pub fn new(cause: impl Display, remedy: impl Display) -> Self {
        Self::from_error(format_args!("{cause}; {remedy}"))
    }

    /// A problem from an error whose text already says what to do.
    pub fn from_error(error: impl Display) -> Self {
        Self { place: Vec::new(), message: printable(error), may_pass: false }
    }

    /// Marks the problem as one that may pass, so that a failed start is tried again.
    pub fn passing(self) -> Self {
        Self { may_pass: true, ..self }
    }

    /// The refusal of a change that has waited for an upgrade. The new daemon can make it.
    pub fn just_upgraded() -> Self {
        Self::new("the daemon has just been upgraded", "try again")
    }

    /// Why a resource is not running while a change or an upgrade has it.
    pub fn being_changed() -> Self {
        Self::new("it is being changed", "try again")
    }

    /// Places the problem inside `key`.
    pub fn under(mut self, key: &str) -> Self {
        self.place.insert(0, key.to_owned());
        self
    }

    /// Places the problem inside a resource.
    pub fn of(self, id: &Id) -> Self {
        self.under(id.name.as_str()).under(id.section.key())
    }
}

impl Display for Problem {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if !self.place.is_empty() {
            let keys: Vec<_> = self.place.iter().map(|key| key_text(key)).collect();
            write!(f, "{}: ", keys.join("."))?;
        }
        f.write_str(&self.message)
    }
}

impl std::error::Error for Problem {}

/// Every problem found in one pass, so that a user can fix them in one edit.
#[derive(Clone, Debug, Default, Deserialize, PartialEq, Serialize)]
pub struct Problems(Vec<Problem>);

impl Problems {
    /// Adds from `more` only while there is room, so a lazy iterator does no needless work.
    pub fn extend(&mut self, more: impl IntoIterator<Item = Problem>) {
        self.0.extend(more.into_iter().take(MAX_PROBLEMS.saturating_sub(self.0.len())));
    }

    /// Adds a problem, if there is room.
    pub fn push(&mut self, problem: Problem) {
        self.extend([problem]);
    }

    /// The value, or nothing once its problems are noted.
    pub fn note<T>(&mut self, result: Result<T, impl Into<Self>>) -> Option<T> {
        result.map_err(|problems| self.extend(problems.into())).ok()
    }

    /// Whether there is no room for more problems, so that looking can stop.
    pub fn is_full(&self) -> bool {
        self.0.len() >= MAX_PROBLEMS
    }

    /// `value`, unless there are problems.
    pub fn or<T>(self, value: T) -> Result<T, Self> {
        if self.0.is_empty() { Ok(value) } else { Err(self) }
    }

    /// Places every problem inside a resource.
    pub fn of(self, id: &Id) -> Self {
        self.into_iter().map(|problem| problem.of(id)).collect()
    }
}

impl From<Problem> for Problems {
    fn from(problem: Problem) -> Self {
        Self(vec![problem])
    }
}

impl FromIterator<Problem> for Problems {
    fn from_iter<I: IntoIterator<Item = Problem>>(problems: I) -> Self {
        Self(problems.into_iter().take(MAX_PROBLEMS).collect())
    }
}

impl IntoIterator for Problems {
    type Item = Problem;
    type IntoIter = std::vec::IntoIter<Problem>;

    fn into_iter(self) -> Self::IntoIter {
        self.0.into_iter()
    }
}

impl Display for Problems {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0.iter().map(Problem::to_string).collect::<Vec<_>>().join("\n"))
    }
}

impl std::error::Error for Problems {}
