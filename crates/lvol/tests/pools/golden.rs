//! An image of format version 1, which every later release must open. It is never made again.

use std::sync::Arc;

use bdev::Ram;
use conformance::User;

use crate::*;

const SIZE: u64 = 2 * MIB;
const SMALL: u64 = 16 << 10;
const FAR: u64 = 5000 * SMALL;

/// Each sector that is not zeros: its number, a length and that many bytes, the last of which
/// fills the rest. Both numbers are 16 bits, little-endian.
const IMAGE: &[u8] = include_bytes!("pool-v1.sectors");

fn unpack(mut packed: &[u8]) -> Arc<Ram> {
    let base = ram(SIZE);
    let mut user = User::new(&*base, true);
    while let [a, b, c, d, rest @ ..] = packed {
        let (head, rest) = rest.split_at(u16::from_le_bytes([*c, *d]).into());
        let mut sector = head.to_vec();
        sector.resize(512, head[head.len() - 1]);
        user.write(512 * u64::from(u16::from_le_bytes([*a, *b])), &sector).unwrap();
        packed = rest;
    }
    base
}

#[test]
fn the_first_format_still_opens() {
    let base = unpack(IMAGE);
    assert_clean(&*base);
    let pool = options().open(base).unwrap();
    assert_eq!(pool.uuid().to_string(), "f9119887-820d-4f5c-82f7-44031daa085e");
    let usage = pool.usage();
    assert_eq!((pool.cluster_size(), usage.used, usage.reserved), (SMALL, 4 * SMALL, 4 * SMALL));

    let summary = |volume: &Volume| {
        let it = volume.describe();
        format!("{} {} {:?} {:?} {:?}", it.name, it.size, it.provisioning, it.parent, it.source)
    };
    let expected = [
        r#"clone 1073741824 Some(Thin) Some("monday") None"#,
        r#"monday 1073741824 None None Some("root")"#,
        r#"root 1073741824 Some(Thin) Some("monday") None"#,
        "thick 66048 Some(Thick) None None",
    ];
    assert_eq!(pool.volumes().iter().map(summary).collect::<Vec<_>>(), expected);

    let [clone, monday, root, thick] = &pool.volumes()[..] else { unreachable!() };
    assert_eq!(root.describe().uuid.to_string(), "2d9bb94b-cb68-47e1-939c-32c4695bcced");
    assert_runs(root, 0, &[(1, 512), (3, 512), (0, 2 * SMALL)]);
    assert_runs(thick, 0, &[(0, 4 * SMALL), (4, 512)]);
    for volume in [clone, monday] {
        assert_runs(volume, 0, &[(1, 1024), (0, 2 * SMALL)]);
    }
    for volume in [clone, monday, root] {
        assert_runs(volume, FAR - 512, &[(0, 512), (2, 512), (0, SMALL)]);
    }
    pool.create("new", SMALL, Provisioning::Thin).unwrap();
}
