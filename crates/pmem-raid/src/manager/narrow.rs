//! Dropping the wide intents of lanes that have become quiet, so that a crash after a burst of
//! writes leaves little to compare.

use std::future::poll_fn;
use std::task::Poll;
use std::time::Duration;

use super::recover::clear_logs;
use crate::Error;
use crate::clock::now;
use crate::geometry::MAX_LANES;
use crate::stripe::StripeBatch;

pub(crate) const PERIOD: Duration = Duration::from_secs(10);

/// A lane with fewer transactions than this in a period can afford narrow intents.
const BUSY: u64 = 1000;

/// Looks at the lanes once in each period while any has wide intents. This never returns.
pub(super) async fn narrow_intents(mut stripes: StripeBatch) {
    let (shared, mut timer) = (stripes.shared.clone(), stripes.channels.new_timer());
    let (locks, lanes) = (&shared.locks, 0..shared.geometry.lanes);
    let mut before = [0; MAX_LANES];
    loop {
        follow_until(&mut stripes, || lanes.clone().any(|lane| locks.is_wide(lane))).await;
        lanes.clone().for_each(|lane| before[lane] = locks.transactions(lane));
        let end = now() + PERIOD;
        follow_until(&mut stripes, || timer.poll_until(end).is_ready()).await;
        for lane in lanes.clone().filter(|&lane| locks.is_wide(lane)) {
            if locks.transactions(lane) - before[lane] < BUSY && stripes.guard.claim(lane) {
                // After an error, the lane is looked at again in the next period.
                let _ = narrow(&mut stripes, lane).await;
                stripes.guard.release();
            }
        }
    }
}

/// Waits with a current view, since a stale one would keep a device open that has left.
async fn follow_until(stripes: &mut StripeBatch, mut is_due: impl FnMut() -> bool) {
    poll_fn(|_| {
        stripes.follow();
        if is_due() { Poll::Ready(()) } else { Poll::Pending }
    })
    .await;
}

async fn narrow(stripes: &mut StripeBatch, lane: usize) -> Result<(), Error> {
    stripes.begin()?;
    stripes.flush_intended().await?;
    stripes.guard.lane_state().intents().clear();
    clear_logs(stripes, lane..lane + 1).await
}
