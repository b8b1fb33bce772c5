//! An engine's captures in progress. Each ends when it is stopped, or is not read for some time.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

use engine::topology::Problem;
use parking_lot::Mutex;
use vswitch::{Capture, Maintenance, Port, Task};

const MAX_CAPTURES: usize = 16;

/// A capture that no one reads for this long ends, since it slows its port.
const IDLE_TIMEOUT: Duration = Duration::from_secs(10);

pub(super) struct Recordings {
    all: Mutex<BTreeMap<u64, Recording>>,
    started: AtomicU64,
    expiry: Maintenance,
}

struct Recording {
    /// The capture and the time of its last read, until it expires.
    capture: Arc<Mutex<Option<(Capture, Instant)>>>,
    _expiry: Task,
}

impl Default for Recordings {
    fn default() -> Self {
        Self { all: Mutex::default(), started: 0.into(), expiry: Maintenance::new("capture", 1) }
    }
}

impl Recordings {
    /// Starts a capture, and returns its id.
    pub(super) fn start(&self, port: &Port, snap_len: u32) -> Result<u64, Problem> {
        let mut all = self.all.lock();
        all.retain(|_, recording| recording.capture.lock().is_some());
        if all.len() == MAX_CAPTURES {
            let cause = format!("{MAX_CAPTURES} captures are running");
            return Err(Problem::new(cause, "end one of them"));
        }
        let capture = Arc::new(Mutex::new(Some((port.capture(snap_len), Instant::now()))));
        let watched = capture.clone();
        let expiry = self.expiry.add(move || {
            let mut capture = watched.lock();
            let left = IDLE_TIMEOUT.checked_sub(capture.as_ref()?.1.elapsed());
            capture.take_if(|_| left.is_none());
            left
        });
        let _expiry = expiry.map_err(|error| {
            Problem::new(format_args!("cannot start a thread: {error}"), "raise the limit on tasks")
        })?;
        // The pid keeps a client of an earlier daemon from reading another's frames by mistake.
        let id =
            u64::from(std::process::id()) << 24 | self.started.fetch_add(1, Relaxed) & 0xff_ffff;
        all.insert(id, Recording { capture, _expiry });
        Ok(id)
    }

    /// Gives `read` the capture, which then lasts for another [`IDLE_TIMEOUT`].
    pub(super) fn read<T>(
        &self,
        id: u64,
        read: impl FnOnce(&mut Capture) -> T,
    ) -> Result<T, Problem> {
        let capture = self.all.lock().get(&id).map(|recording| recording.capture.clone());
        let mut capture = capture.as_ref().map(|capture| capture.lock());
        let (capture, last_read) =
            capture.as_mut().and_then(|it| it.as_mut()).ok_or_else(|| {
                let cause = format!(
                    "the capture has ended, as one does that is not read for {IDLE_TIMEOUT:?}"
                );
                Problem::new(cause, "start another")
            })?;
        *last_read = Instant::now();
        Ok(read(capture))
    }

    /// Ends a capture, and returns whether it was running.
    pub(super) fn stop(&self, id: u64) -> bool {
        let recording = self.all.lock().remove(&id);
        recording.is_some_and(|recording| recording.capture.lock().take().is_some())
    }
}
