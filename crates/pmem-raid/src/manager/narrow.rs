//! Dropping the wide intents of an array that has become quiet, so that a crash after a burst of
//! writes leaves little to compare.

use std::future::poll_fn;
use std::task::Poll;
use std::time::Duration;

use super::recover::clear_logs;
use crate::Error;
use crate::clock::now;
use crate::stripe::StripeBatch;

pub(crate) const PERIOD: Duration = Duration::from_secs(10);

/// An array with fewer transactions than this in a period can afford narrow intents.
const BUSY: u64 = 500;

/// Looks at the lanes once in each period while any has wide intents. This never returns.
pub(super) async fn narrow_intents(mut stripes: StripeBatch) {
    let (shared, mut timer) = (stripes.shared.clone(), stripes.channels.new_timer());
    let (locks, lanes) = (&shared.locks, 0..shared.geometry.lanes);
    loop {
        follow_until(&mut stripes, || lanes.clone().any(|lane| locks.is_wide(lane))).await;
        let (before, end) = (locks.transactions(), now() + PERIOD);
        follow_until(&mut stripes, || timer.poll_until(end).is_ready()).await;
        if locks.transactions() - before >= BUSY {
            continue;
        }
        for lane in lanes.clone().filter(|&lane| locks.is_wide(lane)) {
            if stripes.guard.claim(lane) {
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
