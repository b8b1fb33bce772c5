//! Completes COW clusters: copies or zeroes the sectors that no write has covered.

use std::collections::HashMap;
use std::sync::Arc;

use bdev::IoError;

use super::CommitThread;
use crate::map::Gap;
use crate::store::{Disk, Transfer};
use crate::volume::VolumeState;

impl CommitThread {
    /// Completes some of the COW clusters that are due, and returns whether there were any.
    pub(super) fn complete_cows(&mut self, dirty: &[(u32, Arc<VolumeState>)]) -> bool {
        let mut work = Vec::new();
        for (_, volume) in dirty {
            let mut map = volume.lock();
            map.serve_flushes();
            work.extend(Some((volume, map.claim_gaps())).filter(|(_, gaps)| !gaps.is_empty()));
        }
        let gaps = || work.iter().flat_map(|(_, gaps)| gaps).enumerate();
        let mut errors = self.fill_gaps(gaps(), false);
        // A hole reads as zeros too, and a base that is full has room for one.
        let is_zeros = |gap: &Gap| gap.from.is_none() && gap.may_unmap;
        let mut holes = Vec::from_iter(gaps().filter(|(number, gap)| {
            errors.get(number) == Some(&IoError::NoSpace) && is_zeros(gap)
        }));
        errors.retain(|number, _| holes.binary_search_by_key(number, |hole| hole.0).is_err());
        errors.extend(self.fill_gaps(holes.drain(..), true));

        let mut numbers = 0..;
        for (volume, gaps) in &work {
            let (mut map, mut first_error) = (volume.lock(), None);
            for (gap, number) in gaps.iter().zip(&mut numbers) {
                map.end_claim(gap.offset, gap.len, !errors.contains_key(&number));
                first_error = first_error.or(errors.get(&number).copied());
            }
            map.gaps_ended(first_error);
        }
        !work.is_empty()
    }

    /// Copies or zeroes the gaps, and returns the errors by the numbers of their gaps.
    fn fill_gaps<'a>(
        &mut self,
        gaps: impl Iterator<Item = (usize, &'a Gap)>,
        unmap: bool,
    ) -> HashMap<usize, IoError> {
        let steps: Vec<_> =
            gaps.flat_map(|(n, gap)| steps_of(gap, unmap).map(move |it| (n, it))).collect();
        let mut errors = HashMap::new();
        self.disk.run(steps.iter().map(|(_, step)| *step), |step, outcome| {
            errors.extend(outcome.err().map(|error| (steps[step].0, error)));
        });
        errors
    }
}

fn steps_of(gap: &Gap, unmap: bool) -> impl Iterator<Item = Transfer<'static>> {
    let Gap { from, to, len, .. } = *gap;
    let step = if from.is_some() { Disk::STEP } else { len as usize };
    (0..len as usize).step_by(step).map(move |skip| match from {
        Some(from) => Transfer::Copy {
            from: from + skip as u64,
            to: to + skip as u64,
            len: step.min(len as usize - skip),
        },
        None => Transfer::Zero { at: to, len: len.into(), unmap },
    })
}
