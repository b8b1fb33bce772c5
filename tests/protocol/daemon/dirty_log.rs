//! The dirty log, held against what really changed in guest memory.

use std::collections::BTreeSet;
use std::os::unix::fs::FileExt;

use driver::{Buffer, EVENT_IDX};
use rig::blk::pattern;
use vhost::vhost_user::VhostUserFrontend;

use super::*;
use crate::LAYOUTS;
use crate::migration::{Log, PAGE};
use crate::net::nic::{self, datagram};
use crate::scsi::{self, at, ten};
use crate::vmm::*;

fn snapshot(vmm: &Vmm) -> Vec<u8> {
    let mut memory = vec![0; MEMORY_SIZE.try_into().unwrap()];
    vmm.file.read_exact_at(&mut memory, 0).unwrap();
    memory
}

/// `offer` fills the ring while it is disabled, and `finish` waits for the device.
#[track_caller]
fn assert_exact<G>(
    (guest, vmm): (&mut G, fn(&mut G) -> &mut Vmm),
    (ring, log): (usize, &Log),
    offer: impl FnOnce(&mut G),
    finish: impl FnOnce(&mut G),
) {
    vmm(guest).frontend.set_vring_enable(ring, false).unwrap();
    let data = usize::try_from(DATA).unwrap();
    vmm(guest).file.write_all_at(&vec![UNTOUCHED; data], DATA).unwrap();
    offer(guest);
    let before = snapshot(vmm(guest));
    log.take();
    vmm(guest).frontend.set_vring_enable(ring, true).unwrap();
    finish(guest);
    let vmm = vmm(guest);
    vmm.frontend.set_vring_enable(ring, false).unwrap();

    let (after, size) = (snapshot(vmm), usize::try_from(PAGE).unwrap());
    let pages = (0..).zip(before.chunks(size).zip(after.chunks(size)));
    let mut changed: BTreeSet<_> = pages.filter_map(|(n, (a, b))| (a != b).then_some(n)).collect();
    // The driver writes its own area, and the device may have set its flags back to what they were.
    let [_, driver, device] = vmm.rings[ring].driver.areas().map(|area| area.0 / PAGE);
    changed.remove(&driver);
    changed.insert(device);
    assert!(changed.len() > 3, "too little was written to tell anything: {changed:?}");
    assert_eq!(log.take(), changed);
}

/// Buffers of 32 KiB in all, which start and end anywhere in their pages.
fn scattered(first_page: u64) -> [Buffer; 3] {
    [(0, 100, 5000), (4, 4095, 3192), (8, 0, 24576)]
        .map(|(page, offset, len)| Buffer::writable((first_page + page) * PAGE + offset, len))
}

