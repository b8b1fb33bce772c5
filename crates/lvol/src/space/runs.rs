//! A set of clusters, kept as runs.

use std::collections::BTreeMap;
use std::ops::Range;

#[derive(Clone, Debug, Default)]
pub(crate) struct Runs {
    /// The start of each run, by its end. No two runs touch.
    starts: BTreeMap<u32, u32>,
    count: u32,
}

impl Runs {
    pub(crate) fn count(&self) -> u32 {
        self.count
    }

    /// One more than the highest cluster in the set, or 0.
    pub(crate) fn end(&self) -> u32 {
        self.starts.last_key_value().map_or(0, |(&end, _)| end)
    }

    pub(crate) fn iter(&self) -> impl Iterator<Item = Range<u32>> {
        self.starts.iter().map(|(&end, &start)| start..end)
    }

    pub(crate) fn contains(&self, cluster: u32) -> bool {
        self.starts.range(cluster + 1..).next().is_some_and(|(_, &start)| start <= cluster)
    }

    pub(crate) fn insert(&mut self, run: Range<u32>) {
        if run.is_empty() {
            return;
        }
        self.remove(run.clone());
        self.count += run.end - run.start;
        let start = self.starts.remove(&run.start).unwrap_or(run.start);
        match self.starts.range_mut(run.end..).next() {
            Some((_, next)) if *next == run.end => *next = start,
            _ => _ = self.starts.insert(run.end, start),
        }
    }

    /// Removes `run`, and returns the parts of it that were in the set.
    pub(crate) fn remove(&mut self, run: Range<u32>) -> Vec<Range<u32>> {
        let mut removed = Vec::new();
        while !run.is_empty()
            && let Some((&end, &start)) = self.starts.range(run.start + 1..).next()
            && start < run.end
        {
            let part = start.max(run.start)..end.min(run.end);
            self.starts.remove(&end);
            let rest = [start..part.start, part.end..end].into_iter().filter(|it| !it.is_empty());
            self.starts.extend(rest.map(|it| (it.end, it.start)));
            self.count -= part.end - part.start;
            removed.push(part);
        }
        removed
    }

    /// Removes up to `most` clusters from the start of the lowest run.
    pub(crate) fn take_lowest(&mut self, most: u32) -> Option<Range<u32>> {
        let mut run = self.starts.first_entry().filter(|_| most > 0)?;
        let taken = *run.get()..run.get().saturating_add(most).min(*run.key());
        *run.get_mut() = taken.end;
        if run.get() == run.key() {
            run.remove();
        }
        self.count -= taken.end - taken.start;
        Some(taken)
    }
}

impl FromIterator<u32> for Runs {
    fn from_iter<T: IntoIterator<Item = u32>>(clusters: T) -> Self {
        let (mut sorted, mut runs) = (Vec::from_iter(clusters), Self::default());
        sorted.sort_unstable();
        for run in sorted.chunk_by(|a, b| a + 1 == *b) {
            runs.insert(run[0]..run[run.len() - 1] + 1);
        }
        runs
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;

    #[test]
    fn runs_agree_with_a_plain_set() {
        let (mut runs, mut set, mut rng) =
            (Runs::default(), BTreeSet::new(), fastrand::Rng::with_seed(1));
        for _ in 0..5000 {
            let start = rng.u32(..60);
            let run = start..start + rng.u32(..9);
            match rng.u8(..4) {
                0 => {
                    let expected: Vec<_> = run.clone().filter(|it| set.remove(it)).collect();
                    assert_eq!(Vec::from_iter(runs.remove(run).into_iter().flatten()), expected);
                }
                1 => (runs.take_lowest(3).into_iter().flatten())
                    .for_each(|cluster| assert_eq!(set.pop_first(), Some(cluster))),
                _ => {
                    runs.insert(run.clone());
                    set.extend(run);
                }
            }
            assert!(runs.iter().eq(Runs::from_iter(set.clone()).iter()));
            assert!(runs.iter().flatten().eq(set.iter().copied()));
            assert_eq!(runs.count() as usize, set.len());
            assert_eq!(runs.contains(start), set.contains(&start));
        }
    }
}
