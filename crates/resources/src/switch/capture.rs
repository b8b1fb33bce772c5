//! `switch_capture_*`: a port's frames as a pcap stream, which a client fetches piece by piece.

use crate::section;
use control_api::ChangeError;
use control_api::methods::switch::{CaptureData, CaptureParams, StartParams};
use std::collections::BTreeMap;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::thread;
use std::time::{Duration, Instant};

use base64::prelude::{BASE64_STANDARD, Engine as _};
use vswitch::Capture;

use crate::port::Served;
use engine::Engine;
use engine::topology::{Name, Problem};

const MAX_CAPTURES: usize = 16;

/// A capture that no one reads for this long ends, since it slows its port.
const ABANDONED: Duration = Duration::from_secs(10);

/// A read waits for a frame for up to this many pauses.
const PAUSES: usize = 40;
const PAUSE: Duration = Duration::from_millis(5);

/// Each with the time when it was last read.
type Captures = BTreeMap<u64, (Capture, Instant)>;

fn captures() -> MutexGuard<'static, Captures> {
    static CAPTURES: Mutex<Captures> = Mutex::new(BTreeMap::new());
    CAPTURES.lock().unwrap_or_else(PoisonError::into_inner)
}

pub(super) fn start(engine: &Engine, params: StartParams) -> Result<CaptureData, ChangeError> {
    static STARTED: AtomicU64 = AtomicU64::new(0);
    let StartParams { port, snap_len } = params;
    let id = section::PORT.id(&Name::new(&port)?);
    engine.declared().topology.find(&id)?;
    let instance = engine.instance(&id);
    let served = instance.as_ref().and_then(|instance| instance.downcast::<Served>());
    let served = served.ok_or_else(|| Problem::new("it is not running", "see `status`").of(&id))?;

    let mut all = captures();
    if all.len() == MAX_CAPTURES {
        let cause = format!("{MAX_CAPTURES} captures are running");
        return Err(Problem::new(cause, "end one of them").into());
    }
    // So that a client of an earlier daemon cannot read another's frames by mistake.
    let capture = u64::from(std::process::id()) << 24 | STARTED.fetch_add(1, Relaxed) & 0xff_ffff;
    thread::Builder::new()
        .name("capture".into())
        .spawn(move || expire(capture))
        .map_err(Problem::from_error)?;
    let recording = served.port().capture(snap_len.filter(|&len| len > 0).unwrap_or(u32::MAX));
    let data = BASE64_STANDARD.encode(recording.file_header());
    all.insert(capture, (recording, Instant::now()));
    Ok(CaptureData { capture, data, missed: 0 })
}

fn expire(capture: u64) {
    loop {
        let mut all = captures();
        let Some(left) =
            all.get(&capture).and_then(|(_, read)| ABANDONED.checked_sub(read.elapsed()))
        else {
            all.remove(&capture);
            return;
        };
        drop(all);
        thread::sleep(left);
    }
}

pub(super) fn read(_: &Engine, params: CaptureParams) -> Result<CaptureData, ChangeError> {
    let CaptureParams { capture } = params;
    let mut pauses = 0..PAUSES;
    loop {
        let mut all = captures();
        let (recording, read) = all.get_mut(&capture).ok_or_else(|| {
            let cause =
                format!("the capture has ended, as one does that is not read for {ABANDONED:?}");
            Problem::new(cause, "start another")
        })?;
        *read = Instant::now();
        let data = BASE64_STANDARD.encode(recording.read());
        if data.is_empty() && !recording.has_port() {
            return Err(Problem::new("the port has been removed", "see `status`").into());
        }
        if !data.is_empty() || pauses.next().is_none() {
            return Ok(CaptureData { capture, data, missed: recording.missed() });
        }
        drop(all);
        thread::sleep(PAUSE);
    }
}

pub(super) fn stop(_: &Engine, params: CaptureParams) -> Result<bool, ChangeError> {
    let CaptureParams { capture } = params;
    Ok(captures().remove(&capture).is_some())
}
