//! Listening sockets, and their files.

use std::ffi::OsString;
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::fs::{MetadataExt, lchown};
use std::os::unix::net::{UnixDatagram, UnixListener};
use std::path::Path;
use std::{fs, io};

use rustix::fs::{Mode, OFlags, chmod, fchmod, fstat, open};
use rustix::io::Errno;
use rustix::net::{self, AddressFamily, SocketAddrUnix, SocketFlags, SocketType};
use rustix::process::Gid;
use serde::{Deserialize, Serialize};

use crate::topology::Problem;
use crate::topology::access::{Access, check_socket_length};
use crate::topology::host::{Identity, check_socket_or_absent};

/// A listening socket. Dropping it removes its file, unless another has taken that path.
#[derive(Debug)]
pub struct Socket {
    listener: UnixListener,
    file: SocketIdentity,
}

/// The file as `bind` made it. The open listener keeps its inode number from being reused.
#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct SocketIdentity {
    path: OsString,
    device: u64,
    inode: u64,
    group: u32,
}

impl SocketIdentity {
    fn is_at(&self, path: &Path) -> bool {
        fs::symlink_metadata(path).is_ok_and(|it| (it.dev(), it.ino()) == (self.device, self.inode))
    }

    pub(crate) fn loss(&self) -> Option<String> {
        let path = Path::new(&self.path);
        (!self.is_at(path)).then(|| format!("the socket {path:?} has been removed or replaced"))
    }
}

impl Socket {
    /// Listens at `path`, in place of any socket there that no program has.
    pub fn bind(path: &Path, access: Access) -> Result<Self, Problem> {
        check_socket_length(path)?;
        check_socket_or_absent(path)?;
        remove_if_stale(path)?;
        let failed = |error: io::Error| {
            let cause = format!("cannot listen on {path:?}: {error}");
            Problem::new(cause, remedy(&error, "put it on a local filesystem")).passing()
        };
        let listener = bind_private(path).map_err(|errno| failed(errno.into()))?;
        let file = fs::symlink_metadata(path).map_err(failed)?;
        let (device, inode, group) = (file.dev(), file.ino(), file.gid());
        let socket = Self::adopt(
            listener.into(),
            SocketIdentity { path: path.into(), device, inode, group },
        );
        // No one can connect before `listen`, so no one gets in on an access that is not final.
        socket.set_access(access)?;
        net::listen(&socket.listener, BACKLOG).map_err(|errno| failed(errno.into()))?;
        Ok(socket)
    }

    /// Takes over a socket that another daemon has bound.
    pub fn adopt(listener: OwnedFd, file: SocketIdentity) -> Self {
        Self { listener: listener.into(), file }
    }

    /// The file as it was made, for a successor.
    pub fn file(&self) -> &SocketIdentity {
        &self.file
    }

    /// The path at which the socket was bound.
    pub fn path(&self) -> &Path {
        self.file.path.as_ref()
    }

    /// Another handle on the same queue of connections, which outlives any one device.
    pub fn listener(&self) -> Result<UnixListener, Problem> {
        self.listener.try_clone().map_err(|error| {
            let cause = format!("cannot listen on {:?}: {error}", self.path());
            Problem::new(cause, remedy(&error, "try again")).passing()
        })
    }

    /// The inode of the socket's file.
    pub fn identity(&self) -> Identity {
        Identity::Inode(self.file.device, self.file.inode)
    }

    /// Whether `path` leads to this very socket.
    pub fn is_at(&self, path: &Path) -> bool {
        self.file.is_at(path)
    }

    /// Why no one can connect any more, if that is so.
    pub fn loss(&self) -> Option<String> {
        self.file.loss()
    }

    /// Sets the mode through a descriptor, so that no link that takes the socket's place is followed.
    fn chmod(&self, bits: u32) -> io::Result<()> {
        let flags = OFlags::PATH | OFlags::NOFOLLOW | OFlags::CLOEXEC;
        let file = open(self.path(), flags, Mode::empty())?;
        let found = fstat(&file)?;
        if (found.st_dev, found.st_ino) != (self.file.device, self.file.inode) {
            return Err(Errno::ADDRINUSE.into());
        }
        Ok(chmod(format!("/proc/self/fd/{}", file.as_raw_fd()), Mode::from_bits_truncate(bits))?)
    }

