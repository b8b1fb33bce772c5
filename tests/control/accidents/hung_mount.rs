//! A file on a mount that hangs delays only what stands on it.

use rig::{FuseFile, WAIT_TIMEOUT, wait_until};

use super::{export, file, get, put};
use crate::{Operator, assert_says, start};

#[test]
fn other_disks_change_start_and_report_meanwhile_and_its_own_starts_when_it_answers() {
    // No package can give a container `/dev/fuse`.
    let Some(mut mount) = rig::optional(FuseFile::new(1 << 20)) else { return };
    let hung = format!("bdev.hung = {{ kind = 'file', path = '{}' }}\n", mount.path().display());
    let topology = [hung, export("hung"), file("sound"), export("sound")].concat();
    let mut daemon = start(&topology);
    put(&daemon, "hung", 1);
    put(&daemon, "sound", 2);

    mount.set_frozen(true).unwrap();
    daemon.ok("create null other --size 1M");
    assert_eq!(daemon.status()["bdev"]["other"]["state"], "running");
    mount.set_frozen(false).unwrap();

    daemon.kill().unwrap();
    mount.set_frozen(true).unwrap();
    daemon.restart().unwrap();
    let is_running =
        |name| Ok((daemon.status()["export"][name]["state"] == "running").then_some(()));
    wait_until("the sound disk", WAIT_TIMEOUT, || is_running("sound")).unwrap();
    assert_eq!(get(&daemon, "sound"), Some(vec![2]));
    assert_says(&daemon.ok("status"), &["starting", "it waits for bdev.hung to start"]);
    daemon.write("more.toml", format!("{topology}{}", file("new")));
    assert_says(&daemon.warned("apply more.toml"), &["bdev.hung", "left as it is"]);
    assert_eq!(daemon.status()["bdev"]["new"]["state"], "running");

    mount.set_frozen(false).unwrap();
    wait_until("the disk that hung", WAIT_TIMEOUT, || is_running("hung")).unwrap();
    assert_eq!(get(&daemon, "hung"), Some(vec![1]));
}
