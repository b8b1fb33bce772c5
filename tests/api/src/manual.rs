//! The snippets and the Rust names in the release's manual, with a module for each page.

mod embedding {
    use std::error::Error;
    use std::io;
    use std::ops::Range;
    use std::sync::Arc;
    use std::task::Waker;

    use bdev::{Bdev, Channel, Info, Opening, Request, checked};
    use executor::{Core, Executor, PollMode};
    use guest_mem::{Scatter, Span};
    use vhost_target::{Blk, Cores, InProcessBlk, Nic, QueueSetup, Scsi, ServedQueue};
    use vhost_user_backend::VhostUserDaemon;
    use virtio_queue::Queue;
    use vm_memory::{GuestMemoryAtomic, GuestMemoryMmap};

    fn snippet(bdev: Arc<dyn Bdev>) -> Result<(), Box<dyn Error>> {
        let core = Arc::new(Core::spawn("disk", None, PollMode::Adaptive)?);
        let backend = Arc::new(Blk::new(bdev).into_backend("vda", core)?);
        let memory = GuestMemoryAtomic::new(GuestMemoryMmap::new());
        let daemon = VhostUserDaemon::new("vda".into(), backend, memory);
        daemon.and_then(|mut daemon| daemon.serve("vda.sock")).map_err(|it| it.to_string().into())
    }

    fn iovecs(list: &Scatter, span: Span<'_>) {
        let _: (&[libc::iovec], libc::iovec) = (list.as_iovecs(), span.as_iovec());
    }

    #[derive(Debug)]
    struct Layer(Arc<dyn Bdev>);

    impl Bdev for Layer {
        fn info(&self) -> Info {
            self.0.info()
        }

        fn open(&self, opening: &Opening<'_>) -> io::Result<Box<dyn Channel>> {
            let _: &Waker = opening.waker();
            Ok(checked(self.info(), opening, LayerChannel(self.0.open(opening)?)))
        }

        fn base(&self) -> Option<&dyn Bdev> {
            Some(&*self.0)
        }

        fn forget_unflushed(&self, range: Range<u64>) {
            self.0.forget_unflushed(range);
        }
    }

    struct LayerChannel(Box<dyn Channel>);

    impl Channel for LayerChannel {
        fn submit(&mut self, request: Request) {
            let _: &Scatter = request.data();
            self.0.submit(request);
        }

        fn poll(&mut self, done: &mut Vec<Request>) {
            self.0.poll(done);
        }

        fn hurry(&mut self) {
            self.0.hurry();
        }
    }

    async fn inside_a_vmm(disk: Blk, core: &Core, setup: QueueSetup) -> Option<Queue> {
        let disk: InProcessBlk = disk.write_cache(true).in_process("vda").ok()?;
        let _: u64 = disk.features();
        disk.read_config(0, &mut [0; 8]);
        let (sender, receiver) = std::sync::mpsc::channel::<ServedQueue>();
        core.handle().send(move |local| drop(disk.start(local, setup).map(|it| sender.send(it))));
        receiver.recv().ok()?.stop().await
    }
}

mod crypto {
    use mbuf_crypto::{
        AesKey, CbcEncrypt, CbcHmacOpen, CbcHmacSeal, Cpu, Digest, Error, Feature, GcmKey, HmacKey,
        InOrder, InOut, OutOfOrder, XtsKey,
    };

    #[rustfmt::skip]
    fn snippet() {
        use mbuf_crypto::{Digest, Hash, HmacKey, batch};

        let key = HmacKey::new(Hash::Sha256, b"secret");
        let messages: [&[u8]; 2] = [b"one", b"another"];
        let mut tags = [[0; 16]; 2];
        batch(messages.iter().zip(&mut tags).map(|(message, tag)| Digest::hmac(&key, message, tag).unwrap()));
    }

    fn keys(key: &[u8], feature: Feature, data: &mut [u8]) -> Result<(), Error> {
        let aes = AesKey::with_cpu(key, Cpu::detect().without(feature))?;
        aes.encrypt_blocks(&mut [[0; 16]]);
        aes.decrypt_cbc([0; 16], &mut *data)?;
        XtsKey::with_cpu(key, Cpu::PORTABLE)?;
        GcmKey::with_cpu(key, Cpu::PORTABLE)?.open(&[0; 12], &[], data, &[0; 16])?;
        let _ = (HmacKey::with_cpu, InOut::from_raw);
        Ok(())
    }

    fn schedulers<'a>(
        mut any: OutOfOrder<Digest<'a>, u8>,
        mut ordered: InOrder<Digest<'a>, u8>,
        [first, second]: [Digest<'a>; 2],
    ) -> [Option<(Digest<'a>, u8)>; 4] {
        [any.submit(first, 0), any.flush(), ordered.submit(second, 0), ordered.flush()]
    }
}

mod encryption {
    use bdev::Crypt;
}

mod networking {
    use virtq::Stream;
    use vswitch::{Sink, Source};
}

mod raid {
    use pmem_raid::{Array, Session};

    fn without_a_vm(array: &Array, session: &mut Session) -> Result<(), bdev::IoError> {
        let _ = array.map();
        session.read(0, &mut [0])?;
        session.write(0, &[0])?;
        session.persist()
    }
}

mod testing {
    use conformance::PowerLoss;
    use virtq::{Queue, Stream};
}
