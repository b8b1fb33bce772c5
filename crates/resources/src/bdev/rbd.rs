//! `kind = "rbd"`.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::process;
use std::sync::Arc;
use std::thread::{self, JoinHandle};
use std::time::Duration;

use bdev::{Bdev, BlockSize, Info};
use control_api::status::{BdevKindStatus, BdevStatus, Details, RbdStatus};
use parking_lot::Mutex;
use rbd::{Error, Options, Rbd};
use serde::{Deserialize, Serialize};
use serde_json::{Value as Json, json};

use crate::key_file::KeyFile;
use crate::{Context, PreflightInput, ResourceSpec, Running};
use engine::topology::spec::spec;
use engine::topology::{Id, Name, Problem};

spec! {
    struct RbdSpec {
        /// The image, which must exist
        image: Name,
        /// Ceph's pool [default: rbd]
        pool: Option<Name>,
        /// The namespace in that pool
        namespace: Option<Name>,
        /// A snapshot of the image, which is read-only
        snapshot: Option<Name>,
        /// The ceph.conf [default: where Ceph looks]
        config: Option<PathBuf>,
        /// A second file of that form, whose options are added to those
        extra_config: Option<PathBuf>,
        /// Ceph's user, without "client." [default: admin]
        user: Option<Name>,
        /// That user's keyring [default: as in ceph.conf]
        keyring: Option<PathBuf>,
        /// Refuse writes
        read_only: bool = false,
        /// 512 or 4096 [default: 512]
        block_size: BlockSize = BlockSize::B512,
        /// How long opening waits for the cluster [default: 30s]
        open_timeout: Duration = Duration::from_secs(30),
    }
}

/// The image that a bdev had, and the client that it was.
#[derive(Deserialize, Serialize)]
struct Pin {
    /// The name by which the image was opened. A bdev that is given another name is meant to have another image.
    source: Json,
    disk_id: Option<u64>,
    writer: Option<Writer>,
}

#[derive(Deserialize, Serialize)]
struct Writer {
    address: String,
    boot: String,
    pid: u32,
}

impl Writer {
    /// A state directory may have been copied from a host, or a daemon, that still runs.
    fn is_dead(&self) -> bool {
        durable_file::boot_id().is_ok_and(|boot| boot == self.boot)
            && !Path::new(&format!("/proc/{}", self.pid)).exists()
    }
}

/// For each bdev whose cluster did not answer, a thread that returns whether it does now.
#[derive(Default)]
struct Probes(Mutex<BTreeMap<Id, JoinHandle<bool>>>);

impl RbdSpec {
    /// Fails at once until the cluster has answered a probe. A retry that waited for the cluster
    /// would hold up commands on the bdev, and upgrades.
    fn check_probe(&self, cx: &Context, options: &Options) -> Result<(), Error> {
        let (probes, id) = (cx.engine.shared::<Probes>(), cx.id);
        let mut probes = probes.0.lock();
        if probes.get(id).is_none_or(JoinHandle::is_finished) {
            if probes.remove(id).is_some_and(|probe| probe.join().unwrap_or(false)) {
                return Ok(());
            }
            let (spec, options) = (self.clone(), options.clone().read_only(true));
            let answers = move || {
                !matches!(options.open(spec.pool(), spec.image.as_str()), Err(Error::Timeout(_)))
            };
            let probe = thread::Builder::new().name("rbd-probe".into()).spawn(answers);
            probes.insert(id.clone(), probe.map_err(Error::Thread)?);
        }
        Err(Error::Timeout(self.open_timeout))
    }

    fn pool(&self) -> &str {
        self.pool.as_ref().map_or("rbd", Name::as_str)
    }

    pub(super) fn cluster(&self) -> [Option<&Path>; 2] {
        [self.config.as_deref(), self.extra_config.as_deref()]
    }

    /// The image's name, as the `rbd` command takes it.
    pub(super) fn source(&self) -> String {
        let namespace = self.namespace.iter().map(Name::as_str);
        let path: Vec<_> = [self.pool()].into_iter().chain(namespace).collect();
        let snapshot = self.snapshot.as_ref().map(|name| format!("@{}", name.as_str()));
        let (path, image) = (path.join("/"), self.image.as_str());
        format!("{path}/{image}{}", snapshot.unwrap_or_default())
    }

    fn keyring(&self) -> Option<KeyFile<'_>> {
        self.keyring.as_deref().map(|path| KeyFile { key: "keyring", path })
    }
}

/// Places an error under the key that is to blame, if one is.
fn problem(error: Error) -> Problem {
    let key = match error {
        Error::Config(_) => Some("config"),
        Error::Pool { .. } => Some("pool"),
        Error::Image { .. } | Error::Shape(_) => Some("image"),
        _ => None,
    };
    let may_pass = matches!(error, Error::Timeout(_));
    key.into_iter().fold(Problem { may_pass, ..Problem::from_error(error) }, Problem::under)
}

