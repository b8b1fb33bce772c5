//! Why an image cannot be opened.

use std::io;
use std::time::Duration;

/// Why an image cannot be opened.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
#[expect(missing_docs, reason = "each message describes its variant")]
pub enum Error {
    #[error(
        "cannot load Ceph's library: {0}; install librbd 16 or later (the package librbd1), and \
         try again"
    )]
    Library(String),
    #[error("cannot read Ceph's configuration: {0}; give the path of a valid ceph.conf")]
    Config(io::Error),
    #[error("cannot join the cluster: {0}; check mon_host, the user and the keyring")]
    Connect(io::Error),
    #[error("cannot open the pool {name:?}: {cause}; check the name, and the user's rights")]
    #[non_exhaustive]
    Pool { name: String, cause: io::Error },
    #[error("cannot open the image {name:?}: {cause}; check the name, or `rbd create` it")]
    #[non_exhaustive]
    Image { name: String, cause: io::Error },
    #[error(
        "{name:?} or its pool has its own {key}, which could lose completed writes; run `rbd config \
         image set` with {key} {value}"
    )]
    #[non_exhaustive]
    Overridden { name: String, key: &'static str, value: &'static str },
    #[error("the image {0:?} has been removed; restore it from Ceph's trash, or delete this bdev")]
    Removed(String),
    #[error(
        "cannot blocklist {address}, which wrote the image before: {cause}; give the user the \
         capability `profile rbd`"
    )]
    #[non_exhaustive]
    Blocklist { address: String, cause: io::Error },
    #[error("the cluster has not answered within {0:?}; check mon_host, and `ceph status`")]
    Timeout(Duration),
    #[error("a name or a path has a NUL character; remove it")]
    Nul(#[from] std::ffi::NulError),
    #[error("cannot start a thread: {0}; raise the limit on threads")]
    Thread(io::Error),
    #[error(transparent)]
    Shape(#[from] bdev::OpenError),
}
