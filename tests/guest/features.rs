//! Linux sees and uses each feature of virtio-blk.

use rig::Daemon;
use rig::blk::pattern;
use rig::guest::Qemu;

use crate::{BINARY, MIB, Ring, allocated, guest};

const IMAGE_LEN: usize = 8 * MIB;
/// As long as a serial can be, which leaves no room for a terminator.
const SERIAL: &str = "0123456789-abcdefghi";

matrix!(linux_uses_every_virtio_blk_feature(system: Packed, backports: Split));
fn linux_uses_every_virtio_blk_feature(qemu: &Qemu, ring: Ring) {
    let Some(mut guest) = guest(qemu, ring, &["blkdiscard"]) else { return };
    let mut daemon = Daemon::new(BINARY).unwrap();
    let original = pattern(1, 0..IMAGE_LEN);

    let ram = format!("kind = 'ram', size = {IMAGE_LEN}");
    let file = |name: &str| {
        std::fs::write(daemon.path(name), &original).unwrap();
        format!("kind = 'file', path = '{name}'")
    };
    // Name, the bdev's keys, the device's keys.
    let disks = [
        (
            "serial",
            format!("kind = 'ram', size = {}", 6145 * 512),
            &*format!("serial = '{SERIAL}'"),
        ),
        ("ro-device", file("ro-device.raw"), "read_only = true"),
        ("ro-file", file("ro-file.raw") + ", read_only = true", ""),
        ("queues", ram.clone(), "queues = 2\nserial = 'short'"),
        ("cached", file("cached.raw"), ""),
        ("uncached", file("uncached.raw"), "write_cache = false"),
        ("discard", file("discard.raw"), ""),
        ("zero-ram", ram.clone(), ""),
        ("zero-file", file("zero.raw"), ""),
        ("growing", file("growing.raw"), "limit = { iops = 2000 }\ninterrupt_interval = '1ms'"),
        ("client", ram, "mode = 'client'"),
    ];
    let mut topology = String::from("version = 1\n[bdev]\n");
    for (name, bdev, _) in &disks {
        topology += &format!("{name} = {{ {bdev} }}\n");
    }
    for (name, _, device) in disks {
        topology +=
            &format!("[blk.vd-{name}]\nbdev = '{name}'\nsocket = '{name}.sock'\n{device}\n");
        let chardev = (name == "client").then_some("server=on");
        guest.disk(
            name,
            &daemon.path(format!("{name}.sock")),
            chardev.as_slice(),
            &[ring.option()],
        );
    }
    // The daemon starts first, so as a client it has to wait for QEMU's socket.
    daemon.run(&topology).unwrap();

    guest.file("pattern", original.clone()).env("SERIAL", SERIAL);
    let mut guest = guest.start(include_str!("scripts/features.sh")).unwrap();
    guest.wait_for("ready to grow").unwrap();
    daemon.cli(["set", "file", "growing", "--size", "16M"]).unwrap();
    guest.finish().unwrap();

    let image = |name| std::fs::read(daemon.path(name)).unwrap();
    assert!(image("ro-device.raw") == original, "the read-only device's image changed");
    assert!(image("ro-file.raw") == original, "the read-only file changed");

    let left = allocated(&daemon.path("discard.raw"));
    assert!(left < 3 * MIB, "{left} bytes are allocated after discarding all but 2 MiB");
    let discarded = image("discard.raw");
    assert!(discarded[..MIB] == original[..MIB], "the discard began too early");
    assert!(discarded[7 * MIB..] == original[7 * MIB..], "the discard went too far");

    let mut zeroed = original;
    zeroed[3 * 512..][..4099 * 512].fill(0);
    assert!(image("zero.raw") == zeroed, "the wrong bytes were zeroed");
}
