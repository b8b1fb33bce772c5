//! `kind = "nbd"`.

use std::fs;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use bdev::{Bdev, BlockSize, Info};
use control_api::status::{BdevKindStatus, BdevStatus, Details, NbdStatus};
use nbd::{Nbd, Past, Uri};
use serde::{Deserialize, Serialize};
use serde_json::{Value as Json, json};

use crate::certificates::Certificates;
use crate::{Context, HandoverState, PreflightInput, ResourceSpec, Running};
use engine::topology::Problem;
use engine::topology::access::check_socket_length;
use engine::topology::size::Size;
use engine::topology::spec::{Folder, spec};
use engine::topology::value::{Value, verbatim};

spec! {
    struct NbdSpec {
        /// nbd+unix:///EXPORT?socket=PATH, nbd://HOST:PORT/EXPORT, or nbds:// for TLS
        uri: UriKey,
        /// How long a request waits for the server before it fails [default: it is held]
        timeout: Option<Duration>,
        /// Refuse to write to a server that cannot flush [default: true]
        needs_flush: bool = true,
        /// The most unflushed data kept for a server that restarts [default: 32MiB]
        replay_size: Size = Size(32 << 20),
        /// Refuse writes
        read_only: bool = false,
        /// 512 or 4096 [default: 512, or what the server needs]
        block_size: Option<BlockSize>,
        /// For nbds: a folder with ca-cert.pem, and client-cert.pem and client-key.pem if needed
        tls_certificates: Option<PathBuf>,
    }
}

/// A URI as the value of a key. Its socket's path is absolute, like every other.
#[derive(Clone, Debug, PartialEq)]
pub(super) struct UriKey(Uri);

impl Value for UriKey {
    const PLACEHOLDER: &'static str = "URI";
    const EXPECTED: &'static str = "a URI such as \"nbd+unix:///?socket=remote.sock\"";

    fn read(json: &Json, folder: Folder) -> Result<Self, Problem> {
        let uri: Uri = verbatim::<Self>(json)?.trim().parse().map_err(Problem::from_error)?;
        let Some(path) = uri.socket() else { return Ok(Self(uri)) };
        let path = PathBuf::read(&path.to_string_lossy().into(), folder)?;
        check_socket_length(&path)?;
        Ok(Self(uri.with_socket(path)))
    }

    fn write(&self) -> Json {
        self.0.to_string().into()
    }

    fn schema() -> Json {
        engine::topology::schema::text(r"^\s*[nN][bB][dD][sS]?([+][uU][nN][iI][xX])?://")
    }
}

/// The path of the bdev's state files, less their extensions.
fn state_stem(cx: &Context) -> PathBuf {
    cx.state_dir.join(format!("nbd-{}", cx.id.name.abbreviated(64)))
}

/// The shape that an export last had, so that a restart need not wait for its server. Losing the
/// note costs only that.
#[derive(Deserialize, PartialEq, Serialize)]
struct SavedShape {
    uri: String,
    size: u64,
    block_size: u32,
    read_only: bool,
}

impl SavedShape {
    fn path(cx: &Context) -> PathBuf {
        state_stem(cx).with_added_extension("json")
    }

    fn load(cx: &Context) -> Option<Self> {
        serde_json::from_slice(&fs::read(Self::path(cx)).ok()?).ok()
    }
}

impl NbdSpec {
    pub(super) fn source(&self) -> String {
        self.uri.0.to_string()
    }

    fn certificates(&self) -> Option<Certificates<'_>> {
        self.tls_certificates.as_deref().map(Certificates)
    }

    fn remembered(&self, cx: &Context) -> Option<Info> {
        let note = SavedShape::load(cx).filter(|_| self.past(cx) == Past::Same)?;
        let block = self.block_size.or(note.block_size.try_into().ok())?;
        Some(Info::new(note.size, block).ok()?.with_read_only(note.read_only || self.read_only))
    }

    fn past(&self, cx: &Context) -> Past {
        let has_moved = SavedShape::load(cx).is_some_and(|note| note.uri != self.uri.0.to_string());
        match cx.options.is_known {
            false => Past::None,
            true if has_moved || cx.options.adopt => Past::Other,
            true => Past::Same,
        }
    }

    fn remember(&self, device: &Nbd, cx: &Context) {
        let info = device.info();
        let note = SavedShape {
            uri: self.uri.0.to_string(),
            size: info.size(),
            block_size: info.block_size().bytes(),
            read_only: info.read_only() && !self.read_only,
        };
        if device.is_reachable()
            && SavedShape::load(cx).as_ref() != Some(&note)
            && let Err(error) = fs::write(SavedShape::path(cx), json!(note).to_string())
        {
            tracing::warn!("{}: cannot note its size in the state directory: {error}", cx.id);
        }
    }
}

impl ResourceSpec for NbdSpec {
    fn check(&self) -> Result<(), Problem> {
        let (key, cause, remedy) = match (self.uri.0.is_tls(), &self.tls_certificates) {
            (true, None) => ("uri", "TLS needs certificates", "give tls_certificates"),
            (false, Some(_)) => ("uri", "it is plain text", "use nbds, or no tls_certificates"),
            _ if self.timeout.is_some_and(|it| !(100..=3_600_000).contains(&it.as_millis())) => {
                ("timeout", "it is out of range", "give from 100ms to 1h")
            }
            _ if !(1 << 20..=1 << 30).contains(&self.replay_size.0) => {
                ("replay_size", "it is out of range", "give from 1MiB to 1GiB")
            }
            _ => return Ok(()),
        };
        Err(Problem::new(cause, remedy).under(key))
    }