impl ResourceSpec for RbdSpec {
    fn check(&self) -> Result<(), Problem> {
        if (1..=3600).contains(&self.open_timeout.as_secs()) {
            return Ok(());
        }
        Err(Problem::new("it is out of range", "give from 1s to 1h").under("open_timeout"))
    }

    fn is_read_only(&self) -> bool {
        self.read_only || self.snapshot.is_some()
    }

    fn is_remote(&self) -> bool {
        true
    }

    /// A writer must close its image, or the next would have to break its lock.
    fn can_overlap(&self) -> bool {
        self.is_read_only()
    }

    fn preflight(&self, preflight: &PreflightInput) -> Result<Option<Info>, Problem> {
        let configs = ["config", "extra_config"].into_iter().zip(self.cluster());
        let configs = configs.filter_map(|(key, path)| Some(KeyFile { key, path: path? }));
        configs.chain(self.keyring()).try_for_each(|file| file.preflight().map(drop))?;
        Ok(preflight.running)
    }

    fn warnings(&self) -> Vec<Problem> {
        Vec::from_iter(self.keyring().and_then(KeyFile::exposure))
    }

    fn start(&self, cx: &Context) -> Result<Box<dyn Running>, Problem> {
        let mut options = (Rbd::options().timeout(self.open_timeout))
            .read_only(self.read_only)
            .block_size(self.block_size);
        options = self.config.iter().fold(options, |it, path| it.config(path));
        options = self.keyring.iter().fold(options, |it, path| it.keyring(path));
        options = self.user.iter().fold(options, |it, name| it.user(name.as_str()));
        options = self.namespace.iter().fold(options, |it, name| it.namespace(name.as_str()));
        options = self.snapshot.iter().fold(options, |it, name| it.snapshot(name.as_str()));
        options = self.extra_config.iter().fold(options, |it, path| it.extra_config(path));
        if cx.options.is_retry {
            self.check_probe(cx, &options).map_err(problem)?;
        }
        let paths = self.cluster().map(|path| path.map(Path::to_string_lossy));
        let source = json!([self.source(), paths]);
        let pin = cx.pinned::<Pin>().filter(|pin| pin.source == source);
        let dead = pin.iter().filter_map(|pin| pin.writer.as_ref()).filter(|it| it.is_dead());
        options = dead.fold(options, |it, writer| it.predecessor(&writer.address));
        let image = options.open(self.pool(), self.image.as_str()).map_err(problem)?;
        if pin.is_some_and(|pin| pin.disk_id.is_some() && pin.disk_id != image.disk_id()) {
            let cause = format!("{:?} is not the image that had this name before", self.source());
            let remedy = "give the right image its name back, or accept this one with --adopt";
            return Err(Problem::new(cause, remedy).under("image"));
        }
        let writer = image.address().filter(|_| !self.is_read_only());
        let writer = writer.zip(durable_file::boot_id().ok()).map(|(address, boot)| Writer {
            address,
            boot,
            pid: process::id(),
        });
        cx.pin(Pin { source, disk_id: image.disk_id(), writer });
        Ok(Box::new(OpenRbd(Arc::new(image))))
    }

    fn live_keys(&self) -> &'static [&'static str] {
        &["open_timeout"]
    }

    fn status(&self, cx: &Context) -> Details {
        let health = cx.own().and_then(OpenRbd::trouble).map(|(health, _)| health.into());
        let kind = BdevKindStatus::Rbd(RbdStatus { health });
        BdevStatus { source: Some(self.source()), kind, ..BdevStatus::default() }.into()
    }
}

struct OpenRbd(Arc<Rbd>);

impl OpenRbd {
    /// A word for the image's health, and a warning.
    fn trouble(&self) -> Option<(&'static str, &'static str)> {
        let fenced = "every request fails, since another client has taken the image over and Ceph \
                      has blocklisted this one; once that has stopped, `set` this bdev with --force";
        let removed = "its reads fail, since its image or snapshot has been removed";
        let is_fenced = self.0.is_blocklisted().then_some(("fenced", fenced));
        is_fenced.or(self.0.is_removed().then_some(("removed", removed)))
    }
}

impl Running for OpenRbd {
    fn bdev(&self) -> Option<Arc<dyn Bdev>> {
        Some(self.0.clone())
    }

    fn is_placeholder(&self) -> bool {
        self.trouble().is_some()
    }

    fn warnings(&self) -> Vec<String> {
        Vec::from_iter(self.trouble().map(|(_, warning)| warning.to_owned()))
    }
}
