//! Latencies, in four buckets for each doubling.

use std::time::Duration;

/// The unit that latencies are counted in.
pub(super) const UNIT_NANOS: u32 = 64;

const SPLIT_BITS: u32 = 2;
const SPLITS: u64 = 1 << SPLIT_BITS;

/// The last bucket starts at four minutes, and takes all that is longer.
pub(super) const BUCKETS: usize = 124;

/// The bucket of a latency of this many units.
#[inline(always)]
pub(super) fn bucket(units: u64) -> usize {
    let shift = (units | SPLITS).ilog2() - SPLIT_BITS;
    let index = u64::from(shift) * SPLITS + (units >> shift);
    usize::try_from(index).unwrap_or(BUCKETS).min(BUCKETS - 1)
}

/// The shortest latency that is too long for a bucket.
fn end_of(bucket: usize) -> Duration {
    let next = bucket as u64 + 1;
    let shift = (next / SPLITS).saturating_sub(1);
    Duration::from_nanos((next - shift * SPLITS) << shift) * UNIT_NANOS
}

/// How long requests took. From 256 ns on, a bucket's ends are at most a quarter apart.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Histogram(pub(super) Vec<u64>);

impl Histogram {
    /// For each bucket that is not empty, in order: where it ends, and how many requests it has.
    pub fn buckets(&self) -> impl Iterator<Item = (Duration, u64)> {
        let counts = self.0.iter().copied().enumerate();
        counts.filter(|&(_, count)| count > 0).map(|(bucket, count)| (end_of(bucket), count))
    }

    /// A time that at least this fraction of the requests stayed under, if there were any.
    pub fn quantile(&self, fraction: f64) -> Option<Duration> {
        let wanted = self.0.iter().sum::<u64>() as f64 * fraction.clamp(0.0, 1.0);
        let mut seen = 0;
        self.buckets().find_map(|(end, count)| {
            seen += count;
            (seen as f64 >= wanted).then_some(end)
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_latency_lies_in_its_bucket_and_buckets_are_narrow() {
        for units in (0..5000).chain((12..31).flat_map(|bits| [(1 << bits) - 1, 1 << bits])) {
            let (index, time) = (bucket(units), Duration::from_nanos(units) * UNIT_NANOS);
            assert!(time < end_of(index) && (index == 0 || time >= end_of(index - 1)), "{units}");
            assert!(units < 4 || end_of(index) <= time * 5 / 4, "{units}");
        }
        assert_eq!(bucket(u64::MAX), BUCKETS - 1);
        assert_eq!(end_of(BUCKETS - 2).as_secs(), 240);
    }

    #[test]
    fn a_quantile_is_the_end_of_the_bucket_that_reaches_it() {
        let mut counts = vec![0; BUCKETS];
        (counts[bucket(16)], counts[bucket(1024)]) = (99, 1);
        let nanos = |fraction| Histogram(counts.clone()).quantile(fraction).unwrap().as_nanos();
        assert_eq!([0.5, 0.99, 0.999].map(nanos), [1280, 1280, 81_920]);
        assert_eq!(Histogram::default().quantile(0.5), None);
    }
}
