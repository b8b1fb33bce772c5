//! A job's speed, its time left, and the pace that its rate limit sets.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

/// The speed is an average over this long, or since the last progress before that.
const WINDOW: Duration = Duration::from_secs(10);
/// The least time between two samples that are kept.
const SAMPLE_INTERVAL: Duration = Duration::from_millis(500);
/// A job with a rate limit takes this many steps a second, if its steps can be that small.
const STEPS_PER_SECOND: u64 = 10;

/// The recent progress of one job.
#[derive(Default)]
pub(super) struct Meter {
    /// Times at which the bytes done have risen, with those bytes, oldest first.
    samples: VecDeque<(Instant, u64)>,
}

impl Meter {
    pub(super) fn note(&mut self, done: u64, now: Instant) {
        match self.samples.back() {
            Some(&(_, last)) if done == last => return,
            Some(&(_, last)) if done < last => self.samples.clear(),
            _ => {}
        }
        // The newest sample is replaced until it is far enough from the one before.
        if let [Some(last), Some(before)] = [0, 1].map(|n| self.samples.iter().nth_back(n))
            && last.0 - before.0 < SAMPLE_INTERVAL
        {
            self.samples.pop_back();
        }
        self.samples.push_back((now, done));
        while self.samples.len() > 2 && now - self.samples[1].0 >= WINDOW {
            self.samples.pop_front();
        }
    }

    /// The bytes a second, once there has been progress. The speed falls while there is none.
    pub(super) fn speed(&self, now: Instant) -> Option<f64> {
        let (&(start, first), &(end, last)) = (self.samples.front()?, self.samples.back()?);
        let usual_gap = (end - start).checked_div(u32::try_from(self.samples.len() - 1).ok()?)?;
        let overdue = now.saturating_duration_since(end).saturating_sub(usual_gap);
        let time = (end - start + overdue).as_secs_f64();
        (time > 0.0).then(|| (last - first) as f64 / time)
    }
}

/// The most bytes in one step under a rate limit.
pub(super) fn budget(rate_limit: Option<u64>) -> u64 {
    rate_limit.map_or(u64::MAX, |rate| rate.div_ceil(STEPS_PER_SECOND))
}

/// How long `bytes` take at the rate limit.
pub(super) fn time_for(bytes: u64, rate_limit: Option<u64>) -> Duration {
    const LONGEST: f64 = 86_400.0;
    let seconds = rate_limit.map_or(0.0, |rate| bytes as f64 / rate.max(1) as f64);
    Duration::from_secs_f64(seconds.min(LONGEST))
}
