//! What a drain let past its limits, and has yet to be charged for.
//!
//! It is booked at the pace at which the requests would have gone. Booked at once, it would stop
//! every other disk that shares a limit, and a guest can cause a drain whenever it likes.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use super::limit::{Charge, Limit, book};
use super::throttle::HORIZON;

/// The most charges booked in one go, however large a burst is there to cover them.
const MOST_AT_ONCE: usize = 256;

#[derive(Debug, Default)]
pub(super) struct Debt {
    /// Runs of equal charges, since a long SCSI command makes thousands. Reads and writes are apart.
    runs: [VecDeque<(Charge, u64)>; 2],
    limits: Vec<Limit>,
}

impl Debt {
    pub(super) fn owed_to(self, limits: &[Limit]) -> Self {
        Self { limits: limits.into(), ..self }
    }

    pub(super) fn is_paid(&self) -> bool {
        self.runs.iter().all(VecDeque::is_empty)
    }

    pub(super) fn add(&mut self, charge: Charge) {
        let runs = &mut self.runs[usize::from(charge.is_read)];
        match runs.back_mut() {
            Some((last, count)) if *last == charge => *count += 1,
            _ => runs.push_back((charge, 1)),
        }
    }

    /// Books as far ahead as a queue does, and returns how long the last of that has to wait.
    pub(super) fn pay(&mut self, now: Instant) -> Duration {
        let mut longest = Duration::ZERO;
        for runs in &mut self.runs {
            let mut booked = Duration::ZERO;
            for _ in 0..MOST_AT_ONCE {
                let Some((charge, count)) = runs.front_mut().filter(|_| booked < HORIZON) else {
                    break;
                };
                let (wait, cost) = book(&self.limits, *charge, now);
                *count -= 1;
                runs.pop_front_if(|(_, count)| *count == 0);
                booked += if wait.is_zero() { Duration::ZERO } else { cost };
                longest = longest.max(wait);
            }
        }
        longest
    }
}
