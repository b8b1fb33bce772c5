//! A network namespace that starts empty, so that nothing touches the machine's own interfaces.

use std::fs::{self, File};
use std::io::{IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::net::{SocketAddrV4, UdpSocket};
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::process::Command;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use rustix::net::{
    self, AddressFamily, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags, SocketType,
};
use rustix::process::geteuid;
use rustix::thread::move_into_link_name_space;

use crate::{Process, WAIT_TIMEOUT, program, wait_until};

/// A network namespace, which lasts until this and its processes are gone.
#[derive(Debug)]
pub struct Namespace {
    /// The files that stand for it, after that of the user namespace in which we are root, if any.
    files: Arc<Vec<File>>,
    holder: Process,
}

impl Namespace {
    /// Makes one. It takes root, or the right to make a user namespace.
    pub fn new() -> Result<Self> {
        let mut unshare = Command::new(program("unshare")?);
        if !geteuid().is_root() {
            unshare.arg("--map-root-user");
        }
        Self::hold(unshare)
    }

    /// Makes another, into which this one can move interfaces.
    pub fn neighbour(&self) -> Result<Self> {
        Self::hold(self.command("unshare")?)
    }

    fn hold(mut unshare: Command) -> Result<Self> {
        unshare.args(["--net", "sleep", "infinity"]);
        let mut holder = Process::spawn(unshare)?;
        let place = format!("/proc/{}", holder.pid());
        wait_until("a network namespace", WAIT_TIMEOUT, || {
            ensure!(holder.exit_status()?.is_none(), "this user may not make network namespaces");
            Ok(fs::read_to_string(format!("{place}/comm"))?.starts_with("sleep").then_some(()))
        })?;
        let kinds = if geteuid().is_root() { &["net"][..] } else { &["user", "net"] };
        let files = kinds.iter().map(|kind| File::open(format!("{place}/ns/{kind}")));
        Ok(Self { files: Arc::new(files.collect::<Result<_, _>>()?), holder })
    }

    /// The argument that `ip link set NAME netns` takes.
    pub fn id(&self) -> u32 {
        self.holder.pid()
    }

    /// A function that makes a command run in here, as [`Daemon::configure`](crate::Daemon::configure)
    /// takes.
    pub fn entrance(&self) -> impl Fn(&mut Command) + Send + Sync + use<> {
        let files = self.files.clone();
        move |command| {
            let files = files.clone();
            let enter = move || {
                Ok(files
                    .iter()
                    .try_for_each(|file| move_into_link_name_space(file.as_fd(), None))?)
            };
            // SAFETY: the closure makes system calls, and neither allocates nor locks.
            unsafe { command.pre_exec(enter) };
        }
    }

    /// An installed program, to run in here.
    pub fn command(&self, name: &str) -> Result<Command> {
        let mut command = Command::new(program(name)?);
        self.entrance()(&mut command);
        Ok(command)
    }

    /// A UDP socket at `address` in here, whose reads time out. A child makes it and passes it
    /// back, since a process with threads cannot enter a user namespace.
    pub fn udp_socket(&self, address: SocketAddrV4) -> Result<UdpSocket> {
        const SPACE: usize = rustix::cmsg_space!(ScmRights(1));
        let ((ours, theirs), mut child) = (UnixStream::pair()?, self.command("true")?);
        let pass_back = move || {
            let socket = net::socket(AddressFamily::INET, SocketType::DGRAM, None)?;
            let (fds, mut space) = ([socket.as_fd()], [MaybeUninit::uninit(); SPACE]);
            let mut control = SendAncillaryBuffer::new(&mut space);
            control.push(SendAncillaryMessage::ScmRights(&fds));
            net::sendmsg(&theirs, &[IoSlice::new(&[0])], &mut control, SendFlags::empty())?;
            Ok(())
        };
        // SAFETY: the closure makes system calls, and neither allocates nor locks.
        unsafe { child.pre_exec(pass_back) };
        Process::stdout_of(child, WAIT_TIMEOUT)?;

        let mut space = [MaybeUninit::uninit(); SPACE];
        let mut control = RecvAncillaryBuffer::new(&mut space);
        net::recvmsg(
            &ours,
            &mut [IoSliceMut::new(&mut [0])],
            &mut control,
            RecvFlags::CMSG_CLOEXEC,
        )?;
        let socket = match control.drain().next() {
            Some(RecvAncillaryMessage::ScmRights(mut fds)) => fds.next(),
            _ => None,
        };
        let socket = UdpSocket::from(socket.context("the child has passed no socket")?);
        net::bind(&socket, &address)?;
        socket.set_read_timeout(Some(WAIT_TIMEOUT))?;
        Ok(socket)
    }

    /// Runs a shell script that must succeed, and returns what it printed.
    pub fn run(&self, script: &str) -> Result<String> {
        let mut shell = self.command("sh")?;
        let path = std::env::var("PATH").context("reading PATH")?;
        shell.env("PATH", path + ":/usr/sbin:/sbin").args(["-ec", script]);
        Process::stdout_of(shell, WAIT_TIMEOUT)
    }
}
