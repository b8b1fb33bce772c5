//! Against a one-node Ceph. It takes seconds to start, so one test has it.

use std::sync::Arc;

use bdev::{Bdev, Fault, Faulty, IoError, Op};
use conformance::{Keeps, User};
use rbd::{Error, Rbd};
use rig::remote::Ceph;

#[test]
fn images_and_snapshots_conform_and_agree_with_cephs_own_tool() {
    let Some(_) = rig::require(Ceph::find()) else { return };
    let ceph = Ceph::start(|_| ()).unwrap();
    let options = || Rbd::options().config(ceph.config()).timeout(rig::WAIT_TIMEOUT);
    // Small objects, so that many requests span several.
    ceph.run("rbd create disk --size 12M --object-size 256K").unwrap();
    let disk = Arc::new(options().open("rbd", "disk").unwrap());
    assert!(disk.is_remote());
    let delayed = Faulty::new(disk.clone());
    let mut rng = fastrand::Rng::with_seed(1);
    delayed.set_rule(move |_| rng.bool().then(|| Fault::Delay(rng.u32(..4))));
    conformance::check(&delayed, Keeps::Data);

    let mut user = User::new(&*disk, true);
    let dir = rig::scratch_dir().unwrap();
    let copy = dir.path().join("copy");
    ceph.run(&format!("rbd export disk {}", copy.display())).unwrap();
    let contents = std::fs::read(copy).unwrap();
    assert!(user.read(0, 12 << 20).unwrap() == contents);

    let mut leaving = User::new(&*disk, true);
    (0..8).for_each(|_| leaving.submit(User::request(Op::Read, 0, &[0; 4096])));
    assert!(leaving.poll().is_empty());
    drop(leaving);

    ceph.run("rbd snap create disk@monday").unwrap();
    user.run(Op::WriteZeroes { len: 12 << 20, unmap: true }, 0, &[]).unwrap();
    let monday = options().snapshot("monday").open("rbd", "disk").unwrap();
    assert!(monday.info().read_only());
    conformance::check(&monday, Keeps::Data);
    assert!(User::new(&monday, true).read(0, 12 << 20).unwrap() == contents);

    ceph.run("rbd resize disk --size 16M").unwrap();
    disk.refresh().unwrap();
    assert_eq!(user.read(15 << 20, 512), Ok(vec![0; 512]));

    a_read_only_image_notices_growth_and_removal(&ceph);
    a_writer_that_is_taken_over_is_fenced(&ceph);
    ceph.run("rbd snap rm disk@monday").unwrap();
    assert!(User::new(&monday, true).read(0, 512).is_err());

    ceph.run("rbd config pool set rbd rbd_cache true").unwrap();
    let refusal = options().open("rbd", "disk");
    assert!(matches!(refusal, Err(Error::Overridden { key: "rbd_cache", .. })), "{refusal:?}");
    ceph.run("rbd config image set disk rbd_cache false").unwrap();
    options().open("rbd", "disk").unwrap();

    assert!(matches!(options().open("rdb", "disk"), Err(Error::Pool { .. })));
    assert!(matches!(options().open("rbd", "dsik"), Err(Error::Image { .. })));
}

fn open(ceph: &Ceph, image: &str, read_only: bool) -> Rbd {
    let options = Rbd::options().config(ceph.config()).timeout(rig::WAIT_TIMEOUT);
    options.read_only(read_only).open("rbd", image).unwrap()
}

fn a_read_only_image_notices_growth_and_removal(ceph: &Ceph) {
    ceph.run("rbd create shared --size 4M").unwrap();
    let (reader, writer) = (open(ceph, "shared", true), open(ceph, "shared", false));
    assert!(reader.disk_id().is_some() && reader.disk_id() == writer.disk_id());
    let mut user = User::new(&reader, true);
    assert_eq!(user.read(0, 512), Ok(vec![0; 512]));

    ceph.run("rbd resize shared --size 8M").unwrap();
    writer.refresh().unwrap();
    User::new(&writer, true).write(7 << 20, &[1; 512]).unwrap();
    drop(writer);
    ceph.run("rbd rename shared renamed").unwrap();
    reader.refresh().unwrap();
    assert_eq!(user.read(7 << 20, 512), Ok(vec![1; 512]));

    ceph.run("rbd rm renamed").unwrap();
    assert_eq!(user.read(7 << 20, 512), Err(IoError::Os(libc::ENOENT)));
    assert!(reader.is_removed() && reader.refresh().is_err());
}

fn a_writer_that_is_taken_over_is_fenced(ceph: &Ceph) {
    for (image, features) in [("locking", ""), ("plain", " --image-feature layering")] {
        ceph.run(&format!("rbd create {image} --size 4M{features}")).unwrap();
        let [first, second] = [(); 2].map(|()| open(ceph, image, false));
        let write = |disk: &Rbd, byte| User::new(disk, true).write(0, &[byte; 512]);
        // With no lease the image passes back and forth, as when a guest migrates.
        [&first, &second, &first].into_iter().for_each(|disk| write(disk, 1).unwrap());

        first.set_lease_range(4096..8192);
        write(&second, 2).unwrap();
        second.set_lease_range(4096..8192);
        write(&second, 3).unwrap();
        assert_eq!(write(&first, 4), Err(IoError::Fenced));
        assert_eq!(User::new(&second, true).read(0, 512), Ok(vec![3; 512]));
    }
}
