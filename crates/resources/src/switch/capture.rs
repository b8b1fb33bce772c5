//! `switch_capture_*`: a port's frames as a pcap stream, which a client fetches piece by piece.

use std::thread;
use std::time::Duration;

use base64::prelude::{BASE64_STANDARD, Engine as _};
use control_api::ChangeError;
use control_api::methods::switch::{CaptureData, CaptureParams, StartParams};

use super::recordings::Recordings;
use crate::port::AnyPort;
use crate::section;
use engine::Engine;
use engine::topology::{Name, Problem};

/// A read waits for a frame for up to this many pauses.
const PAUSES: usize = 40;
const PAUSE: Duration = Duration::from_millis(5);

pub(super) fn start(engine: &Engine, params: StartParams) -> Result<CaptureData, ChangeError> {
    let StartParams { port, snap_len } = params;
    let id = section::PORT.id(&Name::new(&port)?);
    engine.declared().topology.find(&id)?;
    let instance = engine.instance(&id);
    let running = instance.as_ref().and_then(|instance| instance.downcast::<AnyPort>());
    let running = running.ok_or_else(|| engine.why_not_running(&id))?;

    let recordings = engine.shared::<Recordings>();
    let snap_len = snap_len.filter(|&len| len > 0).unwrap_or(u32::MAX);
    let capture = recordings.start(running.port(), snap_len)?;
    let data = recordings.read(capture, |it| BASE64_STANDARD.encode(it.file_header()))?;
    Ok(CaptureData { capture, data, missed: 0 })
}

pub(super) fn read(engine: &Engine, params: CaptureParams) -> Result<CaptureData, ChangeError> {
    let CaptureParams { capture } = params;
    let (recordings, mut pauses) = (engine.shared::<Recordings>(), 0..PAUSES);
    loop {
        let (data, missed, has_port) = recordings
            .read(capture, |it| (BASE64_STANDARD.encode(it.read()), it.missed(), it.has_port()))?;
        if data.is_empty() && !has_port {
            return Err(Problem::new("the port has been removed", "see `status`").into());
        }
        if !data.is_empty() || pauses.next().is_none() {
            return Ok(CaptureData { capture, data, missed });
        }
        thread::sleep(PAUSE);
    }
}

pub(super) fn stop(engine: &Engine, params: CaptureParams) -> Result<bool, ChangeError> {
    let CaptureParams { capture } = params;
    Ok(engine.shared::<Recordings>().stop(capture))
}
