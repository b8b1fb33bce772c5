//! Flushes, while guests still run, what an upgrade must close. That leaves little to write in the
//! pause, and finds storage that hangs or has failed before any guest waits for it.

use std::sync::{Arc, mpsc};
use std::thread;
use std::time::{Duration, Instant};

use bdev::{Bdev, Op, Request};
use executor::{Executor, PollMode};

use crate::daemon::live::Live;
use crate::topology::{Id, Problem};

const PATIENCE: Duration = Duration::from_secs(60);

pub(super) fn flush(disks: Vec<(Id, Arc<dyn Bdev>)>) -> Result<(), Problem> {
    let ids: Vec<_> = disks.iter().map(|(id, _)| id.clone()).collect();
    if ids.is_empty() {
        return Ok(());
    }
    let (report, results) = mpsc::channel();
    // Not joined, since it may hang with its storage.
    let flusher = thread::Builder::new().name("settle".into()).spawn(move || {
        let Ok(mut executor) = Executor::new(PollMode::Adaptive) else { return };
        let local = executor.local().clone();
        executor.block_on(async move {
            for (_, disk) in disks {
                let mut flush = Request::new();
                flush.prepare(Op::Flush, 0);
                let result = bdev::execute(&local, &*disk, flush).await.result();
                drop(disk);
                if report.send(result).is_err() {
                    break;
                }
            }
        });
    });
    flusher.map_err(Problem::from_error)?;
    ids.iter().try_for_each(|id| {
        let cause = match results.recv_timeout(PATIENCE) {
            Ok(Ok(())) => return Ok(()),
            Ok(Err(error)) => format!("it cannot be flushed: {error}"),
            Err(_) => "its flush does not end".to_owned(),
        };
        Err(Problem::new(cause, "mend its storage, or delete it, and try again").of(id))
    })
}

/// Waits, in the pause, for what resources do by themselves. A lock that this process gave up
/// after the handover would be the successor's, and one that it had no time to would stay for good.
pub(super) fn wait_for_rest(live: &Live, patience: Duration) -> Result<(), Problem> {
    let (start, running) = (Instant::now(), live.lock().running.clone());
    while let Some((id, _)) = running.iter().find(|(_, instance)| instance.running.is_busy()) {
        if start.elapsed() >= patience {
            let remedy = "try again, or give a longer --drain-timeout";
            return Err(Problem::new("it is still giving up its lock", remedy).of(id));
        }
        thread::sleep(Duration::from_millis(1));
    }
    Ok(())
}
