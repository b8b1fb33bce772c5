//! `kind = "rbd"`.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use bdev::{Bdev, BlockSize, Info};
use rbd::{Error, Rbd};
use serde_json::{Value as Json, json};

use crate::resources::key_file::KeyFile;
use crate::resources::{Context, Definition, Running, Survey};
use crate::topology::spec::spec;
use crate::topology::{Name, Problem};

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

impl RbdSpec {
    fn pool(&self) -> &str {
        self.pool.as_ref().map_or("rbd", Name::as_str)
    }

    pub(super) fn cluster(&self) -> Option<&Path> {
        self.config.as_deref()
    }

    /// Spelled as the `rbd` command takes it.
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
    key.into_iter().fold(Problem::from_error(error), Problem::under)
}

impl Definition for RbdSpec {
    fn check(&self) -> Result<(), Problem> {
        if (1..=3600).contains(&self.open_timeout.as_secs()) {
            return Ok(());
        }
        Err(Problem::new("it is out of range", "give from 1s to 1h").under("open_timeout"))
    }

    fn is_read_only(&self) -> bool {
        self.read_only || self.snapshot.is_some()
    }

    /// A writer must close its image, or the next would have to break its lock.
    fn can_overlap(&self) -> bool {
        self.is_read_only()
    }

    fn survey(&self, survey: &Survey) -> Result<Option<Info>, Problem> {
        let config = self.config.as_deref().map(|path| KeyFile { key: "config", path });
        config.into_iter().chain(self.keyring()).try_for_each(|file| file.survey().map(drop))?;
        Ok(survey.running)
    }

    fn cautions(&self) -> Vec<Problem> {
        Vec::from_iter(self.keyring().and_then(KeyFile::exposure))
    }

    fn start(&self, _: &Context) -> Result<Box<dyn Running>, Problem> {
        let mut options = (Rbd::options().timeout(self.open_timeout))
            .read_only(self.read_only)
            .block_size(self.block_size);
        options = self.config.iter().fold(options, |it, path| it.config(path));
        options = self.keyring.iter().fold(options, |it, path| it.keyring(path));
        options = self.user.iter().fold(options, |it, name| it.user(name.as_str()));
        options = self.namespace.iter().fold(options, |it, name| it.namespace(name.as_str()));
        options = self.snapshot.iter().fold(options, |it, name| it.snapshot(name.as_str()));
        let image = options.open(self.pool(), self.image.as_str()).map_err(problem)?;
        Ok(Box::new(Arc::new(image) as Arc<dyn Bdev>))
    }

    fn live_keys(&self) -> &'static [&'static str] {
        &["open_timeout"]
    }

    fn status(&self, _: &Context) -> Json {
        json!({ "source": self.source() })
    }
}
