//! The requests that a drain let past their limits, and that have yet to be charged for.
//!
//! They are charged at the pace at which they would have gone. Charged at once, they would stop
//! every other disk that shares a limit, and a guest can cause a drain whenever it likes.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use super::throttle::HORIZON;
use super::{Charge, Limit, reserve};

/// The most charges reserved in one go, however large a burst is there to cover them.
const MOST_AT_ONCE: usize = 256;

#[derive(Debug, Default)]
pub(crate) struct DeferredCharges {
    /// Runs of equal charges, since a long SCSI command makes thousands. Reads and writes are apart.
    runs: [VecDeque<(Charge, u64)>; 2],
    limits: Vec<Limit>,
}

impl DeferredCharges {
    pub(crate) fn charged_to(self, limits: &[Limit]) -> Self {
        Self { limits: limits.into(), ..self }
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.runs.iter().all(VecDeque::is_empty)
    }

    pub(crate) fn add(&mut self, charge: Charge) {
        let runs = &mut self.runs[usize::from(charge.is_read)];
        match runs.back_mut() {
            Some((last, count)) if *last == charge => *count += 1,
            _ => runs.push_back((charge, 1)),
        }
    }

    /// Reserves as far ahead as a queue does, and returns how long the last reservation has to wait.
    pub(crate) fn charge(&mut self, now: Instant) -> Duration {
        let mut longest = Duration::ZERO;
        for runs in &mut self.runs {
            let mut reserved = Duration::ZERO;
            for _ in 0..MOST_AT_ONCE {
                let Some((charge, count)) = runs.front_mut().filter(|_| reserved < HORIZON) else {
                    break;
                };
                let (wait, cost) = reserve(&self.limits, *charge, now);
                *count -= 1;
                runs.pop_front_if(|(_, count)| *count == 0);
                reserved += if wait.is_zero() { Duration::ZERO } else { cost };
                longest = longest.max(wait);
            }
        }
        longest
    }
}
