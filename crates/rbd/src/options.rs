//! How an image is opened.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use bdev::{BlockSize, Info};

use crate::image::{Image, within};
use crate::{Error, Rbd};

/// See [`Rbd::options`].
#[derive(Clone, Debug)]
#[must_use]
pub struct Options {
    pub(crate) config: Option<PathBuf>,
    pub(crate) extra_config: Option<PathBuf>,
    pub(crate) predecessor: Option<String>,
    pub(crate) keyring: Option<PathBuf>,
    pub(crate) user: String,
    pub(crate) namespace: String,
    pub(crate) snapshot: Option<String>,
    pub(crate) timeout: Duration,
    read_only: bool,
    block_size: BlockSize,
}

impl Default for Options {
    fn default() -> Self {
        Self {
            config: None,
            extra_config: None,
            predecessor: None,
            keyring: None,
            user: "admin".into(),
            namespace: String::new(),
            snapshot: None,
            timeout: Duration::from_secs(30),
            read_only: false,
            block_size: BlockSize::B512,
        }
    }
}

impl Options {
    /// The `ceph.conf` to read, in place of looking where Ceph does.
    pub fn config(self, path: impl Into<PathBuf>) -> Self {
        Self { config: Some(path.into()), ..self }
    }

    /// A second `ceph.conf`, whose options outrank the first's. With it, Ceph's usual places need
    /// not have one.
    pub fn extra_config(self, path: impl Into<PathBuf>) -> Self {
        Self { extra_config: Some(path.into()), ..self }
    }

    /// The [address](Rbd::address) of a process that died with the image open. It is blocklisted,
    /// so that none of its writes lands late, and its lock need not time out.
    pub fn predecessor(self, address: impl Into<String>) -> Self {
        Self { predecessor: Some(address.into()), ..self }
    }

    /// The keyring, in place of the configuration's.
    pub fn keyring(self, path: impl Into<PathBuf>) -> Self {
        Self { keyring: Some(path.into()), ..self }
    }

    /// Ceph's user, without `client.`. The default is `admin`.
    pub fn user(self, user: impl Into<String>) -> Self {
        Self { user: user.into(), ..self }
    }

    /// The namespace in the pool.
    pub fn namespace(self, namespace: impl Into<String>) -> Self {
        Self { namespace: namespace.into(), ..self }
    }

    /// A snapshot of the image, which is read-only.
    pub fn snapshot(self, snapshot: impl Into<String>) -> Self {
        Self { snapshot: Some(snapshot.into()), ..self }
    }

    /// How long opening and [refreshing](bdev::Bdev::refresh) wait. The default is 30 s.
    pub fn timeout(self, timeout: Duration) -> Self {
        Self { timeout: timeout.min(Duration::from_secs(u32::MAX.into())), ..self }
    }

    /// Refuses changes.
    pub fn read_only(self, read_only: bool) -> Self {
        Self { read_only, ..self }
    }

    /// The block size. The default is 512.
    pub fn block_size(self, block_size: BlockSize) -> Self {
        Self { block_size, ..self }
    }

    pub(crate) fn is_read_only(&self) -> bool {
        self.read_only || self.snapshot.is_some()
    }

    /// Joins the cluster and opens an image that exists. This blocks.
    pub fn open(self, pool: &str, image: &str) -> Result<Rbd, Error> {
        let (options, pool, name) = (self.clone(), pool.to_owned(), image.to_owned());
        let (size, image) = within(self.timeout, move || {
            let image = Image::open(&options, &pool, &name)?;
            Ok((image.size()?, Arc::new(image)))
        })?;
        let info = Info::new(size - size % u64::from(self.block_size.bytes()), self.block_size)?;
        let shape = info.with_read_only(self.is_read_only()).into();
        let name = image.unique_name().map(|name| match &self.snapshot {
            Some(snapshot) => format!("{name}@{snapshot}"),
            None => name,
        });
        let disk_id = name.map(|name| twox_hash::XxHash3_64::oneshot(name.as_bytes()));
        Ok(Rbd { image, shape, timeout: self.timeout, disk_id })
    }
}
