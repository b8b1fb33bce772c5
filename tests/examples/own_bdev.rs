//! The example's bdev is a sound one, and Linux can use it.

use rig::guest::{Guest, Qemu};

use super::*;

#[test]
fn it_behaves_as_a_bdev_must() {
    conformance::check(&Sparse::new(8 << 20).unwrap(), conformance::Keeps::Data);
}

/// The same boot also puts the `vhost-user-backend` adapter before firmware and a kernel.
#[test]
fn linux_keeps_a_file_on_it() {
    let guest = Qemu::system().and_then(|qemu| Guest::new(&qemu, &["mkfs.ext4", "e2fsck"]));
    let Some(mut guest) = rig::require(guest) else { return };
    guest.modules(&["virtio_blk", "ext4", "crc32c_generic"]);
    guest.file("checks.sh", include_str!("../guest/scripts/checks.sh"));
    let dir = rig::scratch_dir().unwrap();
    let server = serve(&dir.path().join("own.sock")).unwrap();
    guest.disk("own", &dir.path().join("own.sock"), &[], &[]);

    #[cfg(feature = "vhost-user-backend")]
    let (backend, daemon) = {
        let core = Arc::new(executor::Core::spawn("disk", None, PollMode::Adaptive).unwrap());
        let disk = Blk::new(Arc::new(Sparse::new(1 << 30).unwrap()));
        let backend = Arc::new(disk.into_backend("adapted", core).unwrap());
        let memory = vm_memory::GuestMemoryAtomic::new(vm_memory::GuestMemoryMmap::new());
        let mut daemon =
            vhost_user_backend::VhostUserDaemon::new("d".into(), backend.clone(), memory).unwrap();
        let socket = dir.path().join("adapted.sock");
        let mut listener = vhost::vhost_user::Listener::new(&socket, false).unwrap();
        guest.disk("adapted", &socket, &[], &["num-queues=2"]);
        (backend, std::thread::spawn(move || daemon.start(&mut listener).map(|()| daemon.wait())))
    };

    guest.run(include_str!("every_disk.sh")).unwrap();
    assert!(server.stats().writes.bytes >= 1 << 20 && server.status().last_error.is_none());
    #[cfg(feature = "vhost-user-backend")]
    {
        assert!(daemon.join().unwrap().is_ok());
        assert!(backend.stats().writes.bytes >= 1 << 20 && backend.status().last_error.is_none());
    }
}