    fn is_read_only(&self) -> bool {
        self.read_only
    }

    fn is_remote(&self) -> bool {
        true
    }

    fn can_start_unreachable(&self) -> bool {
        true
    }

    fn preflight(&self, preflight: &PreflightInput) -> Result<Option<Info>, Problem> {
        self.certificates().map_or(Ok(()), Certificates::check_client)?;
        Ok(preflight.running)
    }

    fn warnings(&self) -> Vec<Problem> {
        Vec::from_iter(self.certificates().and_then(|it| it.exposure("client")))
    }

    fn start(&self, cx: &Context) -> Result<Box<dyn Running>, Problem> {
        let mut options = (Nbd::options().label(cx.id.to_string()))
            .timeout(self.timeout)
            .needs_flush(self.needs_flush)
            .state(state_stem(cx), self.past(cx))
            .replay_size(self.replay_size.0)
            .read_only(self.read_only)
            .optional(cx.options.is_optional)
            .deferred(cx.handover.as_ref().is_some_and(|it| it.facts["reachable"] == false));
        if let Some(block_size) = self.block_size {
            options = options.block_size(block_size);
        }
        if let Some(certificates) = self.certificates() {
            options = options.tls(certificates.client()?);
        }
        if let Some(info) = self.remembered(cx) {
            options = options.assume(info);
        }
        // A saved bdev is tried again, since its server may come back or be set right.
        let refused = |why| Problem { may_pass: true, ..Problem::from_error(why).under("uri") };
        let device = match cx.handover.as_ref().filter(|state| !state.fds.is_empty()) {
            Some(state) => options.take_over(&self.uri.0, &state.fds),
            None => options.open(&self.uri.0),
        };
        let device = device.map_err(refused)?;
        self.remember(&device, cx);
        Ok(Box::new(OpenNbd(Arc::new(device))))
    }

    fn live_keys(&self) -> &'static [&'static str] {
        &["timeout", "needs_flush"]
    }

    fn update(&self, cx: &Context) -> Result<(), Problem> {
        if let Some(OpenNbd(device)) = cx.own() {
            device.set_timeout(self.timeout);
            device.set_needs_flush(self.needs_flush);
        }
        Ok(())
    }

    /// The device grows by itself when it connects.
    fn grow(&self, cx: &Context) -> Result<(), Problem> {
        cx.own().inspect(|OpenNbd(device)| self.remember(device, cx));
        Ok(())
    }

    fn status(&self, cx: &Context) -> Details {
        let status = cx.own().map(|OpenNbd(device)| device.status());
        let connected = status.as_ref().is_some_and(|status| status.trouble.is_none());
        let is_fenced = status.as_ref().is_some_and(|status| status.fence.is_some());
        let health = if connected { "connected" } else { "disconnected" };
        let kind = BdevKindStatus::Nbd(NbdStatus {
            health: if is_fenced { "fenced" } else { health }.into(),
            reachable: connected,
            connections: status.as_ref().map(|status| status.connections),
            unflushed: status.as_ref().map(|status| status.unflushed),
        });
        BdevStatus { source: Some(self.source()), kind, ..BdevStatus::default() }.into()
    }
}

struct OpenNbd(Arc<Nbd>);

impl Running for OpenNbd {
    fn bdev(&self) -> Option<Arc<dyn Bdev>> {
        Some(self.0.clone())
    }

    /// The next daemon need not wait for a server that is known to be away.
    fn save(&self) -> Result<HandoverState, Problem> {
        Ok(HandoverState {
            facts: json!({ "reachable": self.0.is_reachable() }),
            ..HandoverState::default()
        })
    }

    fn hand_over(self: Box<Self>) -> Result<HandoverState, Problem> {
        let state = self.save()?;
        match self.0.hand_over() {
            Ok(fds) => Ok(HandoverState { fds, ..state }),
            Err(why) => {
                tracing::warn!("{:?} must connect anew: {why}", self.0);
                self.stop().map(|()| state)
            }
        }
    }

    fn is_placeholder(&self) -> bool {
        let status = self.0.status();
        status.fence.is_some() || status.is_other_disk
    }

    fn warnings(&self) -> Vec<String> {
        let status = self.0.status();
        let adopt = if status.is_other_disk { ", or accept this one with --adopt" } else { "" };
        let fence = status.fence.map(|why| format!("every request fails, since {why}{adopt}"));
        let trouble =
            fence.or(status.trouble.map(|why| format!("it is reconnecting: {why}{adopt}")));
        let loss = "writes that had not been flushed are lost, so the next flush will fail";
        trouble.into_iter().chain(status.has_lost_writes.then(|| loss.to_owned())).collect()
    }

    fn stop(self: Box<Self>) -> Result<(), Problem> {
        self.0.close().map_err(Problem::from_error)
    }
}