    /// Changes the group and mode of the socket's file.
    pub fn set_access(&self, access: Access) -> Result<(), Problem> {
        let path = self.path();
        if let Some(loss) = self.loss() {
            return Err(Problem::new(loss, "stop the VM or use --force, to have it bound again"));
        }
        let chmod = |bits| {
            self.chmod(bits).map_err(|error| {
                let cause = format!("cannot set the mode of {path:?}: {error}");
                let otherwise = "put it on a local filesystem, and mount /proc";
                Problem::new(cause, remedy(&error, otherwise)).passing()
            })
        };
        let group = access.group.map_or(self.file.group, Gid::as_raw);
        if !fs::symlink_metadata(path).is_ok_and(|found| found.gid() == group) {
            // The new group must not have the old mode even for a moment, nor the old the new.
            chmod(OWNER_ONLY)?;
            lchown(path, None, Some(group)).map_err(|error| {
                let cause = format!("cannot give {path:?} to group {group}: {error}");
                Problem::new(cause, remedy(&error, "run the daemon as a member of that group"))
            })?;
        }
        chmod(access.mode)
    }
}

impl Drop for Socket {
    fn drop(&mut self) {
        if self.is_at(self.path())
            && let Err(error) = fs::remove_file(self.path())
        {
            tracing::warn!("cannot remove the socket {:?}: {error}", self.path());
        }
    }
}

const OWNER_ONLY: u32 = 0o600;

/// The kernel lowers this to `net.core.somaxconn`.
const BACKLOG: i32 = i32::MAX;

fn bind_private(path: &Path) -> rustix::io::Result<UnixListener> {
    let fd = net::socket_with(AddressFamily::UNIX, SocketType::STREAM, SocketFlags::CLOEXEC, None)?;
    // Linux gives the file the mode that the socket has when it is bound.
    fchmod(&fd, Mode::from_bits_truncate(OWNER_ONLY))?;
    net::bind(&fd, &SocketAddrUnix::new(path)?)?;
    Ok(fd.into())
}

/// Probes with a datagram socket. A live stream socket refuses that for its type, so the probe
/// cannot block on a full backlog, and the owner never sees a connection.
fn remove_if_stale(path: &Path) -> Result<(), Problem> {
    let probe = UnixDatagram::unbound().and_then(|probe| probe.connect(path));
    let outcome = match probe.map_err(|error| Errno::from_io_error(&error).unwrap_or(Errno::IO)) {
        Ok(()) | Err(Errno::PROTOTYPE) => {
            let cause = format!("the socket {path:?} is in use by a running program");
            return Err(Problem::new(cause, "stop that program, or choose another path").passing());
        }
        Err(Errno::NOENT) => Ok(()),
        Err(Errno::CONNREFUSED) => fs::remove_file(path),
        Err(errno) => Err(errno.into()),
    };
    outcome.map_err(|error| {
        let cause = format!("cannot take over {path:?}: {error}");
        Problem::new(cause, remedy(&error, "choose another path")).passing()
    })
}

/// The remedy for an error that means the same at every step, and `otherwise` for the rest.
fn remedy(error: &io::Error, otherwise: &'static str) -> &'static str {
    match Errno::from_io_error(error) {
        Some(Errno::MFILE) => "raise the daemon's limit on open files",
        Some(Errno::NFILE) => "raise the host's limit on open files, fs.file-max",
        Some(Errno::NOMEM | Errno::NOBUFS) => "free some memory",
        Some(Errno::NOSPC | Errno::DQUOT) => "free some space on its filesystem",
        Some(Errno::ROFS) => "choose a path on a writable filesystem",
        Some(Errno::ACCESS) => "let the daemon's user write there, or choose another path",
        Some(Errno::NOENT | Errno::NOTDIR) => "create its folder, or correct the path",
        Some(Errno::ADDRINUSE) => "stop the program that has just taken it",
        _ => otherwise,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_remedy_follows_the_error_and_not_the_step() {
        let of = |errno: Errno| remedy(&errno.into(), "mount /proc");
        assert_eq!(of(Errno::MFILE), "raise the daemon's limit on open files");
        assert_eq!(of(Errno::OPNOTSUPP), "mount /proc");
    }
}
