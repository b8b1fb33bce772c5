//! A file on a filesystem that hangs holds up no other guest in an upgrade.

use std::thread;

use rig::blk::{Checker, Notify, Options};
use rig::{Daemon, FuseFile, WAIT_TIMEOUT, wait_until};

use super::{pid, status};
use crate::{BINARY, connect};

/// A daemon with `blk.hung` on a FUSE file, and `blk.volume` on a pool elsewhere.
fn host() -> Option<(Daemon, FuseFile)> {
    // No package can give a container `/dev/fuse`.
    let file = rig::optional(FuseFile::new(1 << 20))?;
    let topology = format!(
        "bdev.hung = {{ kind = 'file', path = '{}' }}
         blk.hung = {{ bdev = 'hung', socket = 'hung' }}
         bdev.base = {{ kind = 'file', path = 'pool.raw', size = '8M' }}
         pool.main = {{ base = 'base', cluster_size = '64K' }}
         bdev.volume = {{ kind = 'lvol', pool = 'main', size = '1M' }}
         blk.volume = {{ bdev = 'volume', socket = 'volume' }}",
        file.path().display()
    );
    Some((Daemon::start(BINARY, &topology).unwrap(), file))
}

fn guest(daemon: &Daemon, socket: &str) -> Checker {
    connect(
        daemon,
        socket,
        Options { span: 64 << 10, notify: Notify::Eventfd, ..Options::default() },
    )
}

#[test]
fn a_file_that_hangs_is_named_before_any_stack_is_closed() {
    let Some((daemon, mut file)) = host() else { return };
    let [mut hung, mut other] = ["hung", "volume"].map(|socket| guest(&daemon, socket));
    other.fill(1).unwrap();
    file.set_frozen(true).unwrap();
    let is_refused_for = |name: &str| {
        let said = format!("{:#}", daemon.cli(["upgrade"]).unwrap_err());
        assert!(!daemon.log().contains("VMM disconnected"), "{}", daemon.log());
        Ok(said.contains(name).then_some(()))
    };
    // On a busy machine, a sound device may miss the default drain timeout first.
    wait_until("the idle file to be named", WAIT_TIMEOUT, || is_refused_for("bdev.hung")).unwrap();
    other.check(1).unwrap();
    thread::scope(|scope| {
        scope.spawn(|| {
            let named = wait_until("the busy device to be named", WAIT_TIMEOUT, || {
                is_refused_for("blk.hung")
            });
            file.set_frozen(false).and(named).unwrap();
        });
        hung.fill(2).unwrap();
    });
    daemon.cli(["upgrade", "--drain-timeout", "60s"]).unwrap();
    hung.check(2).and_then(|()| other.check(1)).unwrap();
}

#[test]
fn an_upgrade_goes_ahead_without_a_file_that_hangs_in_its_start() {
    let Some((mut daemon, mut file)) = host() else { return };
    assert!(daemon.terminate().unwrap().success());
    file.set_frozen(true).unwrap();
    daemon.run_without_file().unwrap();
    let await_state = |device: &str, state: &str| {
        let is_so = || Ok((status(&daemon)["blk"][device]["state"] == state).then_some(()));
        wait_until(state, WAIT_TIMEOUT, is_so).unwrap();
    };
    await_state("volume", "running");
    let mut other = guest(&daemon, "volume");
    other.fill(1).unwrap();

    daemon.cli(["upgrade", "--drain-timeout", "60s"]).unwrap();
    assert_ne!(pid(&daemon), u64::from(daemon.pid()));
    other.check(1).unwrap();
    await_state("hung", "starting");
    file.set_frozen(false).unwrap();
    await_state("hung", "running");
}
