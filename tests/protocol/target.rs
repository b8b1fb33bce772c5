//! A disk served from this process.

use std::os::unix::net::UnixListener;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::mpsc::{self, Receiver};

use bdev::{Bdev, BlockSize, Fault, Faulty, Op, Ram};
use executor::PollMode;
use tempfile::TempDir;
use vhost_target::{Blk, BlkServer, Cores, DeviceStatus, Endpoint};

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

impl Target {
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

    /// Reports the operation and the durability of each request that reaches the bdev.
    pub(crate) fn watch(&self) -> Receiver<(Op, bool)> {
        let (announce, seen) = mpsc::channel();
        self.faults.set_rule(move |request| {
            let _ = announce.send((request.op(), request.is_durable()));
            None
        });
        seen
    }

    pub(crate) fn wait_for(
        &self,
        what: &str,
        holds: impl Fn(&DeviceStatus) -> bool,
    ) -> DeviceStatus {
        rig::wait_until(what, rig::PATIENCE, || Ok(Some(self.server.status()).filter(&holds)))
            .unwrap()
    }

    #[track_caller]
    pub(crate) fn expect_error(&self, text: &str) {
        let error = self.server.status().last_error.unwrap_or_default();
        assert!(error.contains(text), "{error:?} lacks {text:?}");
    }
}