#[test]
fn exactly_the_written_pages_are_logged_through_every_back_end_and_layer() {
    let [Some(disk), Some(tmpfs)] = [rig::disk_dir(), rig::tmpfs_dir()].map(rig::require) else {
        return;
    };
    let file = |dir: &tempfile::TempDir, name: &str| {
        format!("path = '{}', size = '64M'", dir.path().join(name).display())
    };
    let served = [
        ("ram", "kind = 'ram', size = '1M'".into()),
        ("buffered", format!("kind = 'file', {}", file(&disk, "buffered"))),
        ("direct", format!("kind = 'file', direct = true, {}", file(&disk, "direct"))),
        ("tmpfs", format!("kind = 'file', {}", file(&tmpfs, "file"))),
        ("pmem", format!("kind = 'pmem', {}", file(&tmpfs, "pmem"))),
        ("split", "kind = 'split', base = 'm0', offset = 4096".into()),
        ("crypt", "kind = 'crypt', base = 'm1', key_file = 'key'".into()),
        ("raid1", "kind = 'raid', level = 'raid1', members = ['m2', 'm3']".into()),
        ("volume", "kind = 'lvol', pool = 'main', size = '1M'".into()),
    ];
    let mut topology = String::from(
        "bdev.raid5 = { kind = 'raid', level = 'raid5', members = ['m4', 'm5', 'm6'] }
         bdev.secret = { kind = 'crypt', base = 'raid5', key_file = 'key' }
         pool.main = { base = 'secret' }
         bdev.lun = { kind = 'ram', size = '1M' }
         scsi.scsi = { socket = 'scsi', luns = ['lun'] }\n",
    );
    for n in 0..7 {
        topology += &format!("bdev.m{n} = {{ kind = 'pmem', {} }}\n", file(&tmpfs, &n.to_string()));
    }
    for (name, keys) in &served {
        topology += &format!("bdev.{name} = {{ {keys} }}\n");
        topology += &format!("blk.{name} = {{ bdev = '{name}', socket = '{name}' }}\n");
    }
    let mut daemon = Daemon::new(BINARY).unwrap();
    std::fs::write(daemon.path("key"), pattern(1, 0..64)).unwrap();
    daemon.run(&topology).unwrap();

    for (name, layout) in served.iter().flat_map(|(name, _)| LAYOUTS.map(|layout| (name, layout))) {
        let mut vmm = Vmm::boot(&daemon.path(name), layout | EVENT_IDX);
        assert_eq!(vmm.write(0, &[7; 32 << 10]).0, S_OK);
        let log = vmm.start_logging();
        let offer = |vmm: &mut Vmm| {
            // What was written, a hole, a range that is not there, the serial, and a write.
            vmm.submit(0, 0, header(T_IN, 0), &scattered(600));
            vmm.submit(0, 200, header(T_IN, 1024), &scattered(620));
            vmm.submit(0, 400, header(T_IN, 1 << 40), &scattered(640));
            vmm.submit(0, 600, header(T_GET_ID, 0), &[Buffer::writable(661 * PAGE - 20, 8192)]);
            vmm.submit(0, 800, header(T_OUT, 512), &[Buffer::readable(680 * PAGE, 8192)]);
        };
        eprintln!("{name}, with features {layout:#x}");
        assert_exact((&mut vmm, |vmm| vmm), (0, &log), offer, |vmm| {
            (0..5).for_each(|_| _ = vmm.reap(0));
        });
    }

    for layout in LAYOUTS {
        let mut guest = scsi::Guest::boot(&daemon.path("scsi"), layout);
        let log = guest.start_logging();
        let offer = |guest: &mut scsi::Guest| {
            // All of its buffers, a part of them, and none.
            for (slot, lba, blocks) in [(0, 0, 64), (20, 0, 11), (40, !0, 64)] {
                let read = ten(0x28, 0, lba, blocks);
                guest.send(scsi::A, slot, at(0, 0), &read, &scattered(600 + slot));
            }
        };
        assert_exact((&mut guest, |guest| &mut **guest), (scsi::A, &log), offer, |guest| {
            (0..3).for_each(|_| _ = guest.reap(scsi::A));
        });
    }
}

#[test]
fn exactly_the_pages_that_frames_were_written_to_are_logged() {
    let daemon = start(
        "switch.br0 = {}
         port.a = { kind = 'vhost-user', switch = 'br0', socket = 'a' }
         port.b = { kind = 'vhost-user', switch = 'br0', socket = 'b' }",
    );
    const MRG_RXBUF: u64 = 1 << 15;
    let mut sender = nic::Guest::boot(&daemon.path("a"), 0, 1);
    // Without merging, a frame that is too long for its buffer is dropped.
    for (layout, merges) in
        LAYOUTS.into_iter().flat_map(|layout| [(layout, 0), (layout, MRG_RXBUF)])
    {
        let mut vmm = Vmm::connect(&daemon.path("b"), nic::BASIC & !MRG_RXBUF | merges | layout);
        (0..2).for_each(|_| vmm.add_ring());
        let log = vmm.start_logging();
        let offer = |vmm: &mut Vmm| {
            // A long frame runs on into each one's second page, and a short one does not.
            let buffer = |nth: u64| Buffer::writable((601 + 2 * nth) * PAGE - 200, 1000);
            (0..100).for_each(|nth| _ = vmm.offer(0, &[buffer(nth)]));
        };
        assert_exact((&mut vmm, |vmm| vmm), (0, &log), offer, |_| {
            let frames = (0..).map(|nth| datagram(99, 1, 0, nth));
            let long = frames.clone().filter(|frame| frame.len() > 1000).take(4);
            sender.vmm.frontend.set_vring_enable(1, false).unwrap();
            let frames_in = || {
                let stats: Value = serde_json::from_str(&daemon.cli(["stats", "--json"])?)?;
                anyhow::Ok(stats["port"]["a"]["frames_in"].as_u64().unwrap())
            };
            let wanted = frames_in().unwrap() + 24;
            frames.take(20).chain(long).for_each(|frame| sender.send(0, &frame));
            sender.vmm.frontend.set_vring_enable(1, true).unwrap();
            wait_until("the frames", WAIT_TIMEOUT, || Ok((frames_in()? == wanted).then_some(())))
                .unwrap();
        });
    }
}
