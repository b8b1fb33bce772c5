//! nbdkit and qemu-nbd.

use std::ffi::OsStr;
use std::fs;
use std::net::{Ipv4Addr, TcpListener};
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Result, bail};

use crate::net::Namespace;
use crate::{Process, WAIT_TIMEOUT, program, wait_until};

/// With more threads for a connection, nbdkit 1.32 can abort when a client leaves with requests in
/// flight. A test that wants replies out of order gives `--threads` again.
const NBDKIT_OPTIONS: [&str; 2] = ["--foreground", "--threads=1"];

/// A port on loopback that nothing listens on just now.
pub fn free_port() -> Result<u16> {
    Ok(TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?.local_addr()?.port())
}

/// A server that listens. Dropping it kills it, as a crash would.
#[derive(Debug)]
pub struct NbdServer {
    process: Process,
    /// Files that would keep the next server from starting.
    leftovers: [PathBuf; 2],
}

impl NbdServer {
    /// nbdkit on `socket`, with the filters, plugin and parameters in `args`.
    pub fn nbdkit(socket: &Path, args: impl IntoIterator<Item: AsRef<OsStr>>) -> Result<Self> {
        Self::nbdkit_with(socket, args, |_| ())
    }

    /// Starts a server, with its command adjusted by `prepare`.
    pub fn nbdkit_with(
        socket: &Path,
        args: impl IntoIterator<Item: AsRef<OsStr>>,
        prepare: impl FnOnce(&mut Command),
    ) -> Result<Self> {
        let mut command = Command::new(program("nbdkit")?);
        prepare(&mut command);
        command.args(NBDKIT_OPTIONS).arg("--unix").arg(socket).args(args);
        Self::start(command, "--pidfile", socket)
    }

    /// nbdkit on a port of loopback. It runs in `dir`.
    pub fn nbdkit_on_port(dir: &Path, port: u16, args: &[&str]) -> Result<Self> {
        let mut command = Command::new(program("nbdkit")?);
        command
            .args(NBDKIT_OPTIONS)
            .args(["--ipaddr=127.0.0.1", &format!("--port={port}")])
            .args(args);
        Self::start(command, "--pidfile", &dir.join(format!("nbdkit-{port}")))
    }

    /// nbdkit on the usual port of all addresses in `namespace`, serving a raw image.
    pub fn nbdkit_in(namespace: &Namespace, image: &Path) -> Result<Self> {
        let mut command = namespace.command("nbdkit")?;
        command.args(NBDKIT_OPTIONS).args(["--ipaddr=0.0.0.0", "file"]).arg(image);
        Self::start(command, "--pidfile", &image.with_extension("sock"))
    }

    /// qemu-nbd on `socket`, serving a raw image to one client at a time.
    pub fn qemu(socket: &Path, image: &Path) -> Result<Self> {
        Self::qemu_with(socket, image, &["--persistent"])
    }

    /// qemu-nbd with these options. Without `--persistent` it exits when its last client leaves.
    pub fn qemu_with(socket: &Path, image: &Path, options: &[&str]) -> Result<Self> {
        let mut command = Command::new(program("qemu-nbd")?);
        command.args(options).args(["--format=raw", "--discard=unmap", "--socket"]);
        command.arg(socket).arg(image);
        Self::start(command, "--pid-file", socket)
    }

    /// Both write their process id once they listen.
    fn start(mut command: Command, pid_option: &str, socket: &Path) -> Result<Self> {
        let pid_file = socket.with_extension("pid");
        command.arg(pid_option).arg(&pid_file).current_dir(socket.parent().unwrap_or(socket));
        let leftovers = [socket.to_owned(), pid_file.clone()];
        let mut server = Self { process: Process::spawn(command)?, leftovers };
        wait_until("the NBD server", WAIT_TIMEOUT, || match server.process.exit_status()? {
            Some(status) => bail!("the NBD server ended ({status})"),
            None => Ok(pid_file.exists().then_some(())),
        })?;
        Ok(server)
    }

    /// The process id.
    pub fn pid(&self) -> u32 {
        self.process.pid()
    }

    /// Makes it hang, or go on.
    pub fn set_frozen(&mut self, is_frozen: bool) -> Result<()> {
        self.process.set_frozen(is_frozen)
    }
}

impl Drop for NbdServer {
    fn drop(&mut self) {
        self.leftovers.iter().for_each(|path| drop(fs::remove_file(path)));
    }
}
