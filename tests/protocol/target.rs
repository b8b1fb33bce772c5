//! A disk served from this process.

use std::os::unix::net::UnixListener;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::mpsc::{self, Receiver};

use bdev::{Bdev, BlockSize, Fault, Faulty, IoError, Op, Ram};
use executor::PollMode;
use tempfile::TempDir;
use vhost_target::{Blk, BlkServer, Cores, DeviceStatus, Endpoint, Refusal};

pub(crate) const DISK_SIZE: u64 = 16 << 20;

pub(crate) struct Target {
    pub(crate) server: BlkServer,
    pub(crate) cores: Cores,
    pub(crate) faults: Arc<Faulty>,
    dir: TempDir,
}

pub(crate) fn ram() -> Arc<dyn Bdev> {
    Arc::new(Ram::new(DISK_SIZE, BlockSize::B512).unwrap())
}

pub(crate) fn one_core() -> Cores {
    Cores::start(&executor::allowed_cpus().unwrap()[..1], PollMode::Adaptive).unwrap()
}

/// A disk as another host or process sees it, with its own answers about its identity.
#[derive(Clone, Debug)]
pub(crate) struct Seen {
    pub(crate) base: Arc<dyn Bdev>,
    pub(crate) disk_id: Option<u64>,
    pub(crate) cache_epoch: u64,
    pub(crate) content_id: Option<u64>,
    pub(crate) is_exclusive: bool,
    pub(crate) cache_drops: Arc<AtomicUsize>,
}

impl Seen {
    pub(crate) fn of(base: &Arc<dyn Bdev>) -> Self {
        Self {
            base: base.clone(),
            disk_id: base.disk_id(),
            cache_epoch: 0,
            content_id: None,
            is_exclusive: true,
            cache_drops: Arc::default(),
        }
    }
}

impl Bdev for Seen {
    fn info(&self) -> bdev::Info {
        self.base.info()
    }

    fn open(&self, opening: &bdev::Opening<'_>) -> std::io::Result<Box<dyn bdev::Channel>> {
        self.base.open(opening)
    }

    fn base(&self) -> Option<&dyn Bdev> {
        Some(&*self.base)
    }

    fn disk_id(&self) -> Option<u64> {
        self.disk_id
    }

    fn cache_epoch(&self) -> u64 {
        self.cache_epoch
    }

    fn content_id(&self) -> Option<u64> {
        self.content_id
    }

    fn is_exclusive(&self) -> bool {
        self.is_exclusive
    }

    fn drop_cache(&self, _: std::ops::Range<u64>) -> std::io::Result<()> {
        self.cache_drops.fetch_add(1, Relaxed);
        Ok(())
    }
}

impl Target {
    /// `bdev` with default settings, on a core of its own.
    pub(crate) fn on(bdev: Arc<dyn Bdev>) -> Self {
        Self::with(bdev, &one_core(), |blk| blk)
    }

    /// Back ends that all serve `bdev`.
    pub(crate) fn sharing<const N: usize>(bdev: &Arc<dyn Bdev>) -> [Self; N] {
        [(); N].map(|()| Self::on(bdev.clone()))
    }

    /// A RAM disk with default settings, on a core of its own.
    pub(crate) fn new() -> Self {
        Self::with(ram(), &one_core(), |blk| blk)
    }

    pub(crate) fn with(
        bdev: Arc<dyn Bdev>,
        cores: &Cores,
        adjust: impl FnOnce(Blk) -> Blk,
    ) -> Self {
        let dir = rig::scratch_dir().unwrap();
        let faults = Arc::new(Faulty::new(bdev));
        let endpoint = Endpoint::Listen(UnixListener::bind(dir.path().join("socket")).unwrap());
        let server = adjust(Blk::new(faults.clone())).serve("disk", cores, endpoint).unwrap();
        Self { server, cores: cores.clone(), faults, dir }
    }

    pub(crate) fn socket(&self) -> PathBuf {
        self.dir.path().join("socket")
    }

    /// Holds back writes until `faults` is healed, and announces each.
    pub(crate) fn hold_writes(&self) -> Receiver<()> {
        let (announce, held) = mpsc::channel();
        self.faults.set_rule(move |request| {
            (request.op() == Op::Write).then(|| announce.send(())).map(|_| Fault::Hold)
        });
        held
    }

    /// Fails all but reads with `cause` until `faults` is healed.
    pub(crate) fn fail_changes(&self, cause: IoError) {
        self.faults.set_rule(move |it| (it.op() != Op::Read).then_some(Fault::Fail(cause)));
    }

    pub(crate) fn wait_for_hold(&self, cause: Option<IoError>) {
        self.wait_for("the hold", |_| self.server.stats().held == cause);
    }

    pub(crate) fn wait_for_refusal(&self, refusal: Refusal) {
        self.wait_for("the refusal", |_| self.server.stats().refusal == Some(refusal));
    }

    /// Reports the operation and the durability of each request that reaches the bdev.
    pub(crate) fn watch(&self) -> Receiver<(Op, bool)> {
        let (announce, seen) = mpsc::channel();
        self.faults.set_rule(move |request| {
            let _ = announce.send((request.op(), request.is_fua()));
            None
        });
        seen
    }

    pub(crate) fn wait_for(
        &self,
        what: &str,
        holds: impl Fn(&DeviceStatus) -> bool,
    ) -> DeviceStatus {
        rig::wait_until(what, rig::WAIT_TIMEOUT, || Ok(Some(self.server.status()).filter(&holds)))
            .unwrap()
    }

    #[track_caller]
    pub(crate) fn expect_error(&self, text: &str) {
        let error = self.server.status().last_error.unwrap_or_default();
        assert!(error.contains(text), "{error:?} lacks {text:?}");
    }
}
