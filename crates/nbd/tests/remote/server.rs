//! Our server, under our client.

use std::fs;
use std::io::Write;
use std::net::TcpListener;
use std::num::NonZeroU64;
use std::os::unix::net::UnixListener;
use std::sync::Arc;
use std::time::{Duration, Instant};

use bdev::{Bdev, BlockSize, Fault, Faulty, IoError, Ram};
use conformance::{Keeps, User};
use nbd::{ClientTls, Export, Server, ServerOptions, ServerTls, Trust};
use queue_runtime::Limit;
use rig::blk::pattern;
use rig::remote::make_certificates;

use crate::raw::{READ, Raw, WRITE};
use crate::{Site, patient};

pub(crate) fn ram() -> Arc<dyn Bdev> {
    Arc::new(Ram::new(64 << 20, BlockSize::B512).unwrap())
}

impl Site {
    pub(crate) fn serve(&self, options: ServerOptions, export: Export) -> Server {
        options.serve_unix(UnixListener::bind(self.path("nbd.sock")).unwrap(), export).unwrap()
    }
}

#[test]
fn an_export_conforms_when_its_bdev_reorders_and_passes_on_its_errors() {
    let Some(site) = Site::new() else { return };
    let (base, mut rng) = (Arc::new(Faulty::new(ram())), fastrand::Rng::with_seed(1));
    base.set_rule(move |_| rng.bool().then(|| Fault::Delay(rng.u32(..4))));
    let server =
        site.serve(Server::options().on_error(bdev::OnError::Fail), Export::new(base.clone()));
    let device = site.open(patient());
    conformance::check(&device, Keeps::Data);
    assert_eq!(server.stats().errors, 0);

    base.set_rule(|_| Some(Fault::Fail(IoError::NoSpace)));
    assert_eq!(User::new(&device, true).read(0, 512), Err(IoError::NoSpace));
    assert_eq!((server.stats().errors, device.status().connections), (1, 1));
}

#[test]
fn over_tls_only_clients_of_the_same_authority_get_in() {
    let Some(site) = Site::new() else { return };
    ["ours", "theirs"].iter().for_each(|name| make_certificates(&site.path(name)).unwrap());
    let read = |dir: &str, name: &str| fs::read(site.path(&format!("{dir}/{name}.pem"))).unwrap();
    let trust = Trust::new(&read("ours", "ca-cert")).unwrap();
    let (certificate, key) = (read("ours", "server-cert"), read("ours", "server-key"));
    assert!(ServerTls::new(&certificate, &read("ours", "client-key"), None).is_err());
    let tls = ServerTls::new(&certificate, &key, Some(trust.clone())).unwrap();
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = listener.local_addr().unwrap();
    let _server = Server::options().tls(tls).serve_tcp(listener, Export::new(ram())).unwrap();

    let open = |dir: Option<&str>| {
        let own = dir.map(|dir| (read(dir, "client-cert"), read(dir, "client-key")));
        let tls = ClientTls::new(trust.clone(), own.as_ref().map(|it| (&it.0[..], &it.1[..])));
        patient().tls(tls.unwrap()).open(&format!("nbds://{address}").parse().unwrap())
    };
    assert!(open(None).is_err() && open(Some("theirs")).is_err());
    assert!(patient().open(&format!("nbd://{address}").parse().unwrap()).is_err());
    conformance::check(&open(Some("ours")).unwrap(), Keeps::Data);
}

#[test]
fn clients_are_kept_to_the_bandwidth_and_the_number_of_connections() {
    let Some(site) = Site::new() else { return };
    let rate = Limit::bandwidth(NonZeroU64::new(8 << 20).unwrap(), Duration::from_millis(50));
    let limited = Server::options().max_connections(1).limits(&[rate]);
    let _server = site.serve(limited, Export::new(ram()));
    let (device, start) = (site.open(patient()), Instant::now());
    let mut user = User::new(&device, true);
    user.run(bdev::Op::WriteZeroes { len: 2 << 20, unmap: false }, 0, &[]).unwrap();
    user.read(0, 2 << 20).unwrap();
    assert!(start.elapsed() > Duration::from_millis(350));
    let refusal = patient().open(&site.uri()).unwrap_err().to_string();
    assert!(refusal.contains("as many connections as it allows"), "{refusal}");
}

#[test]
fn a_write_behind_large_reads_is_taken_before_any_reply_is() {
    let Some(site) = Site::new() else { return };
    let _server = site.serve(Server::options(), Export::new(ram()));
    let (mut raw, data) = (Raw::attach(&site), pattern(1, 0..1 << 20));
    raw.0.set_write_timeout(Some(rig::WAIT_TIMEOUT)).unwrap();
    raw.request(WRITE, 0, 0, 1 << 20);
    raw.0.write_all(&data).unwrap();
    assert_eq!(raw.error(), 0);

    // Neither the replies nor the write fit in the socket.
    (0..20).for_each(|_| raw.request(READ, 0, 0, 1 << 20));
    raw.request(WRITE, 0, 32 << 20, 10 << 20);
    raw.0.write_all(&vec![7; 10 << 20]).unwrap();
    for _ in 0..20 {
        assert_eq!(raw.error(), 0);
        assert!(raw.take(1 << 20) == data);
    }
    assert_eq!(raw.error(), 0);
}
