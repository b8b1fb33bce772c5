//! The top-level keys, which belong to the daemon as a whole.

use std::collections::BTreeSet;

use serde_json::Value as Json;

use super::spec::{Folder, spec};
use super::value::{Value, text, words, wrong_type};
use super::{Problem, schema};
use control_api::text::list;

/// The most CPUs that Linux can be built for.
const MAX_CPUS: usize = 8192;

spec! {
    /// A key that is `None` is left as it is by `apply`, and otherwise has its default.
    #[derive(Default)]
    struct Settings {
        /// CPUs that serve I/O, such as 2,4-7 [default: the last one allowed]
        cores: Option<Cpus>,
        /// "adaptive" sleeps when idle, "busy" never does [default: adaptive]
        poll: Option<Poll>,
        /// Move queues between cores by load and NUMA node [default: true]
        balance: Option<bool>,
    }
}

words! {
    /// What a core does when it finds no work.
    enum Poll { Adaptive = "adaptive", Busy = "busy" }
}

impl Settings {
    /// These settings, with those of `base` for the keys that are left out.
    pub fn or(self, base: &Self) -> Self {
        Self {
            cores: self.cores.or_else(|| base.cores.clone()),
            poll: self.poll.or(base.poll),
            balance: self.balance.or(base.balance),
        }
    }

    /// The key `balance`, or its default.
    pub fn balance(&self) -> bool {
        self.balance.unwrap_or(true)
    }

    /// The key `poll`, or its default.
    pub fn poll(&self) -> Poll {
        self.poll.unwrap_or(Poll::Adaptive)
    }

    /// Checks that every core asked for is among `usable`.
    pub fn check_cores(&self, usable: &[usize]) -> Result<(), Problem> {
        let fault = "does not exist, or this process may not run on it";
        self.cores.as_ref().map_or(Ok(()), |cpus| cpus.check_among(usable, fault))
    }

    /// The cores to run on: those asked for that are `usable`, or else the last in the affinity
    /// `mask`, since the first ones take most of a host's interrupts.
    pub fn cores_among(&self, usable: &[usize], mask: &[usize]) -> Vec<usize> {
        let wanted = self.cores.iter().flat_map(|cpus| &cpus.0);
        let chosen: Vec<_> = wanted.copied().filter(|cpu| usable.contains(cpu)).collect();
        if chosen.is_empty() { mask.iter().copied().max().into_iter().collect() } else { chosen }
    }
}

/// Ascending numbers in the kernel's list notation.
fn ranges(cpus: &[usize]) -> String {
    list(cpus.chunk_by(|a, b| a + 1 == *b).map(|run| match run {
        [first, .., last] => format!("{first}-{last}"),
        _ => list(run),
    }))
}

/// A set of CPU numbers that is not empty.
#[derive(Clone, Debug, PartialEq)]
pub struct Cpus(BTreeSet<usize>);

impl Cpus {
    /// The CPUs, in order.
    pub fn list(&self) -> Vec<usize> {
        self.0.iter().copied().collect()
    }

    /// `fault` says what is wrong with a core that is not among `choices`.
    pub fn check_among(&self, choices: &[usize], fault: &str) -> Result<(), Problem> {
        let Some(other) = self.0.iter().find(|cpu| !choices.contains(cpu)) else { return Ok(()) };
        let remedy = format!("choose from {}", ranges(choices));
        Err(Problem::new(format_args!("core {other} {fault}"), remedy).under("cores"))
    }
}

impl Value for Cpus {
    const PLACEHOLDER: &'static str = "LIST";
    const EXPECTED: &'static str = "core numbers such as [2, 3] or \"2,4-7\"";

    fn read(json: &Json, _: Folder) -> Result<Self, Problem> {
        let mut cpus = BTreeSet::new();
        for item in json.as_array().map_or(std::slice::from_ref(json), Vec::as_slice) {
            for range in text::<Self>(item)?.split(',') {
                let (first, last) = range.split_once('-').unwrap_or((range, range));
                let bounds = first.trim().parse().ok().zip(last.trim().parse().ok());
                let (first, last): (usize, usize) = bounds
                    .filter(|(first, last)| first <= last)
                    .ok_or_else(|| wrong_type(item, Self::EXPECTED))?;
                if last >= MAX_CPUS {
                    let cause = format!("core {last} does not exist");
                    return Err(Problem::new(cause, "choose from those that `lscpu` lists"));
                }
                if let Some(twice) = (first..=last).find(|&cpu| !cpus.insert(cpu)) {
                    let cause = format!("core {twice} is listed twice");
                    return Err(Problem::new(cause, "list each core once"));
                }
            }
        }
        if cpus.is_empty() {
            return Err(Problem::new("the list is empty", "name a core, or leave the key out"));
        }
        Ok(Self(cpus))
    }

    fn write(&self) -> Json {
        self.0.iter().copied().collect()
    }

    fn schema() -> Json {
        schema::list(schema::ranges(MAX_CPUS as u64 - 1))
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn on(cores: Json) -> Settings {
        Settings { cores: Some(Cpus::read(&cores, None).unwrap()), ..Settings::default() }
    }

    #[test]
    fn cores_are_a_list_a_number_or_ranges() {
        assert_eq!(on(json!("5, 1-3")), on(json!([1, 2, 3, 5])));
        assert_eq!(on(json!(1)), on(json!([1])));
        for bad in [json!([]), json!([1, 1]), json!("3-1"), json!(-1), json!("0-99999999999")] {
            assert!(Cpus::read(&bad, None).is_err(), "{bad}");
        }
    }

    #[test]
    fn an_absent_core_is_named_with_those_that_are_there() {
        let problem = on(json!([1, 4])).check_cores(&[0, 1, 2, 6]).unwrap_err().to_string();
        assert!(problem.contains("core 4") && problem.ends_with("choose from 0-2, 6"), "{problem}");
    }

    #[test]
    fn the_last_allowed_core_stands_in_when_no_chosen_one_is_left() {
        assert_eq!(Settings::default().cores_among(&[0, 1, 2, 3], &[0, 1, 2]), [2]);
        assert_eq!(on(json!([3, 7])).cores_among(&[0, 1, 2, 3], &[0, 1, 2]), [3]);
        assert_eq!(on(json!([7])).cores_among(&[0, 1, 2, 3], &[0, 1, 2]), [2]);
    }
}
